"""Loading and running models: the only code that knows architectures."""
