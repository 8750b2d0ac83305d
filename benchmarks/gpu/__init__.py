"""Everything that we ask of a GPU, in one command. reports/gpu.md has the method."""
