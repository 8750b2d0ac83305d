"""Finding a direction that carries a variable, and testing it."""
