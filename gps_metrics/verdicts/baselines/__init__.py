"""What is on record for a model: its files, their use in a run, and their update."""
