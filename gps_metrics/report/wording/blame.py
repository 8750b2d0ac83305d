# isort: skip_file  # MOVED
# fmt: off  # MOVED
# ruff: noqa  # MOVED
from gps_metrics.report.wording.changes import MOST_SUSPECTS as MOST_SUSPECTS  # noqa: F401  # MOVED
from gps_metrics.report.wording.changes import Suspect as Suspect  # noqa: F401  # MOVED
from gps_metrics.report.wording.changes import suspects as suspects  # noqa: F401  # MOVED
from gps_metrics.report.wording.changes import why_no_blame as why_no_blame  # noqa: F401  # MOVED
