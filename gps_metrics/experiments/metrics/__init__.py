"""How a run is scored."""
