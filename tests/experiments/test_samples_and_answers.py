"""What an experiment's result knows of its pairs, and answers that overlap."""

import warnings
from functools import partial

import pytest
import torch
from support.tiny import WORDS, suffix_tokenizer, tiny_module, word_tokenizer

from gps_metrics import (
    CircuitError,
    MeanBy,
    Pair,
    ablate,
    attention,
    load_model,
    logit_diff,
    patch,
    prob_diff,
    score,
    surprisal,
)

PAIRS = [
    Pair(f"w{n} w4 w5", f"w{n + 15} w4 w5", " w1", " w2", template=n % 3) for n in range(6, 12)
]
EXPERIMENTS = [
    logit_diff,
    lambda model, pairs: patch(model, pairs, "L0H1", at="last", unit="logits"),
    lambda model, pairs: ablate(model, pairs, "L0H1", at="last", to="zero"),
    lambda model, pairs: logit_diff(model, pairs) - logit_diff(model, pairs, on="corrupted"),
    lambda model, pairs: logit_diff(model, pairs).count(lambda x: x > 0).share,
]


@pytest.fixture(scope="module")
def model():
    return load_model(tiny_module("llama"), suffix_tokenizer())


@pytest.mark.parametrize("experiment", EXPERIMENTS)
def test_repeated_pairs_do_not_narrow_an_interval(model, experiment):
    with warnings.catch_warnings(action="ignore"):
        once, often = (experiment(model, PAIRS * times) for times in (1, 5))
    assert often.interval == pytest.approx(once.interval, abs=1e-4)


@pytest.mark.parametrize("experiment", EXPERIMENTS)
def test_items_are_grouped_by_a_column_of_their_pairs(model, experiment):
    measured = experiment(model, PAIRS)
    by_hand = measured.by({item: int(item) % 3 for item in measured.by_item})
    assert measured.by("template").interval == by_hand.interval != measured.interval
    with pytest.raises(CircuitError, match=r"no 'tempalte' .* \(its columns: template\)"):
        measured.by("tempalte")


@pytest.mark.parametrize(
    "experiment", [surprisal, partial(attention, head="L0H1", query="last", key=0)]
)
def test_nor_do_answers_that_the_measure_never_reads(model, experiment):
    often = [Pair(pair.clean, None, f" w{n}", " w2") for pair in PAIRS for n in range(30, 34)]
    expected = experiment(model, PAIRS).interval
    assert experiment(model, often).interval == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize(("to", "n_pairs"), [(MeanBy("template"), 3), ("mean", 1)])
def test_a_mean_of_an_items_own_prompt_is_refused(model, to, n_pairs):
    alone = [Pair(p.clean, None, " w1", " w2", template=p.template) for p in PAIRS[:n_pairs]]
    with pytest.raises(CircuitError, match="over its own prompt alone"):
        ablate(model, alone, model.heads, at="all", to=to)


def test_punctuation_ends_a_word():
    model = load_model(tiny_module("llama"), word_tokenizer(more_tokens=["▁a", ",", "s"]))
    ids = model.tokenizer.convert_tokens_to_ids
    enders = ids(["</s>", ",", "▁a", *(f"▁{word}" for word in WORDS)])

    @torch.no_grad()
    def log_prob(word):
        tokens = model.tokenizer.encode(f"w3 w4 {word}")
        log_probs = model.module(torch.tensor([tokens])).logits[0].log_softmax(1)
        return float(log_probs[-2, tokens[-1]] + log_probs[-1, enders].logsumexp(0))

    found = logit_diff(model, [Pair("w3 w4", None, " w1", " w2")], whole_word=True)
    assert found.value == pytest.approx(log_prob("w1") - log_prob("w2"), abs=1e-4)


def test_a_mean_by_group_needs_each_group_in_its_pool(model):
    with pytest.raises(CircuitError, match='over= has no pair whose template is "2"'):
        ablate(model, PAIRS, "L0H1", at="last", to=MeanBy("template"), over=PAIRS[:2])


@pytest.mark.parametrize("answers", [[" w1", " w1"], [" w1", " w1s"], [" w1 w7", " w1", " w1 w8"]])
def test_prob_diff_counts_no_probability_twice(model, answers):
    alone, overlapping = (
        score(model, [Pair("w3 w4", None, given, " w2")], metric=prob_diff)
        for given in (" w1", answers)
    )
    torch.testing.assert_close(overlapping.value, alone.value, atol=1e-6, rtol=0)
