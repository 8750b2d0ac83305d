import gps_metrics.figures.charts  # noqa: F401  # MOVED
