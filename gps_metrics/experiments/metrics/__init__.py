"""How a run is scored. These names were released under this path."""

from gps_metrics.experiments.metrics.predictions import (
    Metric,
    Prediction,
    kl_from_clean,
    prob_diff,
    scorer_for,
)

__all__ = ["Metric", "Prediction", "kl_from_clean", "prob_diff", "scorer_for"]
