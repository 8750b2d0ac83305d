"""A survey of every causal family that transformers registers."""
