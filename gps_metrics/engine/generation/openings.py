"""Running the prompts' openings ahead of a batch: without padding, and what they share only once.

A prompt's opening is all but its last tokens. Those are equally many in every row, and are left to
the batch's first pass, which goes on from the openings' keys and values.
"""

import math
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import pairwise
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad
from transformers import DynamicCache

from gps_metrics.engine.anatomy.layout import Layout
from gps_metrics.engine.executors.passes import run_pass
from gps_metrics.engine.executors.token_edits import TokenEdits
from gps_metrics.engine.executors.trials import trying
from gps_metrics.engine.request import Prompt, Unsupported
from gps_metrics.engine.text.positions import count_shared

# What a token costs in a batch, against one alone: a mask rules out the fastest attention.
_COST_IN_A_BATCH = 1.25
# The layers of a cache that have keys and values alone. The last reads another layer's.
_JOINABLE = {"DynamicLayer", "DynamicSlidingWindowLayer", "DummyLayer"}
# For each layer its keys and its values, which are [prompt, head, token, feature].
_Cached = list[tuple[Tensor, ...]]


class Opening(NamedTuple):
    """A row's first `length` tokens. The first `n_known` have run in an earlier row."""

    row: int
    length: int
    n_known: int


class Openings:
    """Of a batch's prompts. They run in sorted order, in which those that start alike meet."""

    def __init__(self, prompts: Sequence[Prompt]) -> None:
        self._prompts, self._longest = prompts, max(map(len, prompts))
        self._order = sorted(range(len(prompts)), key=prompts.__getitem__, reverse=True)
        in_order = pairwise([(), *(prompts[row] for row in self._order)])
        self._n_shared = [count_shared(before, prompt) for before, prompt in in_order]

    def without_last(self, n_last: int) -> Iterator[Opening]:
        """In the order in which they run."""
        n_held = 0
        for row, n_shared in zip(self._order, self._n_shared, strict=True):
            length, n_held = max(0, len(self._prompts[row]) - n_last), min(n_held, n_shared)
            yield Opening(row, length, min(n_held, length))
            n_held = max(n_held, length)

    def cheapest(self, cost_of_a_pass: float, most_at_once: int, n_steps: int) -> int:
        """How many last tokens to leave to the batch. Costs are in tokens.

        Past `most_at_once` of them the batch must be split, and each part takes all the steps.
        """

        def cost(n_last: int) -> float:
            new = [each.length - each.n_known for each in self.without_last(n_last)]
            n_left = n_last * len(self._prompts)
            n_passes = sum(map(bool, new)) + n_steps * math.ceil(n_left / most_at_once)
            return sum(new) + _COST_IN_A_BATCH * n_left + cost_of_a_pass * n_passes

        fewer = (round(1.5**power) for power in range(math.ceil(math.log(self._longest, 1.5))))
        return min([self._longest, *fewer], key=cost)

    def cache(self, module: Any, layout: Layout, n_last: int) -> DynamicCache:
        """What a pass of the openings would leave, if they were padded on the left."""
        held: _Cached = []
        by_row: dict[int, _Cached] = {}
        for row, length, n_known in self.without_last(n_last):
            if length > n_known:
                # Without a config it keeps every key, also those that a sliding window has passed.
                cache: Any = DynamicCache(_first(held, n_known))
                new = self._prompts[row][n_known:length]
                run_pass(module, [new], TokenEdits(layout, new).before({}), cache, n_known)
                held = [(layer.keys, layer.values) for layer in cache.layers]
            by_row[row] = _first(held, length)
        rows = [by_row[row] or _first(held, 0) for row in sorted(by_row)]
        width = self._longest - n_last
        layers = (
            tuple(_padded(alike, width) for alike in zip(*in_layer, strict=True))
            for in_layer in zip(*rows, strict=True)
        )
        return DynamicCache(layers, config=module.config)


def has_joinable_cache(module: Any) -> bool:
    """Whether its cache can be cut and joined by token, as a recurrent state cannot."""
    with suppress(Unsupported), trying():
        layers = DynamicCache(config=module.config).layers
        return {type(layer).__name__ for layer in layers} <= _JOINABLE
    return False


def _first(cached: _Cached, n_tokens: int) -> _Cached:
    return [tuple(each[:, :, :n_tokens] for each in layer) for layer in cached]


def _padded(rows: Sequence[Tensor], width: int) -> Tensor:
    return torch.cat([pad(row, (0, 0, width - row.shape[2], 0)) for row in rows])
