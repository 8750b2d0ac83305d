"""Plain data. Nothing here imports torch or pytest."""
