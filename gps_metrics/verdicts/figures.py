# isort: skip_file  # MOVED
# fmt: off  # MOVED
# ruff: noqa  # MOVED
from gps_metrics.verdicts.snapshot import Series as Series  # noqa: F401  # MOVED
from gps_metrics.verdicts.snapshot import Snapshot as Snapshot  # noqa: F401  # MOVED
from gps_metrics.verdicts.snapshot import as_series as as_series  # noqa: F401  # MOVED
from gps_metrics.verdicts.record import Blamed as Blamed  # noqa: F401  # MOVED
from gps_metrics.figures.kinds import finite as finite  # noqa: F401  # MOVED
from gps_metrics.data.results.measurement import weights_of as weights_of  # noqa: F401  # MOVED
from gps_metrics.data.results.measurement import marked as marked  # noqa: F401  # MOVED
from gps_metrics.data.results.blame import shares_of as shares_of  # noqa: F401  # MOVED
