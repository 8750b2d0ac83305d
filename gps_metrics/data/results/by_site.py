# isort: skip_file  # MOVED
# fmt: off  # MOVED
# ruff: noqa  # MOVED
from gps_metrics.data.results.sweeps import BySite as BySite  # noqa: F401  # MOVED
from gps_metrics.data.results.sweeps import name_of as name_of  # noqa: F401  # MOVED
