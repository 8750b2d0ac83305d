"""Everything that we ask of a GPU, in one command. docs/gpu.md has the method."""
