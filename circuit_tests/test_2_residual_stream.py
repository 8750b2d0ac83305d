"""Where is the reading, layer by layer? One block's output is patched at one position at a time."""

from itertools import pairwise

import numpy
import pytest

from fixtures.figures import list_tokens
from fixtures.introduction import RESIDUAL_STREAM
from gps_metrics.garden_path.curves import centroid, largest_absolute, last_quarter, peak

pytestmark = RESIDUAL_STREAM
both_splits = pytest.mark.parametrize("split", ["dev", "holdout"])
every_sweep = pytest.mark.parametrize(
    ("split", "direction"), [("dev", "restore"), ("dev", "break"), ("holdout", "restore")]
)


@pytest.mark.finding("F4a")
@every_sweep
def test_the_disambiguating_word_matters(model, prompts, sample, curves, split, direction, claim):
    """Patching the disambiguating word moves the answer, at its best layer ({split}, {direction})."""  # noqa: E501 (a title is one line)
    if direction == "restore":
        list_tokens(claim, model, prompts.pairs(sample[split]))
    assert claim(peak(curves(split, direction)["disambiguating"])) >= 0.50


@pytest.mark.finding("F4b", control=True)
@every_sweep
def test_the_end_of_the_sentence_does_not(curves, split, direction, claim):
    """Patching the final stop does little at any layer ({split}, {direction})."""
    assert abs(claim(largest_absolute(curves(split, direction)["end"]))) <= 0.15


@pytest.mark.finding("F5")
@both_splits
def test_the_reading_leaves_the_disambiguating_word(curves, split, claim):
    """The disambiguating word no longer matters in the last quarter of layers ({split})."""
    late = last_quarter(curves(split)["disambiguating"])
    assert abs(claim(largest_absolute(late))) <= 0.05


@pytest.mark.finding("F6a")
@both_splits
def test_it_travels_to_the_quoted_word_and_then_to_the_last(curves, split, claim):
    """The reading passes disambiguating, quoted and last in order, so many layers apart ({split})."""  # noqa: E501 (a title is one line)
    centroids = {at: centroid(curves(split)[at]) for at in ("disambiguating", "quoted", "last")}
    claim.explain(
        "The value is the smaller step between the mean layers of the curves: "
        + ", ".join(f"{at} {layer:.1f}" for at, layer in centroids.items())
    )
    steps = [later - earlier for earlier, later in pairwise(centroids.values())]
    smallest = numpy.min(steps)  # unlike the built-in, this passes a NaN on
    assert claim(smallest, unit="layers") > 0


@pytest.mark.finding("F6b")
@both_splits
def test_the_quoted_word_holds_it_on_the_way(curves, split, claim):
    """The quoted word holds the verb reading, at its best layer ({split})."""
    assert claim(peak(curves(split)["quoted"])) >= 0.25


@pytest.mark.finding("F7")
@both_splits
def test_it_ends_in_the_last_token(curves, split, claim):
    """The last token holds the verb reading at the last layer but one ({split})."""
    assert claim(curves(split)["last"][-2]) >= 0.90
