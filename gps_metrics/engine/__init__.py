"""Where a site lives, and how a model is run with edits. Only this code knows architectures."""
