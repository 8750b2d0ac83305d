"""Finding a circuit, and testing it."""
