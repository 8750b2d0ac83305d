"""Scoring items with some edges of the model ablated."""

import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import TypeVar

import torch
from torch import Tensor
from torch.nn.functional import pad

from gps_metrics.data.inputs.pairs import Pair, Side
from gps_metrics.engine.executors.edges.wiring import Ablation, Outputs, Wiring
from gps_metrics.engine.model import Model
from gps_metrics.engine.text.items import Item
from gps_metrics.experiments.harness import input_warnings as doubts
from gps_metrics.experiments.harness.arguments import check
from gps_metrics.experiments.harness.loop import warn_of_doubts
from gps_metrics.experiments.harness.values import Fill, require_mean_for, with_sources
from gps_metrics.experiments.metrics.scoring import Run, Scorer

T = TypeVar("T")
# A pass keeps every source's output at each token: 0.5 MB in GPT-2, and 6 MB in a 1.7B model.
_TOKENS_AT_ONCE = 128


class EdgeRuns:
    """The items' clean prompts, under ablations of edges `to` those values.

    `batches` has the items in lists that can each run as one. Memory depends on those, and on
    the `bytes_to_keep` of earlier batches' ablated values.
    """

    def __init__(
        self,
        model: Model,
        wiring: Wiring,
        items: Sequence[Item],
        scorer: Scorer,
        to: Fill,
        over: Iterable[Pair] | None,
        bytes_to_keep: float = 0,
    ) -> None:
        self._values: dict[Item, Outputs] = {}  # under each batch's first item
        self._bytes_to_keep = bytes_to_keep
        self.model, self.wiring, self.scorer, self._to = model, wiring, scorer, to
        check(items, ["clean"], [], scorer)
        self.items = with_sources(model, items, ["all"], over) if to == "resample" else items
        warn_of_doubts(model, self.items, ["clean"], scorer, ["corrupted"] * (to == "resample"))
        self._means: Outputs = []
        if to == "mean":
            self._means = self._means_over(items if over is None else model.encode(over))
            for item in items:
                require_mean_for(item, len(item.prompt("clean")), self._means[0].shape[2])

        alike: dict[tuple[int, ...], list[Item]] = defaultdict(list)
        for item in self.items:
            passes = [each.tokens for each in scorer.passes(item, "clean")]
            alike[tuple(map(len, [item.prompt("clean"), *passes]))].append(item)
        self.batches = [
            batch for lengths, own in alike.items() for batch in _split(own, sum(lengths[1:]))
        ]
        self._clean_runs: dict[Item, Run] = {}
        self.intact = self._score_intact()

    def scores(self, batch: Sequence[Item], kept: Tensor) -> Tensor:
        """Each item's score. `kept` weighs each edge, and gets a gradient if it asks for one."""
        runs = self._runs(batch, self._ablated_values(batch), kept)
        if kept.requires_grad:
            return self.scorer.differentiable_scores(self.model, runs)
        return torch.stack(self.scorer.scores(self.model, runs))

    def _ablated_values(self, batch: Sequence[Item]) -> Outputs:
        """What the batch's edges carry if they are not kept. The latest batch's are remembered."""
        if batch[0] not in self._values:
            if (
                sum(each.nbytes for own in self._values.values() for each in own)
                > self._bytes_to_keep
            ):
                self._values.popitem()
            self._values[batch[0]] = self._filled(batch)
        return self._values[batch[0]]

    def _filled(self, batch: Sequence[Item]) -> Outputs:
        if self._to == "resample":
            return self.wiring.outputs([item.prompt("corrupted") for item in batch])
        if self._to == "mean":
            return [mean[:, :, : len(batch[0].prompt("clean"))] for mean in self._means]
        return list(map(torch.zeros_like, self.wiring.outputs([batch[0].prompt("clean")])))

    def _runs(self, batch: Sequence[Item], values: Outputs, kept: Tensor | None) -> list[Run]:
        passes_by_item = [self.scorer.passes(item, "clean") for item in batch]
        states: list[list[Tensor]] = [[] for _ in batch]
        for passes in zip(*passes_by_item, strict=True):
            prompts, n_tokens = [each.tokens for each in passes], len(passes[0].tokens)
            ablation = None if kept is None else _ablation(batch, values, kept, n_tokens)
            final_states = self.wiring.final_states(prompts, ablation)
            for own, each, rows in zip(states, passes, final_states, strict=True):
                own.append(rows[list(each.indices)])
        return [
            Run(item, "clean", torch.cat(own), self._clean_runs.get(item))
            for item, own in zip(batch, states, strict=True)
        ]

    @torch.no_grad()
    def _score_intact(self) -> dict[Item, float]:
        scores: dict[Item, float] = {}
        impossible: list[Item] = []
        for batch in self.batches:
            runs = self._runs(batch, [], None)
            self._clean_runs.update(zip(batch, runs, strict=True))
            scores.update(zip(batch, map(float, self.scorer.scores(self.model, runs)), strict=True))
            impossible += self.scorer.with_impossible_answers(self.model, runs)
        doubts.warn_of_answers(impossible, self.items)
        return scores

    def _means_over(self, items: Sequence[Item]) -> Outputs:
        """At each token index, over the prompts of either side that reach it."""
        sides: list[Side] = ["clean", "corrupted"]
        prompts = [
            item.prompt(side) for item in items for side in sides if getattr(item.pair, side)
        ]
        longest = max(map(len, prompts))
        totals: Outputs = []
        for length in set(map(len, prompts)):
            for some in _split([each for each in prompts if len(each) == length], length):
                sums = [each.sum(dim=1, keepdim=True) for each in self.wiring.outputs(some)]
                sums = [pad(each, (0, 0, 0, longest - length)) for each in sums]
                totals = list(map(torch.add, totals, sums)) if totals else sums
        counts = (torch.tensor(list(map(len, prompts)))[:, None] > torch.arange(longest)).sum(dim=0)
        return [total / counts[:, None].to(total) for total in totals]


def _split(members: list[T], n_tokens: int) -> list[list[T]]:
    """Into the fewest lists, of about equal length, that fit a pass. Each has `n_tokens`."""
    n_lists = math.ceil(len(members) / max(1, _TOKENS_AT_ONCE // n_tokens))
    return [members[start::n_lists] for start in range(n_lists)]


def _ablation(batch: Sequence[Item], values: Outputs, kept: Tensor, n_tokens: int) -> Ablation:
    """At the prompt's own tokens: not at an added BOS, nor at an answer's."""
    tokens = torch.zeros(len(batch), n_tokens)
    for row, item in zip(tokens, batch, strict=True):
        row[item.indices("all", "clean")] = 1
    n_forced = n_tokens - values[0].shape[2]
    padded = [pad(each, (0, 0, 0, n_forced)) for each in values] if n_forced else values
    return Ablation(padded, tokens, kept)
