"""The general executor's shortcuts: each saves work where it is exact, and is dropped elsewhere."""

import random
from contextlib import contextmanager
from unittest import mock

import pytest
import torch
from transformers import DynamicCache

from benchmarks.families.tiny_models import WORDS, tiny_module, word_tokenizer
from gps_metrics import Pair, attribute, load_model, logit_diff, surprisal, sweep
from gps_metrics.engine.executors.general.forward_pass import into_passes
from gps_metrics.engine.executors.general.shortcuts import Shortcuts, ShortcutTrials
from gps_metrics.engine.memory import Memory
from gps_metrics.engine.numerics.settings import measuring

START = " ".join(random.Random(0).choices(WORDS, k=33))
PAIRS = [
    Pair(f"{START} {word} w4 w5 {ending}", f"{START} w9 w4 w5 {ending}", " w1", " w2")
    for word, ending in [("w3", "w6"), ("w7", "w6 w8"), ("w8", "w7")]
]
WRONG_FROM_THEIR_CACHE = ["mamba", "falcon_mamba", "jamba", "bamba", "zamba"]
WRONG_FROM_THEIR_CACHE += ["axk2", "glm_moe_dsa", "hy_v4"]  # these choose their keys


def general(family, dtype=torch.float32):
    return load_model(tiny_module(family).to(dtype), word_tokenizer(), engine="general")


@contextmanager
def shortcuts_of(model):
    trials = model.backend.runner.executors.shortcut_trials
    with measuring(model.module, gradients=True):
        yield trials.shortcuts(longest=40)


def without_shortcuts():
    return mock.patch.object(ShortcutTrials, "shortcuts", lambda *_, **__: Shortcuts())


def effects(model, experiment=sweep, layers=slice(None)):
    sites = [layer.at("first_difference") for layer in model.layers[layers]]
    measured = experiment(model, PAIRS, sites, unit="logits")
    return [effect for each in measured.values() for effect in each.by_item.values()]


def work_of(model, experiment):
    """The shape of each call of an MLP, once the trials are over: [prompt, token]."""
    experiment()
    mlp, shapes = type(model.module.model.layers[0].mlp), []
    forward = mlp.forward

    def noting(self, hidden):
        shapes.append(hidden.shape[:2])
        return forward(self, hidden)

    # On the class, since a model with hooks gets no shortcuts.
    with mock.patch.object(mlp, "forward", noting):
        experiment()
    return shapes


def tokens_computed(model, experiment):
    return sum(shape.numel() for shape in work_of(model, experiment))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("family", WRONG_FROM_THEIR_CACHE)
def test_a_family_that_goes_on_wrongly_from_its_cache_is_given_none(family, dtype):
    with shortcuts_of(general(family, dtype)) as shortcuts:
        assert not shortcuts.caches(gradients=False)


def test_without_its_trial_such_a_cache_would_give_a_wrong_number():
    with without_shortcuts():
        expected = effects(general("bamba"))
    assert effects(general("bamba")) == pytest.approx(expected, abs=1e-4)
    with mock.patch.object(ShortcutTrials, "passes", return_value=True):
        assert effects(general("bamba")) != pytest.approx(expected, abs=1e-3)


@pytest.mark.parametrize("experiment", [sweep, attribute])
@pytest.mark.parametrize("family", ["llama", "gemma4_text", "qwen3_5_text"])
def test_shortcuts_save_most_of_the_work_and_change_no_answer(family, experiment):
    model = general(family)

    def measure():
        return effects(model, experiment)

    with without_shortcuts():
        expected, in_whole_passes = measure(), tokens_computed(model, measure)
    assert max(map(abs, expected)) > 0.01
    assert measure() == pytest.approx(expected, abs=1e-4)
    assert tokens_computed(model, measure) < in_whole_passes / 3


def test_the_layers_below_a_patch_are_not_run_again():
    model = general("llama")
    early = tokens_computed(model, lambda: effects(model, layers=slice(0, 1)))
    late = tokens_computed(model, lambda: effects(model, layers=slice(2, 3)))
    assert late < early


def test_layers_whose_keys_later_ones_read_are_not_skipped():
    """In this Gemma-4, the last two layers use the keys and values of the first two."""
    with shortcuts_of(general("gemma4_text")) as shortcuts:
        skipped = shortcuts.skips([1, 2, 3, 4], after_cache=True)
    assert skipped == {1: 0, 2: 0, 3: 0, 4: 4}


def test_a_model_with_edits_does_no_more_work():
    model = general("llama")
    edited = model.with_edits({"L1resid": torch.tanh})
    with without_shortcuts():
        expected = effects(edited)
    assert effects(edited) == pytest.approx(expected, abs=1e-4)
    assert effects(edited) != pytest.approx(effects(model), abs=1e-3)
    plain = tokens_computed(model, lambda: effects(model))
    assert tokens_computed(edited, lambda: effects(edited)) == plain


def test_a_backward_batch_is_one_pass_though_it_has_a_cache_besides():
    memory = Memory(tiny_module("llama"))
    passes = into_passes(range(4), lambda _: 36, 32, 16, memory, Shortcuts().pads)
    assert list(passes) == [[0, 1, 2, 3]]
    # A long enough cache leaves no room for a second row.
    start = 8 * memory.tokens_at_once
    passes = into_passes(range(4), lambda _: start + 4, start, 16, memory, Shortcuts().pads)
    assert list(passes) == [[0], [1], [2], [3]]


def test_prompts_of_unequal_length_share_a_pass():
    model = general("llama")
    pairs = [Pair(" ".join(WORDS[n : 2 * n]), None, " w1", " w2") for n in (5, 6, 7)]
    shapes = work_of(model, lambda: logit_diff(model, pairs))
    assert shapes == [(3, 8)] * model.n_layers


def test_but_not_where_later_tokens_reach_earlier_ones():
    model = general("llama")
    attention = type(model.module.model.layers[0].self_attn)
    forward = attention.forward

    def leaking(self, *args, **options):
        output, weights = forward(self, *args, **options)
        # Only in prompts that are longer than those of the first checks.
        return output + output[:, 20:].sum(dim=1, keepdim=True), weights

    with mock.patch.object(attention, "forward", leaking), shortcuts_of(model) as shortcuts:
        assert not shortcuts.pads()
        assert not shortcuts.caches(gradients=False)


def test_a_model_with_the_users_hook_runs_whole_prompts_one_at_a_time():
    model = general("llama")
    model.module.model.layers[1].register_forward_hook(lambda *_: None)
    assert set(work_of(model, lambda: effects(model))) == {(1, 38), (1, 39)}


@pytest.fixture
def long_text(monkeypatch):
    for module in ("executor", "unpatched"):
        monkeypatch.setattr(f"gps_metrics.engine.executors.general.{module}.LONGEST_WHOLE", 20)
    return START


@pytest.mark.parametrize("engine", ["fast", "general"])
def test_a_long_text_runs_in_pieces_and_a_short_one_beside_it_whole(engine, long_text):
    model = general("llama").with_engine(engine).with_edits({"L1resid": torch.tanh})

    def bits():
        return list(surprisal(model, [long_text, "w3 w4 w5"]).by_item.values())

    with mock.patch.object(ShortcutTrials, "allows_pieces", return_value=False):
        expected = bits()
    assert bits() == pytest.approx(expected, abs=1e-3)
    assert set(work_of(model, bits)) == {(1, 11), (1, 3)}
    assert dict(model.executors) == {"general": None}


def test_it_runs_whole_where_the_cache_is_wrong(long_text, monkeypatch):
    expected, update = surprisal(general("llama"), [long_text]).value, DynamicCache.update

    def forgetful(cache, keys, values, *args, **options):
        all_keys, all_values = update(cache, keys, values, *args, **options)
        return all_keys, all_values.roll(1, dims=2)

    monkeypatch.setattr(DynamicCache, "update", forgetful)
    assert surprisal(general("llama"), [long_text]).value == pytest.approx(expected, abs=1e-3)
    with mock.patch.object(ShortcutTrials, "passes", return_value=True):
        assert surprisal(general("llama"), [long_text]).value != pytest.approx(expected, abs=0.1)
