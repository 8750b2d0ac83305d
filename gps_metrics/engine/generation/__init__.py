"""Continuing prompts with the loop of transformers, under a model's edits."""
