"""The ways to answer requests, and the checks that each must pass first."""
