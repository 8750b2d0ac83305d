"""Sparse autoencoders: running them, and checking that they fit a model."""
