"""What users bring: pairs and suites, and the files that hold them."""
