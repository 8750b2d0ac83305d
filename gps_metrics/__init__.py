"""Exact activation patching, and findings about circuits written as pytest tests."""

import lazy_loader

# The public names are in `__init__.pyi`. Each is imported on first use, since pytest loads this
# package in every project, and a notebook needs no pytest.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
