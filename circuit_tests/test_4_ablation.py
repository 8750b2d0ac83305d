"""What happens without the four heads? They are ablated at the quoted word, on holdout."""

import pytest

from fixtures.figures import name_by, plot_ablation
from fixtures.introduction import ABLATION
from gps_metrics import mean_of
from gps_metrics.garden_path.curves import toward_zero

pytestmark = ABLATION
both_ablations = pytest.mark.parametrize("to", ["zero", "mean"])
unambiguous = pytest.mark.parametrize("sentence", ["clear", "twin"])


@pytest.mark.finding("F14a")
@both_ablations
def test_ablation_weakens_the_verb_reading(ablated, to, claim):
    """Ablating the top 4 heads to {to} lowers garden paths' logit difference."""
    plot_ablation(claim, "garden_path", to, ablated("garden_path", to))
    assert claim(ablated("garden_path", to).top).high < 0


@pytest.mark.finding("F14b")
@both_ablations
def test_more_than_any_random_heads_do(ablated, to, claim):
    """Ablating the top 4 to {to} lowers the logit difference more than any draw does."""
    top, draws = ablated("garden_path", to)
    assert claim(top) < min(draws, key=float)


@pytest.mark.finding("F15a")
@both_ablations
@unambiguous
def test_it_makes_unambiguous_sentences_less_sure_too(ablated, sample, sentence, to, claim):
    """Ablating the top 4 to {to} makes {sentence} sentences less sure than random heads do."""
    name_by(claim, sample["holdout"], sentence)
    plot_ablation(claim, sentence, to, ablated(sentence, to))
    top, draws = ablated(sentence, to)
    beyond_random = toward_zero(top) - mean_of([toward_zero(draw) for draw in draws])
    method = "how far ablating the top 4 moves the logit difference toward 0, less the mean draw"
    assert claim(beyond_random.named(method)).low > 0


@pytest.mark.finding("F15b")
@both_ablations
@unambiguous
def test_but_by_less(ablated, sample, sentence, to, claim):
    """Ablating the top 4 to {to} moves garden paths further than {sentence} sentences."""
    name_by(claim, sample["holdout"], "garden_path", sentence)
    lowered = -ablated("garden_path", to).top
    further = lowered - toward_zero(ablated(sentence, to).top)
    method = f"the fall in garden paths, less how far the {sentence} sentences move toward 0"
    assert claim(further.named(method)).low > 0
