# isort: skip_file  # MOVED
# fmt: off  # MOVED
# ruff: noqa  # MOVED
from gps_metrics.data.results.circuits import CircuitChange as CircuitChange  # noqa: F401  # MOVED
