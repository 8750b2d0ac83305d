"""One search for circuits: gradients propose parts, and descent narrows those down.

A circuit is here a tensor with the numbers of its parts.
"""

import random
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property
from itertools import islice

import torch
from torch import Tensor

from gps_metrics.data.errors import CircuitError
from gps_metrics.data.results.measurement import Measurement
from gps_metrics.experiments.circuits.criteria import require_gap
from gps_metrics.experiments.circuits.objective import Items, Objective
from gps_metrics.experiments.circuits.spaces import Keeping, Space
from gps_metrics.experiments.harness.progress import progress_bar

_CANDIDATES_PER_PART = 10
_ATTRIBUTION_BATCHES = 20
_LEARNING_RATE = 0.15
# Shares of the steps. In the first, all the candidates shrink to the size asked for. In the last,
# the circuit that is run is one that could be returned, with no edge that leads nowhere.
_SHRINKING_SHARE, _SETTLING_SHARE = 0.5, 0.25
# The last steps' circuits are compared on this many batches, one circuit every so many steps.
_JUDGING_BATCHES, _FINALISTS, _STEPS_APART = 12, 4, 8
# Shares of the gap: steps that take less than this off the fault have not helped, and a fault
# under this leaves them nothing to mend.
_LEAST_GAIN, _NEGLIGIBLE_FAULT = 0.05, 0.03
# What each part in the circuit adds to the loss. It tips out one that does nothing, and is too
# small to move any other.
_SIZE_PENALTY = 1e-7


class Search:
    """On those `items`. Circuits are judged on some of them, or with `judges_all` on all.

    `gap` is the intact score less the empty circuit's, if that is known.
    """

    def __init__(
        self,
        objective: Objective,
        space: Space,
        items: Items,
        generator: random.Random,
        *,
        judges_all: bool = False,
        gap: float | None = None,
    ) -> None:
        self.space, self._objective, batches = space, objective, objective.batches(items)
        self._batches = _shuffled_forever(batches, generator)
        n_judged = len(batches) if judges_all else min(len(batches), _JUDGING_BATCHES)
        self._judged = list(islice(self._batches, n_judged))
        self._every_part = torch.arange(len(space))
        self._errors: dict[frozenset[int], Tensor] = {}
        self.gap = gap or self._checked_gap()

    def choice_of_gradients(self, size: int) -> Tensor:
        """The circuit of that size before any descent."""
        return self.space.best(self._every_part, self._attributions, size)

    def best(
        self, size: int, steps: int, is_enough: Callable[[Tensor], bool] = lambda _: False
    ) -> Tensor:
        """The circuit of that size, after so many steps of descent at most.

        They stop at the start or halfway if the circuit `is_enough`, or if they no longer help.
        """
        first = self.choice_of_gradients(size)
        n_candidates = min(len(self.space), _CANDIDATES_PER_PART * size)
        if not steps or n_candidates == size or is_enough(first) or self._is_faultless(first):
            return first

        descent = self._descend(self.choice_of_gradients(n_candidates), size, steps)
        circuits = list(islice(descent, round(_SHRINKING_SHARE * steps) + 1))
        if is_enough(halfway := circuits[-1]):
            return halfway
        has_helped = abs(self._fault(first) - self._fault(halfway)) >= _LEAST_GAIN
        if has_helped and not self._is_faultless(halfway):
            circuits += descent
        finalists = circuits[::-_STEPS_APART][:_FINALISTS]
        return min([*finalists, halfway, first], key=self._fault)

    def faithfulness(self, circuit: Tensor) -> float:
        """Above the empty circuit, on the batches that are judged."""
        return 1 + float(self._errors_on_judged(circuit).mean()) / self.gap

    def weights(self, circuit: Tensor) -> Tensor:
        """For each of its parts, the gradient of its faithfulness by that part's weight."""
        kept, whole = self.space.keeping(circuit), torch.ones(len(circuit))
        batches = self._judged[:_JUDGING_BATCHES]
        by_batch = [self._objective.gradient(each, kept, whole, _as_they_are) for each in batches]
        return torch.stack(by_batch).sum(dim=0) / sum(map(len, batches)) / self.gap

    def _checked_gap(self) -> float:
        errors = self._errors_on_judged(torch.zeros(0, dtype=torch.long))
        gaps = {str(number): -error for number, error in enumerate(errors.tolist())}
        require_gap(gap := Measurement(gaps, self._objective.scorer.unit))
        return gap.value

    @cached_property
    def _attributions(self) -> Tensor:
        """The size of each part's gradient, summed from a faint model to the whole one."""
        total, kept = torch.zeros(len(self.space)), self.space.keeping(self._every_part)
        with progress_bar(f"proposing {self.space.name}", _ATTRIBUTION_BATCHES) as bar:
            for step, batch in enumerate(islice(self._batches, _ATTRIBUTION_BATCHES)):
                # A path of several edges carries little until all their weights are near 1.
                weight = ((step + 0.5) / _ATTRIBUTION_BATCHES) ** 0.25
                weights = torch.full_like(total, weight)
                total += self._objective.gradient(batch, kept, weights, _as_they_are)
                bar.update()
        if not (total.isfinite().all() and total.any()):
            raise CircuitError(
                f"{self._objective.scorer.name} is flat, or its gradient is not finite, so there "
                "is nothing to choose parts by. Use a metric that changes smoothly with the logits."
            )
        return total.abs()

    def _descend(self, candidates: Tensor, size: int, steps: int) -> Iterator[Tensor]:
        """Move the candidates' ranks against the error. It gives the circuit after each step."""
        # Ranks start as logarithms, so that a step moves a weak candidate as far as a strong one.
        ranks = self._attributions[candidates].clamp(min=1e-6 * self._attributions.max()).log()
        optimiser = torch.optim.Adam([ranks], _LEARNING_RATE, eps=1e-10)
        slowing = torch.optim.lr_scheduler.LinearLR(optimiser, 1, 0.1, steps)
        kept = self.space.keeping(candidates)
        with progress_bar(f"finding {size} {self.space.name}", steps) as bar:
            for step, batch in enumerate(islice(self._batches, steps)):
                chosen = self._to_run(candidates, ranks, size, step / steps)
                ranks.grad = self._gradient_of_ranks(kept, ranks, chosen, batch)
                optimiser.step()
                slowing.step()
                bar.update()
                yield candidates[self.space.best(candidates, ranks, size)]

    def _to_run(self, candidates: Tensor, ranks: Tensor, size: int, progress: float) -> Tensor:
        """Where among the candidates those are that a step runs as a circuit."""
        if progress >= 1 - _SETTLING_SHARE:
            return self.space.best(candidates, ranks, size)
        # A part that only works with others shows its worth while those are still in.
        still_to_shrink = max(0, 1 - progress / _SHRINKING_SHARE)
        return ranks.topk(round(size * (len(candidates) / size) ** still_to_shrink)).indices

    def _gradient_of_ranks(
        self, kept: Keeping, ranks: Tensor, chosen: Tensor, batch: Items
    ) -> Tensor:
        """A straight-through estimate, since a circuit is no smooth function of the ranks.

        The pass is of the real circuit. The gradient is then carried to the ranks as if each
        candidate's weight were the sigmoid of its rank less that of the last one to get in.
        """

        def share_of_loss(errors: Tensor) -> Tensor:
            return (errors / self.gap).square() / len(batch)

        weights = torch.zeros(len(ranks)).index_fill(0, chosen, 1)
        by_weight = self._objective.gradient(batch, kept, weights, share_of_loss)
        by_weight[chosen] += _SIZE_PENALTY
        soft_weights = torch.sigmoid(ranks - ranks[chosen].min())
        return by_weight * soft_weights * (1 - soft_weights)

    def _is_faultless(self, circuit: Tensor) -> bool:
        return self._fault(circuit) < _NEGLIGIBLE_FAULT

    def _fault(self, circuit: Tensor) -> float:
        """Its error and its bias: to be always too high, or too low, is worse than to be either."""
        errors = self._errors_on_judged(circuit) / self.gap
        return float(errors.abs().mean() + errors.mean().abs())

    def _errors_on_judged(self, circuit: Tensor) -> Tensor:
        if (parts := frozenset(circuit.tolist())) not in self._errors:
            kept, weights = self.space.keeping(circuit), torch.ones(len(circuit))
            by_batch = [self._objective.errors(batch, kept, weights) for batch in self._judged]
            self._errors[parts] = torch.cat(by_batch)
        return self._errors[parts]


def _as_they_are(errors: Tensor) -> Tensor:
    return errors


def _shuffled_forever(batches: Sequence[Items], generator: random.Random) -> Iterator[Items]:
    while True:
        yield from generator.sample(batches, len(batches))
