"""By which way does the reading go from word to word? Attention is cut, or kept, flow by flow."""

import pytest

from fixtures.figures import name_by
from fixtures.introduction import THE_ROUTE
from fixtures.sweeps import AgainstRandom
from gps_metrics import Flow, faithfulness, find_circuit, sweep_ablations, with_words

pytestmark = THE_ROUTE
N_FLOWS = 200


@pytest.fixture(scope="session")
def blocked(model, holdout, top_heads, draws):
    """The change on holdout when heads cannot look from the quoted word to the cue."""
    top, *others = groups = [
        tuple(Flow(head, "all of disambiguating", "quoted") for head in heads)
        for heads in [top_heads, *draws]
    ]
    changes = sweep_ablations(model, holdout, groups, to="blocked")
    return AgainstRandom(changes[top], [changes[draw] for draw in others])


@pytest.mark.finding("F19a")
def test_blocking_the_four_heads_weakens_the_verb_reading(blocked, claim):
    """Blocking the top 4 heads' view of the disambiguating word lowers the logit difference."""
    assert claim(blocked.top).high < 0


@pytest.mark.finding("F19b")
def test_more_than_blocking_any_random_heads(blocked, claim):
    """Blocking the top 4 lowers the logit difference more than blocking any draw does."""
    assert claim(blocked.top) < min(blocked.draws, key=float)


@pytest.fixture(scope="session")
def route(model, dev, baseline):
    chosen = baseline.keep("route", lambda: find_circuit(model, dev, flows=N_FLOWS))
    return with_words(model, dev[0], chosen)


@pytest.fixture(scope="session")
def on_garden_paths(model, holdout, route):
    return faithfulness(model, holdout, keep=route)


@pytest.fixture(scope="session")
def on_clear_sentences(model, prompts, sample, route):
    return faithfulness(model, prompts.pairs(sample["holdout"], "clear"), keep=route)


@pytest.mark.finding("F20")
def test_the_route_does_the_task(route, on_garden_paths, claim):
    """The route that was found on dev does the task alone on holdout."""
    claim.plot_circuit("The route", route)
    assert claim(on_garden_paths) == pytest.approx(1, abs=0.3)


@pytest.mark.finding("F21a")
def test_it_serves_clear_sentences(on_clear_sentences, sample, claim):
    """The route alone also tells clear sentences from their twins."""
    name_by(claim, sample["holdout"], "clear")
    assert claim(on_clear_sentences).low > 0


@pytest.mark.finding("F21b")
def test_at_least_half_as_well(on_clear_sentences, on_garden_paths, sample, claim):
    """The route keeps at least half as much in clear sentences as in garden paths."""
    name_by(claim, sample["holdout"], "clear")
    assert claim(on_clear_sentences) >= on_garden_paths.value / 2
