from gps_metrics.engine.text.answers import distinct_events, overlap  # noqa: F401  # MOVED
