"""What a Gemma-3 would cost on an H100, counted without one. reports/gpu.md has the method."""
