"""Exact activation patching, and findings about circuits written as pytest tests."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from gps_metrics.data.baseline import Baseline
from gps_metrics.data.circuits import Circuit, Edge
from gps_metrics.data.errors import CircuitError, CircuitWarning, Inconclusive
from gps_metrics.data.introduction import Introduction
from gps_metrics.data.measurement import Count, Measurement, mean_of
from gps_metrics.data.pair_files import load_pairs
from gps_metrics.data.pairs import Pair, Span, TokenId
from gps_metrics.data.sites import (
    AttnOut,
    Direction,
    Head,
    Key,
    MlpIn,
    MlpOut,
    Neuron,
    Query,
    ResidPost,
    Value,
    parse_site,
)
from gps_metrics.data.sweeps import Sweep

if TYPE_CHECKING:
    from gps_metrics.data.suites import Suite, load_suite
    from gps_metrics.engine.model import Model
    from gps_metrics.experiments.ablation import ablate, faithfulness, sweep_ablations
    from gps_metrics.experiments.attribution import attribute
    from gps_metrics.experiments.chat import in_chat
    from gps_metrics.experiments.circuit_tests import (
        against_random,
        completeness,
        faithfulness_error,
        minimality,
        necessity,
        sweep_parts,
    )
    from gps_metrics.experiments.controls import mediation, random_heads, random_vectors
    from gps_metrics.experiments.fills import site_means
    from gps_metrics.experiments.metrics import Prediction, kl_from_clean, prob_diff
    from gps_metrics.experiments.observation import (
        attention,
        attention_by_word,
        logit_diff,
        score,
        tokens_at,
    )
    from gps_metrics.experiments.patching import patch
    from gps_metrics.experiments.paths import path_patch, sweep_paths
    from gps_metrics.experiments.random_circuits import random_circuits
    from gps_metrics.experiments.search import find_circuit
    from gps_metrics.experiments.surprisal import suite_accuracy, surprisal, surprisal_by_word
    from gps_metrics.experiments.surprisal_metric import surprisal_of
    from gps_metrics.experiments.sweeping import sweep
    from gps_metrics.loading.load import load_model
    from gps_metrics.plugin.claims import Claim
    from gps_metrics.plugin.loading import gpus_can_hold
    from gps_metrics.plugin.options import option_path

__all__ = [
    "AttnOut",
    "Baseline",
    "Circuit",
    "CircuitError",
    "CircuitWarning",
    "Claim",
    "Count",
    "Direction",
    "Edge",
    "Head",
    "Inconclusive",
    "Introduction",
    "Key",
    "Measurement",
    "MlpIn",
    "MlpOut",
    "Model",
    "Neuron",
    "Pair",
    "Prediction",
    "Query",
    "ResidPost",
    "Span",
    "Suite",
    "Sweep",
    "TokenId",
    "Value",
    "ablate",
    "against_random",
    "attention",
    "attention_by_word",
    "attribute",
    "completeness",
    "faithfulness",
    "faithfulness_error",
    "find_circuit",
    "gpus_can_hold",
    "in_chat",
    "kl_from_clean",
    "load_model",
    "load_pairs",
    "load_suite",
    "logit_diff",
    "mean_of",
    "mediation",
    "minimality",
    "necessity",
    "option_path",
    "parse_site",
    "patch",
    "path_patch",
    "prob_diff",
    "random_circuits",
    "random_heads",
    "random_vectors",
    "score",
    "site_means",
    "suite_accuracy",
    "surprisal",
    "surprisal_by_word",
    "surprisal_of",
    "sweep",
    "sweep_ablations",
    "sweep_parts",
    "sweep_paths",
    "tokens_at",
]

# pytest imports this package in every project, and a notebook needs no pytest. So what needs
# torch or pytest is imported on first use.
_ON_FIRST_USE = {
    "data.suites": ("Suite", "load_suite"),
    "engine.model": ("Model",),
    "experiments.ablation": ("ablate", "faithfulness", "sweep_ablations"),
    "experiments.attribution": ("attribute",),
    "experiments.chat": ("in_chat",),
    "experiments.circuit_tests": (
        "against_random",
        "completeness",
        "faithfulness_error",
        "minimality",
        "necessity",
        "sweep_parts",
    ),
    "experiments.controls": ("mediation", "random_heads", "random_vectors"),
    "experiments.fills": ("site_means",),
    "experiments.metrics": ("Prediction", "kl_from_clean", "prob_diff"),
    "experiments.observation": (
        "attention",
        "attention_by_word",
        "logit_diff",
        "score",
        "tokens_at",
    ),
    "experiments.patching": ("patch",),
    "experiments.paths": ("path_patch", "sweep_paths"),
    "experiments.random_circuits": ("random_circuits",),
    "experiments.search": ("find_circuit",),
    "experiments.surprisal": ("suite_accuracy", "surprisal", "surprisal_by_word"),
    "experiments.surprisal_metric": ("surprisal_of",),
    "experiments.sweeping": ("sweep",),
    "loading.load": ("load_model",),
    "plugin.claims": ("Claim",),
    "plugin.loading": ("gpus_can_hold",),
    "plugin.options": ("option_path",),
}


def __getattr__(name: str) -> Any:
    for module, names in _ON_FIRST_USE.items():
        if name in names:
            return getattr(import_module(f"{__name__}.{module}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
