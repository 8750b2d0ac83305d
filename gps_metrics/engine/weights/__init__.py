"""Which weights make up each part of a model, and models that mix two versions' weights."""
