"""Each kind of figure or table as plain data, and the one function that draws it."""
