"""Counting a few of a search's steps, and scaling the rest: each has some 30,000 operations."""

from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from functools import partialmethod
from typing import Any
from unittest import mock

import torch
from torch import Tensor

from benchmarks.estimate.costs import Costs
from benchmarks.estimate.counter import Counter
from gps_metrics.experiments.circuits.objective import Items, Objective


@contextmanager
def sampled_steps(counter: Counter) -> Iterator[Costs]:
    """Within this block most steps of a search are left out. It gives what those would cost."""
    sampler = _Sampler(counter)

    def sampled(objective: Objective, method: Callable[..., Tensor], *args: Any) -> Tensor:
        return sampler.step(objective, method, *args)

    methods: dict[str, Any] = {
        name: partialmethod(sampled, getattr(Objective, name)) for name in ("errors", "gradient")
    }
    with mock.patch.multiple(Objective, **methods):
        yield sampler.left_out


class _Sampler:
    """A phase is the steps with or without a gradient over so many edges.

    Its first step also lays those edges out, and so stands for no other. Of the others, one on
    items that come up for the first time is counted, and one on items that have come up before.
    """

    def __init__(self, counter: Counter) -> None:
        self._counter, self.left_out = counter, Costs()
        self._results: dict[Hashable, Tensor] = {}  # by phase
        self._samples: dict[Hashable, tuple[Costs, int]] = {}  # each with its count of items
        self._seen: set[int] = set()
        self._really_run: list[Items] = []

    def step(
        self,
        objective: Objective,
        method: Callable[..., Tensor],
        batch: Items,
        kept: Any,
        weights: Tensor,
        *loss: Any,
    ) -> Tensor:
        phase, is_new = (method, len(weights)), id(batch) not in self._seen
        self._seen.add(id(batch))
        if (phase, is_new) not in self._samples:
            # Only for a batch that has really run does the search have its values at hand.
            run = batch if is_new else max(self._really_run, key=len)
            with self._counter.counting() as costs:
                result = method(objective, run, kept, weights, *loss)
            self._really_run.append(run)
            if phase in self._results:
                self._samples[phase, is_new] = costs, len(run)
            self._results[phase] = result
            self.left_out.add(costs, times=len(batch) / len(run) - 1)
        else:
            costs, n_items = self._samples[phase, is_new]
            self.left_out.add(costs, times=len(batch) / n_items)
        return self._results[phase].clone() if loss else torch.ones(len(batch))
