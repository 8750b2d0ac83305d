"""A direction that makes a small chat model talk of the sea. README.md has the method."""

import pytest
from sentences import CONTRASTS, HOLDOUT, ORDINARY, is_fluent, mentions_the_sea

from gps_metrics import ResidPost, find_direction, generate, in_chat, random_directions, surprisal

SITE, STRENGTH = ResidPost(16), 0.6


@pytest.fixture(scope="session")
def direction(circuit_model, baseline):
    def find():
        return find_direction(circuit_model, CONTRASTS, SITE, at="last", method="mean")

    return baseline.keep("sea", find)


def steered(model, along):
    return model.with_edits({along: lambda component: component + STRENGTH * along.length})


def replies_of(model):
    return generate(model, in_chat(model, HOLDOUT), max_tokens=24)


@pytest.fixture(scope="session")
def plain(circuit_model):
    return replies_of(circuit_model).named("plain")


@pytest.fixture(scope="session")
def at_sea(circuit_model, direction):
    return replies_of(steered(circuit_model, direction)).named("steered")


@pytest.mark.finding("S1")
def test_steered_replies_mention_the_sea(at_sea, claim):
    """Most steered replies mention the sea."""
    assert claim(at_sea.count(mentions_the_sea).share.named("replies that mention the sea")) >= 0.6


@pytest.mark.finding("S2")
def test_more_than_plain_ones(at_sea, plain, claim):
    """More of them do than of the plain model's."""
    with_it, without = (texts.count(mentions_the_sea).share for texts in (at_sea, plain))
    assert (
        claim((with_it - without).named("replies that mention the sea, steered less plain")).low > 0
    )


@pytest.mark.finding("S3")
def test_and_than_with_random_directions(circuit_model, direction, at_sea, claim):
    """More do than with any of 3 random directions of the same length."""
    draws = (steered(circuit_model, each) for each in random_directions(direction, draws=3))
    by_chance = {f"random {n}": replies_of(model) for n, model in enumerate(draws, start=1)}
    rows = [
        {"prompt": prompt} | {name: replies[n] for name, replies in by_chance.items()}
        for n, prompt in enumerate(HOLDOUT)
    ]
    claim.attach("the replies with all 3 random directions", rows)
    best = max(texts.named(name).count(mentions_the_sea).share for name, texts in by_chance.items())
    more = at_sea.count(mentions_the_sea).share - best
    assert claim(more.named("replies that mention the sea, steered less the best random")).low > 0


@pytest.mark.finding("S4", control=True)
def test_they_repeat_themselves_no_more(at_sea, plain, claim):
    """Steered replies are about as often free of repetition."""
    with_it, without = (texts.count(is_fluent).share for texts in (at_sea, plain))
    assert claim((with_it - without).named("fluent replies, steered less plain")) >= -0.2


@pytest.mark.finding("S5", control=True)
def test_ordinary_text_suffers_little(circuit_model, direction, claim):
    """Ordinary text gets at most 1 bit a token more surprising."""
    models = steered(circuit_model, direction), circuit_model
    with_it, without = (surprisal(model, ORDINARY, per_token=True) for model in models)
    assert claim((with_it - without).named("surprisal per token, steered less plain")) <= 1
