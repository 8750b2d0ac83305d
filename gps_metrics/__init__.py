"""Exact activation patching, and findings about circuits written as pytest tests."""

import lazy_loader

from gps_metrics.released_paths import ReleasedPaths

# The public names are in `__init__.pyi`. Each is imported on first use, since pytest loads this
# package in every project, and a notebook needs no pytest.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)

ReleasedPaths.install()
