"""The benchmarks' own workings, on shapes too small to be worth timing."""

import json
from importlib.util import find_spec

import pytest
from support.broken_engine import misread
from support.tiny import WORDS, tiny_model

from benchmarks import cells, side_by_side
from benchmarks.peers.with_hooks import WithHooks
from benchmarks.peers.with_lens import WithLens
from benchmarks.workloads import Workload
from gps_metrics import Pair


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


@pytest.mark.filterwarnings("ignore::gps_metrics.CircuitWarning")
@pytest.mark.parametrize("name", ["heads, at the last token", "heads, ablated", "direct paths"])
def test_a_sweeps_operations_do_not_grow_with_a_layers_heads(name):
    def count(n_heads):
        heads = {"num_attention_heads": n_heads, "num_key_value_heads": n_heads}
        model = tiny_model("llama", hidden_size=64, head_dim=4, **heads)
        sweep = cells.sweeps(model, cells.random_pairs(4))[name]
        sweep()  # for the trials
        with cells.Operations() as operations:
            sweep()
        return operations.count

    assert 0 < count(16) < 1.2 * count(4)
