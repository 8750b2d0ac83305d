"""Where each site is in a model, and how to step in there."""
