"""Which weights make two versions of a model differ: a bisection over the parts."""
