"""Scores of unpatched runs, and the tokens that they are read at."""

from collections.abc import Iterable

from gps_metrics.data.inputs.pairs import Pair, Side, name_of_side
from gps_metrics.data.results.measurement import Measurement
from gps_metrics.data.sites import Position
from gps_metrics.experiments.harness.arguments import check, require_model, require_side
from gps_metrics.experiments.harness.loop import sample_of
from gps_metrics.experiments.harness.scores import score_items, scored_items, sides_for
from gps_metrics.experiments.metrics.answers import LogOdds
from gps_metrics.experiments.metrics.predictions import Metric, scorer_for
from gps_metrics.experiments.metrics.scoring import how_read
from gps_metrics.model import Model


def logit_diff(
    model: Model, pairs: Iterable[Pair], *, on: Side = "clean", whole_word: bool = False
) -> Measurement:
    """logit(answer) - logit(foil) after each pair's prompt: the clean one, unless `on` says so.

    It is in logits, and positive where the model prefers the answer. For several tokens it is
    ln P(answer) - ln P(foil), which for one is the same. A list of answers or of foils counts by
    its mean. `model` is what `load_model` gives, and `pairs` are the items.

    With `whole_word`, each probability is that of the text and then white space, punctuation or the
    end of the text or turn. `whole_word_logit_diff` is the same as a `metric=`. A pair is always
    scored so if one answer's tokens start another's, so that " swim" does not include " swims".
    """
    return score(model, pairs, metric=LogOdds(whole_word), on=on)


def score(
    model: Model, pairs: Iterable[Pair], *, metric: Metric | None = None, on: Side = "clean"
) -> Measurement:
    """`metric` of the unpatched run of each pair's `on` prompt, in the metric's own unit.

    Without a metric, this is `logit_diff`. `model` is what `load_model` gives, and `pairs` are the
    items.
    """
    require_side("on", on)
    require_model(model)
    scorer = scorer_for(metric)
    model, items = scored_items(model, pairs, scorer)
    sides = sides_for(on, scorer)
    check(items, sides, [], scorer)
    scores = score_items(model, items, sides, scorer, "scoring")
    by_item = {name: by_side[0] for name, by_side in scores.items()}
    prompts = name_of_side([item.pair for item in items], on)
    method = f"{scorer.name} on the {prompts} prompts{how_read(model, items, scorer)}"
    sample = sample_of(items, sides, answers=scorer.reads_answers)
    return Measurement(by_item, scorer.unit, method, _sample=sample, _range=scorer.range)


def unpatched_scores(model: Model, pairs: Iterable[Pair]) -> dict[str, list[float]]:
    """Each pair's clean and corrupted logit difference, from a run that shares their start."""
    items = model.backend.encode(pairs)
    check(items, ["clean", "corrupted"], [], LogOdds())
    return score_items(model, items, ["clean", "corrupted"], LogOdds(), "scoring")


def tokens_at(model: Model, pair: Pair, position: Position, *, on: Side = "clean") -> list[str]:
    """The tokens, as text, that `model` has for the word at `position` in the `pair`'s `on` prompt.

    A patch there uses the last of them, unless it is at "all of" that position.
    """
    return model.backend.encode(pair)[0].pieces_at(position, on)


def require_answers(model: Model, pairs: Iterable[Pair]) -> None:
    """Raise unless this model's tokens can spell every answer and foil. Runs nothing."""
    check(model.backend.encode(pairs), ["clean"], [], LogOdds())
