"""What goes into a site. Each source of values serves every site, node and edge."""
