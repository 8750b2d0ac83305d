"""What a search tries to make small: each item's score with a circuit, less its intact score."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from gps_metrics.engine.batching import grouped
from gps_metrics.engine.memory import BYTES_TO_KEEP, TOKENS_WITH_EDGES
from gps_metrics.engine.numerics.transfers import to_host
from gps_metrics.engine.request import Edit, Progress, Runs
from gps_metrics.engine.text.items import EncodedPair
from gps_metrics.experiments.circuits.spaces import Keeping, Space
from gps_metrics.experiments.harness.ablations import Ablations
from gps_metrics.experiments.harness.scores import ScoringLoop, Variant
from gps_metrics.experiments.harness.values.kinds import from_token
from gps_metrics.experiments.metrics.scoring import FinalStates

Items = Sequence[EncodedPair]
# More items in a step would steady its gradient little.
_MOST_ITEMS = 8


class Objective:
    """`weights` have one for each of the parts that are `kept`."""

    def __init__(self, ablations: Ablations, space: Space) -> None:
        self._loop, self._values, self._space = ablations.loop, ablations.values, space
        self.scorer, self.items = ablations.loop.scorer, ablations.loop.items
        # Ablated values are needed again each time that their item comes up.
        self._kept_edits: dict[EncodedPair, list[Edit]] = {}
        self._bytes_kept = 0
        self._first_changed = {
            item: self._values.first_changed(item, space.sites) for item in self._loop.items
        }
        for alike in self._equally_long(self._loop.items):
            # From one token on, they share a pass.
            first = min(self._first_changed[item] for item in alike)
            self._first_changed.update(dict.fromkeys(alike, first))

        intact = self._loop.run("scoring", self._run_intact)
        self._intact = dict(zip(self._loop.items, intact, strict=True))

    def batches(self, items: Items) -> list[Items]:
        """In lists for one step each: the fewest whose items are equally long, and fit one pass."""
        batches: list[Items] = []
        for alike in self._equally_long(items):
            first = self._first_changed[alike[0]]
            n_computed = sum(length - first for length in self._lengths(alike[0]))
            n_in_batch = min(_MOST_ITEMS, max(1, TOKENS_WITH_EDGES // n_computed))
            # All of about one size, since each counts for one step.
            n_batches = math.ceil(len(alike) / n_in_batch)
            batches += [alike[start::n_batches] for start in range(n_batches)]
        return batches

    def errors(self, batch: Items, kept: Keeping, weights: Tensor) -> Tensor:
        """One for each item, in the metric's unit."""
        loop = self._loop_over(batch, gradients=False)

        def work(runs: Runs, items: Items, _: Progress) -> list[Tensor]:
            done = loop.run_variants(runs, self._variants(runs, items, kept, weights))
            scores = loop.scorer.scores(loop.model, done)
            return list(self._less_intact(items, torch.stack(scores)))

        return torch.stack(loop.run_quietly(work))

    def gradient(
        self, batch: Items, kept: Keeping, weights: Tensor, loss: Callable[[Tensor], Tensor]
    ) -> Tensor:
        """By the weights, of the sum over the items of `loss(error)`."""
        loop, weights = self._loop_over(batch, gradients=True), weights.detach().requires_grad_()

        def of_batch(runs: Runs, items: Items) -> Tensor:
            variants = self._variants(runs, items, kept, weights)
            (gradient,) = loop.gradients(
                runs, variants, [weights], lambda scores: loss(self._less_intact(items, scores))
            )
            return gradient

        return loop.total_gradient(of_batch, self._first_changed.__getitem__)

    def _equally_long(self, items: Items) -> list[list[EncodedPair]]:
        return list(grouped(items, key=self._lengths))

    def _lengths(self, item: EncodedPair) -> tuple[int, ...]:
        return tuple(len(each.tokens) for each in self.scorer.passes(item, "clean"))

    def _run_intact(
        self, runs: Runs, items: Items, progress: Progress
    ) -> list[tuple[FinalStates, float]]:
        by_item = self._loop.run_items(runs, items, progress=progress)
        scores = self._loop.scores_of(by_item)
        if self._bytes_kept < BYTES_TO_KEEP:
            self._edits(runs, items)  # while the passes that they come from are at hand
        return [
            (run, each.unpatched["clean"]) for (run,), each in zip(by_item, scores, strict=True)
        ]

    def _loop_over(self, batch: Items, gradients: bool) -> ScoringLoop:
        has_values = all(item in self._kept_edits for item in batch)
        needs = replace(self._loop.needs, gradients=gradients)
        read_sides = () if has_values else self._loop.read_sides
        return replace(self._loop, items=batch, needs=needs, read_sides=read_sides)

    def _variants(self, runs: Runs, items: Items, kept: Keeping, weights: Tensor) -> list[Variant]:
        interventions = kept(weights, list(zip(items, self._edits(runs, items), strict=True)))
        return [
            Variant(item, "clean", intervention, clean=self._intact[item][0])
            for item, intervention in zip(items, interventions, strict=True)
        ]

    def _edits(self, runs: Runs, items: Items) -> list[list[Edit]]:
        """For each item, those that ablate every part."""
        new: dict[EncodedPair, list[Edit]] = {}
        for item in (each for each in items if each not in self._kept_edits):
            at_every_token = self._values.edits(runs, item, self._space.sites)
            new[item] = from_token(self._first_changed[item], runs, at_every_token)
        if self._bytes_kept < BYTES_TO_KEEP:
            self._keep(new)
        return [new[item] if item in new else self._kept_edits[item] for item in items]

    def _keep(self, edits_of: Mapping[EncodedPair, list[Edit]]) -> None:
        """On the host, since the runner could not free them when a GPU runs short."""
        values = (edit.values for edits in edits_of.values() for edit in edits)
        on_host = to_host([each for each in values if not callable(each)])
        self._bytes_kept += sum(each.nbytes for each in on_host)
        # A view of some tokens' values would hold on to those of all.
        copies = map(Tensor.clone, on_host)
        for item, edits in edits_of.items():
            self._kept_edits[item] = [
                edit if callable(edit.values) else replace(edit, values=next(copies))
                for edit in edits
            ]

    def _less_intact(self, items: Items, scores: Tensor) -> Tensor:
        return scores - torch.tensor([self._intact[item][1] for item in items])
