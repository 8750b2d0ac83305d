from gps_metrics.verdicts.baselines.stored import how_to_renew  # noqa: F401  # MOVED
