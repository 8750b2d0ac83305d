from gps_metrics.plugin.endings import Checks, watching_for_checks  # noqa: F401  # MOVED
