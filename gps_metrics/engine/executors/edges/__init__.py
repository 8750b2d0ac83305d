"""Running a model with some of the edges between its heads and MLPs ablated."""
