"""A first look inside a model: what it predicts, layer by layer, and which parts write that."""
