"""The packed accelerator: it recomputes only the layers and tokens that an edit can reach."""
