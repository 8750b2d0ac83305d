# isort: skip_file  # MOVED
# fmt: off  # MOVED
# ruff: noqa  # MOVED
from gps_metrics.data.results.sample import Contents as Contents  # noqa: F401  # MOVED
from gps_metrics.data.results.sample import contents_of as contents_of  # noqa: F401  # MOVED
from gps_metrics.data.results.sample import digest as digest  # noqa: F401  # MOVED
from gps_metrics.data.results.sample import moved as moved  # noqa: F401  # MOVED
from gps_metrics.data.results.sample import prompt_digest as prompt_digest  # noqa: F401  # MOVED
