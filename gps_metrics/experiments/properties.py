"""`garden_path.properties`, under the path by which released programs import it."""

import sys
from importlib import import_module

sys.modules[__name__] = import_module("gps_metrics.garden_path.properties")
