"""Precision, and the speed of matrix products."""
