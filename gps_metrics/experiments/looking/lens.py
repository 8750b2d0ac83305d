"""What a model predicts, and what it would if it ended at an earlier layer.

The logit lens takes a layer's output for the last layer's. So the model's own final norm and
unembedding read it, whatever those are in its family (`engine/way_out.py`).
"""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from functools import cache
from itertools import product

import torch
from torch import Tensor

from gps_metrics.data.errors import CircuitError
from gps_metrics.data.inputs.pairs import Pair, Side, name_of_side
from gps_metrics.data.inputs.texts import as_pairs
from gps_metrics.data.results.looks import Lens
from gps_metrics.data.results.measurement import Measurement
from gps_metrics.data.results.texts import LikeliestTokens, TopTokens
from gps_metrics.data.sites import Position, ResidPost, Site
from gps_metrics.engine.batching import split_evenly
from gps_metrics.engine.numerics.unembedding import require_finite
from gps_metrics.engine.reading import read_all
from gps_metrics.engine.request import FINAL_STATE, Needs, Progress, Prompt, Runs
from gps_metrics.engine.text.items import EncodedPair
from gps_metrics.engine.text.positions import has_several_tokens
from gps_metrics.engine.way_out import WayOut
from gps_metrics.experiments.harness.arguments import (
    check,
    located,
    position_of,
    require_count,
    require_side,
)
from gps_metrics.experiments.harness.loop import Loop, sample_of
from gps_metrics.experiments.harness.scores import scored_items, sides_for
from gps_metrics.experiments.harness.swept_sites import SweptPositions, SweptSites
from gps_metrics.experiments.metrics.answers import warn_of_answers
from gps_metrics.experiments.metrics.log_probs import ROWS_AT_ONCE
from gps_metrics.experiments.metrics.predictions import Metric, Prediction, scorer_for
from gps_metrics.experiments.metrics.scoring import FinalStates, ScoredPass, Scorer, how_read
from gps_metrics.model import Model

# Items that share their start add few tokens to a batch, and as many final states as any other.
_STATES_AT_ONCE = 4096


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
    require_count("count", count, of="tokens")
    (site,) = located(model, ResidPost(0 if layer is None else layer), at)
    _require_single_tokens([site])
    items = model.backend.encode(as_pairs(pairs))
    check(items, [on], [at])
    way_out = WayOut(model.backend, [ResidPost(site.layer)])

    def work(runs: Runs, batch: Sequence[EncodedPair], progress: Progress) -> Iterable[Tensor]:
        asked = [(item.prompt(on), item.indices(at, on)) for item in batch]
        progress(len(batch))
        if layer is None:
            return read_all(runs, FINAL_STATE, asked)
        return way_out.final_states(runs, asked)[0]

    needs = Needs([site] if layer is None else way_out.needed)
    states = torch.stack(Loop(model, items, [on], needs).run("reading", work))
    likeliest = _likeliest(model, items, states, count)
    found = [
        tokens._following(item.name, item.pair, item.pair._plain(on))
        for item, tokens in zip(items, likeliest, strict=True)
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

    An answer of several tokens can be read only at "last".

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
    positions = list(dict.fromkeys(map(position_of, swept.sites)))
    loop = _LensLoop(model, items, sides, positions, scorer, is_users_metric=metric is not None)
    by_item = loop.scores()
    cells: list[Site] = [layer.at(at) for at, layer in product(positions, model.layers)]
    by_cell = dict(zip(cells, zip(*by_item, strict=True), strict=True))

    sample = sample_of(items, [on], answers=scorer.reads_answers)
    how = f"{scorer.name} on the {name_of_side(swept.pairs, on)} prompts, through the logit lens"
    notes = how_read(model, items, scorer)
    names = [item.name for item in items]
    measured = swept.result(
        Measurement(
            dict(zip(names, by_cell[site], strict=True)),
            scorer.unit,
            f"{how} at {site}{notes}",
            _sample=sample,
        )
        for site in swept.sites
    )
    lens = Lens(measured)
    tokens = {cell: top[0] for cell, top in zip(cells, loop.likeliest, strict=False)}
    lens._labels = replace(measured._labels, title="Logit lens", measure=scorer.name, cells=tokens)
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
    if all(pair.answer == () for pair in pairs):
        return _OfTheLikeliest()
    scorer = scorer_for(_of_the_answer)
    scorer.name, scorer.unit = "probability of the answer", "share"
    return scorer


def _of_the_answer(prediction: Prediction) -> Tensor:
    return prediction._probability_of_any("answer")


class _OfTheLikeliest(Scorer):
    name, unit = "probability of the likeliest token", "share"

    def passes(self, item: EncodedPair, side: Side) -> list[ScoredPass]:
        return [ScoredPass(item.prompt(side), item.indices("last", side))]

    def scores(self, model: Model, runs: Sequence[FinalStates]) -> list[Tensor]:
        probabilities, _ = _top(model, torch.cat([run.states for run in runs]), 1)
        return list(probabilities[:, 0].unbind())


class _LensLoop(Loop):
    """Scores cells: at each of the `positions` in the first of the `sides`, every layer in turn.

    For the heatmap of one prompt at several positions, it also finds each cell's `likeliest` token.
    """

    def __init__(
        self,
        model: Model,
        items: Sequence[EncodedPair],
        sides: Sequence[Side],
        positions: Sequence[Position],
        scorer: Scorer,
        is_users_metric: bool,
    ) -> None:
        self._way_out = WayOut(model.backend, model.layers)
        super().__init__(model, items, sides, Needs(self._way_out.needed))
        self._positions, self._scorer = positions, scorer
        self._needs_clean_runs = is_users_metric and scorer.compares_with_clean
        self._with_impossible_answers: list[EncodedPair] = []
        self.likeliest: list[LikeliestTokens] = []
        check(items, sides[:1], positions)
        if positions != ["last"]:
            self._require_next_token_scores()

    def scores(self) -> list[list[float]]:
        """For each item, those of its cells."""
        n_cells = len(self._positions) * self.model.n_layers

        def work(
            runs: Runs, batch: Sequence[EncodedPair], progress: Progress
        ) -> Iterator[list[float]]:
            for some in split_evenly(batch, _STATES_AT_ONCE, size=n_cells):
                scores = self._scores_of(self._cells(runs, some))
                self._note_impossible_answers(runs, some)
                progress(len(some))
                yield from split_evenly(scores, n_cells, size=1)

        by_item = self.run("looking", work)
        warn_of_answers(self._with_impossible_answers, self.items)
        return by_item

    def _cells(self, runs: Runs, items: Sequence[EncodedPair]) -> list[FinalStates]:
        side, cells = self.sides[0], []
        passes = [self._passes(item, side) for item in items]
        states = self._way_out.final_states(runs, [each for its in passes for each in its])
        counts = [sum(len(each.indices) for each in its) for its in passes]
        for item, of_item in zip(items, states.split(counts, dim=1), strict=True):
            by_position = of_item.chunk(len(self._positions), dim=1)
            for by_layer, clean in zip(by_position, self._clean_runs(runs, item), strict=True):
                cells += [FinalStates(self.model, item, side, rows, clean) for rows in by_layer]
        return cells

    def _passes(self, item: EncodedPair, side: Side) -> list[ScoredPass]:
        """At the end of the prompt alone, an answer's later tokens go through the lens too."""
        if self._positions == ["last"]:
            return self._scorer.passes(item, side)
        return [
            ScoredPass(item.prompt(side), [item.indices(at, side)[0] for at in self._positions])
        ]

    def _clean_runs(self, runs: Runs, item: EncodedPair) -> Sequence[FinalStates | None]:
        """What a metric compares with: at each position, the model's own prediction."""
        if not self._needs_clean_runs:
            return [None] * len(self._positions)
        states = read_all(runs, FINAL_STATE, self._passes(item, "clean"))
        by_position = states.chunk(len(self._positions))
        return [FinalStates(self.model, item, "clean", rows) for rows in by_position]

    def _scores_of(self, cells: Sequence[FinalStates]) -> list[float]:
        if len(self.items) == 1 and len(self._positions) > 1:
            states = torch.cat([cell.states for cell in cells])
            self.likeliest = _likeliest(self.model, [cell.item for cell in cells], states, 1)
            if isinstance(self._scorer, _OfTheLikeliest):  # all logits are the cost of a lens
                return [top.probabilities[0] for top in self.likeliest]
        return list(map(float, self._scorer.scores(self.model, cells)))

    def _note_impossible_answers(self, runs: Runs, items: Sequence[EncodedPair]) -> None:
        if "clean" in self.sides:
            states = (read_all(runs, FINAL_STATE, self._scorer.passes(x, "clean")) for x in items)
            clean = [FinalStates(self.model, x, "clean", next(states)) for x in items]
            self._with_impossible_answers += self._scorer.with_impossible_answers(self.model, clean)

    def _require_next_token_scores(self) -> None:
        side = self.sides[0]
        for item in self.items:
            last = [len(item.prompt(side)) - 1]
            if any(list(each.indices) != last for each in self._scorer.passes(item, side)):
                raise item.error(
                    f"its {self._scorer.name} is over several tokens or within the prompt, which a"
                    ' lens reads only at="last". Use that, or answers of one token.'
                )

    def _prompts_of(self, item: EncodedPair) -> list[Prompt]:
        scored = [each.tokens for side in self.sides for each in self._scorer.passes(item, side)]
        return [*super()._prompts_of(item), *scored]


@torch.no_grad()
def _top(model: Model, states: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """[state, rank], on the CPU: the highest probabilities of a next token, and those tokens."""
    found = []
    for some in states.split(ROWS_AT_ONCE):
        by_token = model.backend.logits(some, on_device=True).softmax(dim=1)
        found.append(by_token.topk(min(count, by_token.shape[1])))
    probabilities, numbers = (torch.cat(each).cpu() for each in zip(*found, strict=True))
    return require_finite(probabilities, model.source), numbers


def _likeliest(
    model: Model, items: Sequence[EncodedPair], states: Tensor, count: int
) -> list[LikeliestTokens]:
    """For final states, of which each is of the item in its place."""
    answers_of, found = cache(_answers_of_one_token), []
    text_of = cache(lambda number: model.backend.text_of([number]))
    top = (each.tolist() for each in _top(model, states, count))
    for item, probabilities, numbers in zip(items, *top, strict=True):
        tokens, answers = LikeliestTokens(map(text_of, numbers)), answers_of(item)
        tokens.probabilities = probabilities
        tokens._has_answer = not answers.isdisjoint(numbers) if answers else None
        found.append(tokens)
    return found


def _answers_of_one_token(item: EncodedPair) -> set[int]:
    """None, unless all are."""
    try:
        answers = item.continuations("answer")
    except CircuitError:
        return set()
    return {tokens[0] for tokens in answers} if max(map(len, answers)) == 1 else set()
