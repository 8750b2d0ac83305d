"""The garden-path task. Nothing general imports it."""
