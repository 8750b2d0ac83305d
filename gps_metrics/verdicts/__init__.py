"""The record of a run, and how its claims are judged. Nothing here imports torch or pytest."""
