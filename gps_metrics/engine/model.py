"""For imports that only type checkers read."""

from gps_metrics.model import Model as Model  # MOVED
