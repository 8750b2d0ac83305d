"""A run in words and numbers, the same in every view."""
