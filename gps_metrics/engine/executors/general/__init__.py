"""Any request, as forward passes of the model itself, with the shortcuts that it allows."""

from gps_metrics.engine.executors.general import forward_pass as planning  # noqa: F401  # MOVED
