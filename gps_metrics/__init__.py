"""Exact activation patching, and findings about circuits written as pytest tests."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from gps_metrics.data.errors import CircuitError, Inconclusive
from gps_metrics.data.measurement import Measurement
from gps_metrics.data.pairs import Pair, Span, load_pairs
from gps_metrics.data.sites import Head, ResidPost, parse_site

if TYPE_CHECKING:
    from gps_metrics.experiments.ablation import ablate
    from gps_metrics.experiments.observation import attention, logit_diff
    from gps_metrics.experiments.patching import patch, sweep
    from gps_metrics.models.loading import load_model
    from gps_metrics.models.model import Model

__all__ = [
    "CircuitError",
    "Head",
    "Inconclusive",
    "Measurement",
    "Model",
    "Pair",
    "ResidPost",
    "Span",
    "ablate",
    "attention",
    "load_model",
    "load_pairs",
    "logit_diff",
    "parse_site",
    "patch",
    "sweep",
]

# pytest imports this package in every project, so what needs torch is imported on first use.
_NEEDS_TORCH = {
    "Model": "models.model",
    "ablate": "experiments.ablation",
    "attention": "experiments.observation",
    "load_model": "models.loading",
    "logit_diff": "experiments.observation",
    "patch": "experiments.patching",
    "sweep": "experiments.patching",
}


def __getattr__(name: str) -> Any:
    if name not in _NEEDS_TORCH:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_NEEDS_TORCH[name]}"), name)
