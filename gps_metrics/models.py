"""The modules of `gps_metrics.models`, under the paths by which released programs import them."""

import sys
from importlib import import_module

_MOVED_TO = {
    "adapters": "loading.adapters",
    "cpu_products": "engine.cpu_products",
    "hardware": "loading.hardware",
    "load_errors": "loading.load_errors",
    "loading": "loading.load",
    "model": "engine.model",
    "placement": "loading.placement",
    "sharing": "loading.sharing",
}

for _name, _path in _MOVED_TO.items():
    globals()[_name] = sys.modules[f"{__name__}.{_name}"] = import_module(f"gps_metrics.{_path}")
