"""Scoring items: as they are, and under interventions."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cache, reduce
from typing import NamedTuple, Protocol

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray
from torch import Tensor

from gps_metrics.data.inputs.pairs import Pair, Side, listed
from gps_metrics.data.sites import Site
from gps_metrics.engine.batching import split, split_evenly
from gps_metrics.engine.numerics.transfers import to_host
from gps_metrics.engine.numerics.unembedding import require_finite
from gps_metrics.engine.request import (
    FINAL_STATE,
    Edit,
    KeptEdges,
    Needs,
    Progress,
    Prompt,
    Readout,
    Request,
    Runs,
    no_progress,
)
from gps_metrics.engine.text.items import EncodedPair
from gps_metrics.experiments.harness.flows import marking_sources, require_separate_flows
from gps_metrics.experiments.harness.loop import ItemWork, Loop, Result, warn_of_no_break_spaces
from gps_metrics.experiments.harness.values.kinds import Values
from gps_metrics.experiments.metrics.answers import warn_of_answers
from gps_metrics.experiments.metrics.scoring import FinalStates, ScoredPass, Scorer
from gps_metrics.model import Model

# Edits hold activations, so many plans leave room for fewer items at once.
_STATES_AT_ONCE = 4096


class Intervention(NamedTuple):
    """What is done to one run, or to each of `n_runs`, as in a `Request`.

    With `kept_edges`, the edits reach only along the other edges.
    """

    edits: Sequence[Edit] = ()
    kept_edges: KeptEdges | None = None
    n_runs: int = 1

    def request(self, scored: ScoredPass) -> Request:
        """For one of the run's passes."""
        edits = [edit for edit in self.edits if edit.only_in in (None, scored.tokens)]
        readouts = [Readout(FINAL_STATE, scored.indices)]
        return Request(scored.tokens, readouts, edits, (), self.kept_edges, self.n_runs)


# One of an experiment's interventions, for any item.
Plan = Callable[[Runs, EncodedPair], Intervention]


class Variant(NamedTuple):
    """One of an item's prompts, and what is done to it. A metric may compare it with `clean`."""

    item: EncodedPair
    side: Side
    intervention: Intervention = Intervention()
    clean: FinalStates | None = None


class Route(Protocol):
    """Confines edits to some of the paths that lead on from them."""

    @property
    def sites(self) -> Sequence[Site]:
        """Those that it reads, edits or holds."""

    def confine(self, runs: Runs, requests: list[tuple[EncodedPair, Request]]) -> list[Request]:
        """For each item's request, one that has the effect of its edits along the route alone."""


class ItemScores(NamedTuple):
    """An item's scores: by side without an intervention, and in each of the plans' runs."""

    unpatched: dict[Side, float]
    patched: ArrayLike


class ScoreTable(NamedTuple):
    """The same for all of an experiment's items, which are the columns."""

    unpatched: dict[Side, list[float]]
    patched: NDArray[np.float64]  # [run, item]

    @classmethod
    def empty(cls, sides: Sequence[Side], n_runs: int, n_items: int) -> "ScoreTable":
        """One whose columns are yet to be set."""
        return cls({side: [math.nan] * n_items for side in sides}, np.empty((n_runs, n_items)))

    def set_column(self, column: int, scores: ItemScores, rows: NDArray[np.int64] | slice) -> None:
        """To one item's `scores`, whose runs have those `rows`."""
        for side, score in scores.unpatched.items():
            self.unpatched[side][column] = score
        self.patched[rows, column] = scores.patched


@dataclass(kw_only=True)
class ScoringLoop(Loop):
    """Scores those `sides` of each item. Plans intervene on the first.

    `read_sides` are further prompts, of which only activations are read.
    """

    scorer: Scorer
    read_sides: Sequence[Side] = ()
    route: Route | None = None
    _with_impossible_answers: dict[EncodedPair, None] = field(default_factory=dict, init=False)

    def run(self, label: str, work: ItemWork[Result], steps_per_item: int = 1) -> list[Result]:
        results = super().run(label, work, steps_per_item)
        warn_of_answers(list(self._with_impossible_answers), self.items)
        return results

    def score_plans(
        self,
        label: str,
        plans: Sequence[Plan],
        values: Values | None = None,
        rows: Sequence[int] | None = None,
    ) -> ScoreTable:
        """Each item's scores under the plans. `values` are those that the plans put in.

        Each plan is one row of the table, unless `rows` says where each of their runs in turn goes.
        """
        row_of_run = np.arange(len(plans)) if rows is None else np.array(rows)
        table = ScoreTable.empty(self.sides, len(row_of_run), len(self.items))
        column_of = {item: column for column, item in enumerate(self.items)}
        n_runs = len(self.sides) + len(row_of_run)
        passes = (each for item in self.items for each in self.scorer.passes(item, self.sides[0]))
        states_per_item = n_runs * max(len(each.indices) for each in passes)

        def work(runs: Runs, batch: Sequence[EncodedPair], progress: Progress) -> Iterator[None]:
            for some in split_evenly(batch, _STATES_AT_ONCE, size=states_per_item):
                if values:
                    values.prepare(some)
                scored = self.scores_of(self.run_items(runs, some, plans, progress))
                for item, scores in zip(some, scored, strict=True):
                    table.set_column(column_of[item], scores, row_of_run)
                    yield

        self.run(label, work, steps_per_item=n_runs)
        return table

    def run_items(
        self,
        runs: Runs,
        items: Sequence[EncodedPair],
        plans: Sequence[Plan] = (),
        progress: Progress = no_progress,
    ) -> list[list[FinalStates]]:
        """For each item, its run of each side as it is, and then of the first under each plan."""
        variants: list[Variant] = []
        for item in items:
            variants += [Variant(item, side) for side in self.sides]
            variants += [Variant(item, self.sides[0], plan(runs, item)) for plan in plans]
        done = self.run_variants(runs, variants, progress)
        by_item = list(split_evenly(done, len(self.sides) + len(plans), size=1))
        if "clean" not in self.sides:
            return by_item

        clean_runs = [of_item[self.sides.index("clean")] for of_item in by_item]
        impossible = self.scorer.with_impossible_answers(self.model, clean_runs)
        self._with_impossible_answers.update(dict.fromkeys(impossible))
        return [
            [run if run is clean else run.compared_with(clean) for run in of_item]
            for of_item, clean in zip(by_item, clean_runs, strict=True)
        ]

    def run_variants(
        self, runs: Runs, variants: Sequence[Variant], progress: Progress = no_progress
    ) -> list[FinalStates]:
        """Each variant's run. It takes a request for each pass that the scorer asks for."""
        for item, side, intervention, _ in variants:
            if item.sources:
                replaced = ((x.site, x.indices) for x in intervention.edits if not x.adds)
                require_separate_flows(item, side, replaced)
        passes_of = cache(self.scorer.passes)
        planned = [
            (item, intervention.request(scored))
            for item, side, intervention, _ in variants
            for scored in passes_of(item, side)
        ]
        requests = self.route.confine(runs, planned) if self.route else [r for _, r in planned]
        n_runs = sum(variant.intervention.n_runs for variant in variants)
        n_passes = sum(request.n_runs for request in requests)
        answers = iter(runs.answer(requests, lambda count: progress(count * n_runs / n_passes)))

        done = []
        for item, side, intervention, clean in variants:
            by_pass = [next(answers)[0] for _ in passes_of(item, side)]
            states = _run_after_run(by_pass, intervention.n_runs)
            done.append(FinalStates(self.model, item, side, states, clean, intervention.n_runs))
        return done

    def scores_of(self, by_item: Sequence[Sequence[FinalStates]]) -> list[ItemScores]:
        """The scores of what `run_items` gave."""
        scores = self.scorer.numbers(self.model, [run for of_item in by_item for run in of_item])
        n_sides, n_runs = len(self.sides), len(scores) // len(by_item)
        rows = (scores[start : start + n_runs] for start in range(0, len(scores), n_runs))
        return [
            ItemScores(dict(zip(self.sides, row[:n_sides], strict=True)), row[n_sides:])
            for row in rows
        ]

    def in_backward_batches(
        self, work: ItemWork[Result], first_edited: Callable[[EncodedPair], int]
    ) -> ItemWork[Result]:
        """The same `work`, given no more items at a time than fit one backward pass."""

        def in_batches(
            runs: Runs, items: Sequence[EncodedPair], progress: Progress
        ) -> Iterator[Result]:
            def n_tokens(item: EncodedPair, _: object) -> int:
                spared = first_edited(item) if runs.shares_prefixes else 0
                passes = self.scorer.passes(item, self.sides[0])
                return sum(len(each.tokens) - spared for each in passes)

            for some in split(items, runs.tokens_at_once, n_tokens):
                yield from work(runs, some, progress)

        return in_batches

    def gradients(
        self,
        runs: Runs,
        variants: Sequence[Variant],
        leaves: Sequence[Tensor],
        losses: Callable[[Tensor], Tensor] = lambda scores: scores,
    ) -> list[Tensor]:
        """One backward pass: of the sum of the variants' scores, or of their `losses`.

        It gives a gradient, on the CPU, for each of the `leaves` that their edits are made of.
        """
        done = self.run_variants(runs, variants)
        if not any(run.states.requires_grad for run in done):  # no edit reaches what is scored
            return [torch.zeros(leaf.shape) for leaf in leaves]
        total = losses(self.scorer.differentiable_scores(self.model, done)).sum()
        gradients = torch.autograd.grad(total, leaves, materialize_grads=True)
        return [require_finite(each, self.model.source) for each in to_host(gradients)]

    def total_gradient(
        self,
        of_batch: Callable[[Runs, Sequence[EncodedPair]], Tensor],
        first_edited: Callable[[EncodedPair], int],
    ) -> Tensor:
        """The sum of a gradient over the backward batches of all the items."""
        by_batch = []

        def work(runs: Runs, items: Sequence[EncodedPair], _: Progress) -> Sequence[EncodedPair]:
            by_batch.append(of_batch(runs, items))
            return items

        self.run_quietly(self.in_backward_batches(work, first_edited))
        return reduce(torch.add, by_batch)

    def _prompts_of(self, item: EncodedPair) -> list[Prompt]:
        scored = [each.tokens for side in self.sides for each in self.scorer.passes(item, side)]
        read = [item.prompt(side) for side in [*self.sides, *self.read_sides]]
        return read + scored if self.needs.sites else scored

    def _warn(self) -> None:
        warn_of_no_break_spaces(self.items, [*self.sides, *self.read_sides])


def _run_after_run(by_pass: Sequence[Tensor], n_runs: int) -> Tensor:
    """The states of all the first run's passes, and then of the next run's."""
    if len(by_pass) == 1:
        return by_pass[0]
    return torch.cat([each.unflatten(0, (n_runs, -1)) for each in by_pass], dim=1).flatten(0, 1)


def scored_items(
    model: Model, pairs: Pair | Iterable[Pair], scorer: Scorer, sites: Iterable[Site] = ()
) -> tuple[Model, list[EncodedPair]]:
    """The model as it has to read the pairs for that metric and those sites, and the items."""
    given = listed(pairs)
    reader = marking_sources(scorer.reader(model, given), sites)
    return reader, reader.backend.encode(given)


def sides_for(side: Side, scorer: Scorer) -> list[Side]:
    """The prompts that scoring one of them takes."""
    return [side, "clean"] if scorer.compares_with_clean and side != "clean" else [side]


def score_items(
    model: Model, items: Sequence[EncodedPair], sides: Sequence[Side], scorer: Scorer, label: str
) -> dict[str, list[float]]:
    """By its name, each item's score on each of the sides, with no intervention."""
    loop = ScoringLoop(model, items, sides, Needs(), scorer=scorer.without_edits())
    by_item = zip(*loop.score_plans(label, []).unpatched.values(), strict=True)
    return {item.name: list(scores) for item, scores in zip(items, by_item, strict=True)}
