"""A sweep's measurements are views of a matrix, and behave as any other."""

import copy
import gc
import pickle
import tracemalloc
import weakref
from dataclasses import FrozenInstanceError, asdict, replace
from functools import partial
from statistics import fmean

import pytest
import torch
from support.tiny import WORDS, tiny_model

import gps_metrics as gps

PAIRS = [gps.Pair(f"{word} w3 w4 w6", f"{word} w3 w5 w6", " w1", " w2") for word in WORDS[10:16]]
SWEEPS = {
    "sweep": partial(gps.sweep, unit="logits"),
    "ablations": gps.sweep_ablations,
    "paths": partial(gps.sweep_paths, unit="logits"),
    "attribute": partial(gps.attribute, unit="logits"),
}
each_sweep = pytest.mark.parametrize("sweep", SWEEPS.values(), ids=SWEEPS)


@each_sweep
def test_a_row_is_the_mean_of_its_items_and_equals_its_copies(sweep):
    model = tiny_model("llama")
    *_, other, row = sweep(model, PAIRS, model.heads, at="last").values()
    assert row.value == fmean(row.by_item.values()) != other.value
    for same in [copy.copy(row), copy.deepcopy(row), pickle.loads(pickle.dumps(row)), replace(row)]:
        assert type(same) is gps.Measurement
        assert same == row and row == same and same != other
        assert (asdict(same), repr(same), same.interval) == (asdict(row), repr(row), row.interval)


@each_sweep
def test_a_sweep_does_not_keep_its_model_in_memory(sweep):
    model = tiny_model("llama")
    swept, module = sweep(model, PAIRS, model.heads, at="last"), weakref.ref(model.module)
    del model
    gc.collect()
    assert module() is None
    assert [len(row.by_item) for row in swept.values()] == [len(PAIRS)] * len(swept)


def test_many_sites_take_a_few_numbers_for_each_item():
    model = tiny_model("llama", num_hidden_layers=1, intermediate_size=2000)
    texts = [f"{one} {other} w3" for one in WORDS[:20] for other in WORDS[:10]]
    pairs = [gps.Pair(f"{text} w4", f"{text} w5", " w1", " w2") for text in texts]
    neurons = [gps.Neuron(0, n) for n in range(2000)]
    gps.attribute(model, pairs[:2], neurons[:2], at="last", unit="logits")  # for the imports
    tracemalloc.start()
    try:
        swept = gps.attribute(model, pairs, neurons, at="last", unit="logits")
        swept.top(3)
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak < 5 * 8 * len(neurons) * len(pairs)


@each_sweep
def test_a_site_that_the_model_lacks_is_refused_among_its_siblings(sweep):
    neurons = [gps.Neuron(0, n) for n in (1, 10_000, 2)]
    with pytest.raises(gps.CircuitError, match="L0N10000"):
        sweep(tiny_model("llama"), PAIRS, neurons, at="last")


def test_a_row_follows_a_change_to_its_items_and_takes_no_other():
    model = tiny_model("llama")
    *_, row = gps.sweep(model, PAIRS, model.heads, at="last", unit="logits").values()
    before = row.value
    row.by_item.popitem()
    assert row.value == fmean(row.by_item.values()) != before
    with pytest.raises(FrozenInstanceError):
        row.note = "mine"


@pytest.mark.parametrize("odd", [gps.Head(1.0, 1), gps.Head(1, torch.tensor(1))], ids=str)
def test_a_number_that_is_no_int_is_named_among_its_siblings(odd):
    with pytest.raises(gps.CircuitError, match="is not an int"):
        gps.sweep(tiny_model("llama"), PAIRS, [gps.Head(1, 0), odd, gps.Head(1, 2)], at="last")
