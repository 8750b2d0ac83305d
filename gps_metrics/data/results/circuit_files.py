# isort: skip_file  # MOVED
# fmt: off  # MOVED
# ruff: noqa  # MOVED
from gps_metrics.data.results.circuits import SearchRecord as SearchRecord  # noqa: F401  # MOVED
from gps_metrics.data.results.circuits import StoredCircuit as StoredCircuit  # noqa: F401  # MOVED
