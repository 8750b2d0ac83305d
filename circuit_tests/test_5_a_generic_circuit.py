"""Is it a circuit for garden paths, or one that carries any word's role?"""

import pytest

from fixtures.figures import name_by
from fixtures.introduction import A_GENERIC_CIRCUIT
from gps_metrics import Count, Inconclusive, ResidPost, mediation, sweep

pytestmark = A_GENERIC_CIRCUIT


@pytest.mark.finding("F16a")
def test_the_same_heads_serve_clear_sentences(restored, sample, claim):
    """Taken from a clear sentence, the top 4 heads also recover the verb reading."""
    name_by(claim, sample["holdout"], "clear")
    assert claim(restored("clear")).low > 0


@pytest.mark.finding("F16b")
def test_at_least_half_as_well(restored, sample, claim):
    """The top 4 recover at least half as much from clear sentences as from garden paths."""
    name_by(claim, sample["holdout"], "clear")
    assert claim(restored("clear")) >= restored("garden_path").value / 2


@pytest.mark.finding("F17")
def test_no_head_serves_garden_paths_alone(model, prompts, sample, head_sweep, claim):
    """None of the heads that serve garden paths serves them alone."""
    active = [head for head, recovered in head_sweep.items() if recovered.value >= 0.02]
    if not active:
        raise Inconclusive("No head of the band recovers 2% on dev, so there is none to examine.")
    clear = sweep(model, prompts.pairs(sample["dev"], "clear"), active, at="quoted")
    alone = Count({str(head): clear[head].value < head_sweep[head].value / 10 for head in active})
    rows = [
        {
            "head": h,
            "alone": "yes" if alone.by_item[str(h)] else None,
            "garden path": head_sweep[h],
            "clear": clear[h],
        }
        for h in active
    ]
    caption = (
        "What each head recovers from each kind of sentence, on dev. Alone: under a tenth as much"
        " from clear ones."
    )
    claim.attach("heads", rows, caption=caption, flag="alone")
    assert claim(alone, published=0) == 0


@pytest.fixture(scope="session")
def removed(model, holdout, band, top_heads, draws):
    """The share of the disambiguating word's effect that goes when heads keep their unpatched values."""  # noqa: E501 (a title is one line)
    if band[0] == 0:
        raise Inconclusive("The band starts at layer 0, so there is no layer below it to patch.")
    cue = ResidPost(band[0] - 1).at("disambiguating")
    return mediation(model, holdout, cue, through=[tuple(top_heads), *draws], at="quoted")


@pytest.mark.finding("F18a")
def test_the_four_heads_carry_the_cue(removed, top_heads, claim):
    """The top 4 heads carry part of the disambiguating word's effect."""
    assert claim(removed[tuple(top_heads)]) >= 0.25


@pytest.mark.finding("F18b")
def test_more_of_it_than_any_random_heads(removed, top_heads, draws, claim):
    """The top 4 carry more of the disambiguating word's effect than any draw does."""
    assert claim(removed[tuple(top_heads)]) > max(removed[draw].value for draw in draws)
