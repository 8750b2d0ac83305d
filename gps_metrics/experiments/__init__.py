"""Experiments: a model and pairs go in, measurements come out."""
