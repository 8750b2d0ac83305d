"""Which heads move the reading? Their outputs are patched at the word quoted in the question."""

import pytest

from fixtures.figures import plot_attention, plot_recovery
from fixtures.introduction import ATTENTION_HEADS
from gps_metrics import attention, mean_of, patch

pytestmark = ATTENTION_HEADS
both_controls = pytest.mark.parametrize("control", ["heads", "vectors"])


@pytest.mark.finding("F8")
def test_the_bands_heads_restore_the_verb_reading(whole_band, claim):
    """The band's heads together recover the verb reading (dev)."""
    assert claim(whole_band, published=0.58) >= 0.50


@pytest.mark.finding("F9")
def test_four_heads_do_most_of_that(model, dev, top_heads, whole_band, claim):
    """The top 4 heads give most of what the whole band recovers (dev)."""
    recovered = patch(model, dev, top_heads, at="quoted")
    assert claim(recovered.share_of(whole_band), published=0.70) >= 0.60


@pytest.mark.finding("F10")
def test_four_heads_restore_the_verb_reading(restored, phrasing, claim):
    """The top 4 heads recover the verb reading on holdout ({phrasing} phrasing)."""
    recovered = restored(phrasing=phrasing)
    plot_recovery(claim, phrasing, "top 4 heads", recovered)
    assert claim(recovered, published=0.41) >= 0.40


@pytest.mark.finding("F11")
def test_they_help_in_every_holdout_sentence(restored, holdout, phrasing, claim):
    """The top 4 heads help in every holdout sentence ({phrasing} phrasing)."""
    helped = restored(phrasing=phrasing).count(lambda share: share > 0)
    assert claim(helped, published=13) == len(holdout)


@pytest.mark.finding("F12a", control=True)
@both_controls
def test_random_patches_do_almost_nothing(restored_at_random, control, phrasing, claim):
    """Random {control} recover almost nothing on average ({phrasing} phrasing)."""
    assert abs(claim(mean_of(restored_at_random(control, phrasing)), published=0.01)) <= 0.05


@pytest.mark.finding("F12b")
@both_controls
def test_no_random_draw_reaches_the_four_heads(
    restored, restored_at_random, control, phrasing, claim
):
    """The best draw of random {control} recovers less than the top 4 ({phrasing} phrasing)."""
    draws = restored_at_random(control, phrasing)
    claim.attach("draws", [{"draw": draw.method, "recovered": draw} for draw in draws])
    plot_recovery(claim, phrasing, f"random {control}", draws)
    assert claim(max(draws, key=float)) < restored(phrasing=phrasing)


@pytest.mark.finding("F13")
def test_one_of_them_attends_to_the_disambiguating_word(
    model, dev, holdout, top_heads, baseline, claim
):
    """One of the top 4 heads attends to the disambiguating word (holdout)."""
    plot_attention(claim, model, holdout, top_heads)
    between = {"query": "quoted", "key": "disambiguating"}
    on_dev = {head: attention(model, dev, head, **between) for head in top_heads}
    keenest = max(top_heads, key=lambda head: on_dev[head].value)
    baseline.compare("attending head", keenest)
    head = baseline.keep("attending head", lambda: keenest)
    assert claim(attention(model, holdout, head, **between), published=0.90) >= 0.50
