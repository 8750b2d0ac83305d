"""What a model predicts, and what it would if it ended at an earlier layer."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from gps_metrics.data.errors import CircuitError
from gps_metrics.data.inputs.pairs import Pair, Side, name_of_side
from gps_metrics.data.inputs.texts import as_pairs
from gps_metrics.data.results.looks import Lens
from gps_metrics.data.results.measurement import Measurement
from gps_metrics.data.results.texts import Tokens, TopTokens
from gps_metrics.data.sites import Position, ResidPost, Site
from gps_metrics.engine.request import FINAL_STATE, Needs, Progress, Runs
from gps_metrics.engine.text.items import EncodedPair
from gps_metrics.engine.text.positions import has_several_tokens
from gps_metrics.experiments.harness.arguments import (
    check,
    is_a_count,
    located,
    position_of,
    require_side,
)
from gps_metrics.experiments.harness.loop import Loop, read, sample_of
from gps_metrics.experiments.harness.scores import ScoringLoop, scored_items, sides_for
from gps_metrics.experiments.harness.swept_sites import SweptPositions, SweptSites
from gps_metrics.experiments.looking.lens_route import LoopWithCleanAtEachPosition, StraightToOutput
from gps_metrics.experiments.metrics.log_probs import ROWS_AT_ONCE
from gps_metrics.experiments.metrics.predictions import Metric, Prediction, scorer_for
from gps_metrics.experiments.metrics.scoring import Scorer, how_read
from gps_metrics.model import Model


def top_tokens(
    model: Model,
    pairs: Iterable[Pair | str],
    *,
    at: Position = "last",
    on: Side = "clean",
    count: int = 5,
    layer: int | None = None,
) -> TopTokens:
    """The likeliest next tokens after each prompt.

    Args:
        model: what `load_model` gives.
        pairs: the items, or plain sentences.
        at: the token after which they would come.
        on: which prompt of each pair is read.
        count: how many to give.
        layer: read them from this layer's output, as `logit_lens` does.

    Returns:
        For each prompt a list of tokens, as text, which has their `.probabilities` and says whether
        it `.has_answer`. `.count(condition)` makes of them a count to claim.
    """
    require_side("on", on)
    if not is_a_count(count):
        raise CircuitError(f"count={count!r} is not a number of tokens. Use 1 or more.")
    (site,) = located(model, ResidPost(0 if layer is None else layer), at)
    _require_single_tokens([site])
    items = model.backend.encode(as_pairs(pairs))
    check(items, [on], [at])
    if layer is None:
        loop = Loop(model, items, [on], Needs([site]))
        states = loop.observe("reading", partial(read, site=FINAL_STATE, side=on, at=at))
    else:
        states = _lens_states(model, items, [site], on)
    found = [
        _likeliest(model, item, state, count)[0]._following(
            item.name, item.pair, item.pair._plain(on)
        )
        for item, state in zip(items, states, strict=True)
    ]
    through = "" if layer is None else f", through the logit lens at layer {layer}"
    method = f"The likeliest tokens after {at} in {model.label}{through}{how_read(model, items)}"
    return TopTokens(found, method, sample_of(items, [on], answers=False))


def logit_lens(
    model: Model,
    pairs: Iterable[Pair | str],
    *,
    at: SweptPositions = "last",
    on: Side = "clean",
    metric: Metric | None = None,
) -> Lens:
    """Score each layer's output as if it were the last's: through the final norm and unembedding.

    Args:
        model: what `load_model` gives.
        pairs: the items, or plain sentences.
        at: a position, a list of them, or "each" for every token.
        on: which prompt of each pair is read.
        metric: by default the logit difference. Without foils that is the answer's probability,
            and without answers the probability of that layer's own likeliest token. A metric's
            `prediction.clean` is the model's own at that position of the clean prompt.

    Returns:
        A sweep with a measurement for each `ResidPost`, or for each at each position. For one
        prompt, its heatmap also names each cell's likeliest token.
    """
    require_side("on", on)
    swept = SweptSites(model, as_pairs(pairs), getattr(model, "layers", ()), at, on)
    _require_single_tokens(swept.sites)
    scorer = _scorer_for(metric, swept.pairs)
    model, items = scored_items(model, swept.pairs, scorer)
    sides = sides_for(on, scorer)
    check(items, sides, [], scorer)
    route = StraightToOutput(model, items, swept.sites, on, scorer)
    kind = ScoringLoop if metric is None else LoopWithCleanAtEachPosition
    loop = kind(model, items, sides, Needs(route.sites), scorer=scorer, route=route)
    scores = loop.score_plans("looking", route.plans)

    sample = sample_of(items, [on], answers=scorer.reads_answers)
    how = f"{scorer.name} on the {name_of_side(swept.pairs, on)} prompts, through the logit lens"
    notes = how_read(model, items, scorer)
    measured = swept.result(
        Measurement(
            {name: each.patched[column] for name, each in scores.items()},
            scorer.unit,
            f"{how} at {site}{notes}",
            _sample=sample,
        )
        for column, site in enumerate(swept.sites)
    )
    lens, cells = Lens(measured), {}
    if len(items) == 1 and len(swept.sites) > model.n_layers:
        (states,) = _lens_states(model, items, swept.sites, on)
        likeliest = _likeliest(model, items[0], states, 1)
        cells = {key: top[0] for key, top in zip(lens, likeliest, strict=True)}
    lens._labels = replace(measured._labels, title="Logit lens", measure=scorer.name, cells=cells)
    return lens


def _require_single_tokens(sites: Sequence[Site]) -> None:
    for position in filter(has_several_tokens, map(position_of, sites)):
        raise CircuitError(
            f'at="{position}" is several tokens, and a prediction is made at one. Name one; for'
            ' every token in turn, give logit_lens at="each".'
        )


def _scorer_for(metric: Metric | None, pairs: Sequence[Pair]) -> Scorer:
    if metric is not None or any(pair.foil != () for pair in pairs):
        return scorer_for(metric)
    has_answers = any(pair.answer != () for pair in pairs)
    scorer = scorer_for(_of_the_answer if has_answers else _of_the_likeliest)
    scorer.name = f"probability of the {'answer' if has_answers else 'likeliest token'}"
    scorer.unit = "share"
    return scorer


def _of_the_answer(prediction: Prediction) -> Tensor:
    return prediction._probability_of_any("answer")


def _of_the_likeliest(prediction: Prediction) -> Tensor:
    return prediction.log_probs.max().exp()


def _lens_states(
    model: Model, items: Sequence[EncodedPair], sites: Sequence[Site], side: Side
) -> list[Tensor]:
    """For each item, [site, feature]: the final state that each site's activations would give."""
    items = model.backend.encode(replace(item.meant, answer=(), foil=()) for item in items)
    scorer = scorer_for(_of_the_likeliest)
    route = StraightToOutput(model, items, sites, side, scorer)
    loop = ScoringLoop(model, items, [side], Needs(route.sites), scorer=scorer, route=route)

    def work(runs: Runs, batch: Sequence[EncodedPair], progress: Progress) -> Iterator[Tensor]:
        for _, *through_lens in loop.run_items(runs, batch, route.plans, progress):
            yield torch.cat([run.states for run in through_lens])

    return loop.run("looking", work, steps_per_item=1 + len(sites))


@torch.no_grad()
def _likeliest(model: Model, item: EncodedPair, states: Tensor, count: int) -> list[Tokens]:
    """For each of the item's final states."""
    found, answers = [], _answers_of_one_token(item)
    for some in states.split(ROWS_AT_ONCE):
        by_token = model.backend.logits(some).softmax(dim=1)
        probabilities, numbers = by_token.topk(min(count, by_token.shape[1]))
        for its_numbers, its_probabilities in zip(numbers.tolist(), probabilities, strict=True):
            tokens = Tokens(model.backend.text_of([number]) for number in its_numbers)
            tokens.probabilities = its_probabilities.tolist()
            tokens._has_answer = not answers.isdisjoint(its_numbers) if answers else None
            found.append(tokens)
    return found


def _answers_of_one_token(item: EncodedPair) -> set[int]:
    """None, unless all are."""
    try:
        answers = item.continuations("answer")
    except CircuitError:
        return set()
    return {tokens[0] for tokens in answers} if max(map(len, answers)) == 1 else set()
