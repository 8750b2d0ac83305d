"""Any request, as forward passes of the model itself, with the shortcuts that it allows."""
