"""The benchmarks' own workings, on shapes too small to be worth timing."""

import json
from importlib.util import find_spec

import pytest
from support.broken_engine import misread
from support.fake_gpus import fake_gpus
from support.planted import STIMULI
from support.tiny import WORDS, tiny_model

from benchmarks import side_by_side, study_sweeps
from benchmarks.peers.with_hooks import WithHooks
from benchmarks.peers.with_lens import WithLens
from benchmarks.random_gemma import gemma_config
from benchmarks.workloads import Workload
from gps_metrics import Pair
from gps_metrics.garden_path.stimuli import load_stimuli

SMALL = {
    "num_hidden_layers": 8,
    "hidden_size": 32,
    "head_dim": 8,
    "intermediate_size": 8,
    "vocab_size": 256,
}


def agrees(device):
    stimuli = load_stimuli(STIMULI)
    config = gemma_config("4b", **SMALL, sliding_window=8, initializer_range=0.2)
    return study_sweeps.benchmark(
        study_sweeps.random_model(config, stimuli, device, "float32"), stimuli
    )


def test_it_prints_time_memory_and_agreement(capsys):
    with fake_gpus(1e9):
        assert agrees("cuda")
    printed = capsys.readouterr().out
    assert all(
        line in printed for line in ("all the sweeps", "allocated on the GPU", "agrees with plain")
    )


def test_it_notices_an_engine_that_is_wrong(monkeypatch):
    misread(monkeypatch, lambda values: 1.05 * values)
    assert not agrees("cpu")


def test_a_shape_that_does_not_fit_is_refused(monkeypatch):
    monkeypatch.setattr("sys.argv", ["study_sweeps", "27b"])
    with fake_gpus(40e9), pytest.raises(SystemExit, match="take 54 GB in bfloat16"):
        study_sweeps.main()


def small_workload(kind):
    model = tiny_model("llama", hidden_size=64)
    pairs = [
        Pair(f"w3 w4 {word} w6 w7", f"w3 w4 w5 w5 {word} w8 w7", " w1", " w2")
        for word in WORDS[10:20]
    ]
    sites = [site.at(at) for at in ("first_difference", "last") for site in getattr(model, kind)]
    return Workload(model, sites, pairs, (3, 4), sites)


def peers():
    found = {"TransformerLens": WithLens, side_by_side.HOOKS: WithHooks}
    if find_spec("nnsight"):  # only in the benchmark extra
        from benchmarks.peers.with_nnsight import WithNnsight

        found["nnsight"] = WithNnsight
    return found


@pytest.mark.parametrize("kind", ["heads", "layers"])
def test_the_peers_give_the_fast_engines_answers(kind):
    result = side_by_side.compare(small_workload(kind), peers(), rounds=1)
    assert result["agrees"]
    assert "the answers agree" in side_by_side.table(kind, json.loads(json.dumps(result)))


def test_the_comparison_notices_an_engine_that_is_wrong(monkeypatch):
    misread(monkeypatch, lambda values: 1.05 * values)
    assert not side_by_side.compare(
        small_workload("heads"), {side_by_side.HOOKS: WithHooks}, rounds=1
    )["agrees"]
