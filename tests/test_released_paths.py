"""What a released program imports is still there, under the same path."""

import pickle
from importlib import import_module

import pytest

import gps_metrics
from gps_metrics.released_paths import MOVED

# Each public name's own module in each release, and what the released suites import besides.
RELEASED = {
    "data.baseline": "Baseline",
    "data.circuits": "Circuit Edge",
    "data.errors": "CircuitError CircuitWarning Inconclusive",
    "data.introduction": "Introduction",
    "data.measurement": "Count Measurement Scores mean_of",
    "data.pair_files": "load_pairs",
    "data.pairs": "Pair Place Side Span TokenId",
    "data.sites": "AttnOut Direction Head Key MlpIn MlpOut Neuron ResidPost Site parse_site",
    "data.suites": "Suite load_suite",
    "data.sweeps": "Sweep name_of",
    "engine.items": "Item",
    "engine.model": "Model",
    "experiments.ablation": "Fill Means ablate faithfulness site_means sweep_ablations",
    "experiments.attribution": "attribute",
    "experiments.chat": "in_chat",
    "experiments.circuit_tests": "against_random completeness minimality necessity sweep_parts",
    "experiments.controls": "mediation random_heads random_vectors",
    "experiments.fills": "Fill Means site_means",
    "experiments.instrument": "footprint log_odds self_patch",
    "experiments.metrics": "Metric Prediction kl_from_clean prob_diff",
    "experiments.observation": "attention_by_head attention_by_word require_answers tokens_at",
    "experiments.patching": "OTHER Unit patch sweep",
    "experiments.paths": "path_patch sweep_paths",
    "experiments.properties": "Trial draw_distinct",
    "experiments.random_circuits": "random_circuits",
    "experiments.search": "find_circuit",
    "experiments.surprisal": "suite_accuracy surprisal surprisal_by_word",
    "experiments.surprisal_metric": "surprisal_of",
    "experiments.sweeping": "sweep",
    "loading.load": "load_model",
    "models.hardware": "allowed_devices choose_dtype gpus_among largest_gpu_bytes",
    "models.loading": "load_model",
    "models.model": "Model",
    "models.placement": "gpus_hold",
    "plugin.claims": "Claim",
    "plugin.loading": "gpus_can_hold",
    "plugin.options": "option_path",
}


@pytest.mark.parametrize("path", RELEASED)
def test_a_released_path_has_the_very_objects_that_the_package_has(path):
    module = import_module(f"gps_metrics.{path}")
    for name in RELEASED[path].split():
        assert getattr(module, name) is getattr(gps_metrics, name, getattr(module, name))


def test_every_module_that_has_moved_can_be_imported_in_any_way():
    for path in MOVED:
        package, _, name = f"gps_metrics.{path}".rpartition(".")
        assert import_module(f"{package}.{name}") is getattr(import_module(package), name)
    with pytest.raises(ModuleNotFoundError):
        import_module("gps_metrics.data.nothing")


def test_what_was_pickled_under_a_released_path_loads():
    assert pickle.loads(b"cgps_metrics.data.measurement\nMeasurement\n.") is gps_metrics.Measurement
