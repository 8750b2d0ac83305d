"""Exact activation patching, and findings about circuits written as pytest tests."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from gps_metrics.data.errors import CircuitError, CircuitWarning, Inconclusive
from gps_metrics.data.introduction import Introduction
from gps_metrics.data.measurement import Measurement
from gps_metrics.data.pair_files import load_pairs
from gps_metrics.data.pairs import Pair, Span
from gps_metrics.data.sites import AttnOut, Head, Key, MlpOut, Query, ResidPost, Value, parse_site

if TYPE_CHECKING:
    from gps_metrics.experiments.ablation import ablate, faithfulness, sweep_ablations
    from gps_metrics.experiments.chat import in_chat
    from gps_metrics.experiments.controls import random_heads
    from gps_metrics.experiments.metrics import Prediction, kl_from_clean, prob_diff
    from gps_metrics.experiments.observation import attention, logit_diff, score, tokens_at
    from gps_metrics.experiments.patching import patch, sweep
    from gps_metrics.experiments.paths import path_patch, sweep_paths
    from gps_metrics.models.loading import load_model
    from gps_metrics.models.model import Model

__all__ = [
    "AttnOut",
    "CircuitError",
    "CircuitWarning",
    "Head",
    "Inconclusive",
    "Introduction",
    "Key",
    "Measurement",
    "MlpOut",
    "Model",
    "Pair",
    "Prediction",
    "Query",
    "ResidPost",
    "Span",
    "Value",
    "ablate",
    "attention",
    "faithfulness",
    "in_chat",
    "kl_from_clean",
    "load_model",
    "load_pairs",
    "logit_diff",
    "parse_site",
    "patch",
    "path_patch",
    "prob_diff",
    "random_heads",
    "score",
    "sweep",
    "sweep_ablations",
    "sweep_paths",
    "tokens_at",
]

# pytest imports this package in every project, so what needs torch is imported on first use.
_NEED_TORCH = {
    "experiments.ablation": ("ablate", "faithfulness", "sweep_ablations"),
    "experiments.chat": ("in_chat",),
    "experiments.controls": ("random_heads",),
    "experiments.metrics": ("Prediction", "kl_from_clean", "prob_diff"),
    "experiments.observation": ("attention", "logit_diff", "score", "tokens_at"),
    "experiments.patching": ("patch", "sweep"),
    "experiments.paths": ("path_patch", "sweep_paths"),
    "models.loading": ("load_model",),
    "models.model": ("Model",),
}


def __getattr__(name: str) -> Any:
    for module, names in _NEED_TORCH.items():
        if name in names:
            return getattr(import_module(f"{__name__}.{module}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
