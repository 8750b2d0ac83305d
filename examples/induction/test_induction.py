"""Induction heads (Olsson et al. 2022, arXiv 2209.11895) in GPT-2 small.

README.md has the method and the results.
"""

import random
import re

import pytest

from gps_metrics import (
    Key,
    Pair,
    Query,
    attention,
    path_patch,
    random_heads,
    surprisal,
    sweep,
    sweep_attention,
)

LENGTH, REPEATED = 12, 6


def repeated_words(tokenizer, count, seed):
    """Random words, and then their start again. In the corrupted prompt, other words come first.

    The answer is the word that came next the first time, and the foil the other word in its place.
    """
    pieces = [tokenizer.decode(token) for token in range(1000, 10_000)]
    words = [piece for piece in pieces if re.fullmatch(" [a-z]{3,}", piece)]
    draw, pairs = random.Random(seed), []
    for _ in range(count):
        drawn = draw.sample(words, 2 * LENGTH)
        first, others = drawn[:LENGTH], drawn[LENGTH:]
        clean, corrupted = ("".join(start + first[:REPEATED]) for start in (first, others))
        answer, foil = first[REPEATED], others[REPEATED]
        pairs.append(Pair(clean, corrupted, answer, foil, positions={"answer": REPEATED}))
    return pairs


@pytest.fixture(scope="session")
def holdout(circuit_model):
    return repeated_words(circuit_model.tokenizer, 24, seed=1)


@pytest.fixture(scope="session")
def chosen(circuit_model, baseline):
    """By attention alone, on dev: five induction heads, and one previous-token head."""
    dev = repeated_words(circuit_model.tokenizer, 6, seed=0)

    def choose():
        heads = circuit_model.heads
        to_answer = sweep_attention(circuit_model, dev, heads, query="last", key="answer")
        induction = list(to_answer.top(5))
        earlier = [head for head in heads if head.layer < min(each.layer for each in induction)]
        to_previous = sweep_attention(circuit_model, dev, earlier, query="answer", key="query-1")
        (previous,) = to_previous.top(1)
        return {"induction": induction, "previous": previous}

    return baseline.keep("heads", choose)


@pytest.fixture(scope="session")
def lost(circuit_model, holdout, chosen):
    """The share lost when the induction heads are corrupted, and then for each random draw."""
    heads = chosen["induction"]
    groups = [heads, *random_heads(circuit_model.heads, like=heads)]
    return list(sweep(circuit_model, holdout, groups, at="last", into="clean").values())


@pytest.mark.finding("O1")
def test_a_repeated_word_is_expected(circuit_model, holdout, claim):
    """A word is far less surprising when its sequence repeats."""
    new, seen = (surprisal(circuit_model, holdout, of=-1, on=on) for on in ("corrupted", "clean"))
    assert claim(new - seen).low >= 8


@pytest.mark.finding("O2")
def test_five_heads_match_prefixes(circuit_model, holdout, chosen, claim):
    """Each of the five induction heads attends to the word that came next before."""
    heads = chosen["induction"]
    shares = sweep_attention(circuit_model, holdout, heads, query="last", key="answer")
    claim.plot("Attention to the word that came next before", shares)
    assert claim(min(shares.values(), key=float)) >= 0.5


@pytest.mark.finding("O3")
def test_they_copy_that_word(circuit_model, holdout, chosen, claim):
    """They raise that word's logit directly."""
    options = {"at": "last", "unit": "logits", "direct": True}
    assert claim(path_patch(circuit_model, holdout, chosen["induction"], **options)).low > 0


@pytest.mark.finding("O4")
def test_the_prediction_depends_on_them(lost, claim):
    """Part of the prediction is lost when they are corrupted at the last token."""
    claim.plot("Share lost", {"induction heads": lost[0], "random heads": lost[1:]})
    assert claim(lost[0]) >= 0.2


@pytest.mark.finding("O5")
def test_more_than_on_any_random_heads(lost, claim):
    """More is lost than with any of 20 draws of five other heads."""
    assert claim(lost[0] - max(lost[1:], key=float)).low > 0


@pytest.mark.finding("O6")
def test_an_earlier_head_attends_to_the_previous_token(circuit_model, holdout, chosen, claim):
    """An earlier head attends to the previous token."""
    head = chosen["previous"]
    assert claim(attention(circuit_model, holdout, head, query="answer", key="answer-1")) >= 0.8


@pytest.mark.finding("O7")
def test_it_reaches_them_through_their_keys(circuit_model, holdout, chosen, claim):
    """That head reaches the five through their keys more than through their queries."""

    def through(kind):
        inputs = [kind(head.layer, head.head) for head in chosen["induction"]]
        return path_patch(
            circuit_model, holdout, chosen["previous"], to=inputs, at="all", into="clean"
        )

    assert claim(through(Key) - through(Query)).low > 0
