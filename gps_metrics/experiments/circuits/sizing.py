"""Choosing a circuit's size: the smallest at which a search finds one that is faithful enough."""

import math

from torch import Tensor

from gps_metrics.experiments.circuits.descent import Search

_FIRST_SIZE = 25
# The search ends once the largest size that failed is within this factor of one that served.
_CLOSE_ENOUGH = 1.2


class Sizing:
    """A circuit serves if its faithfulness is no further from 1 than `wanted` is, on either side.

    `faithfulness_by_size` has what each search came to, and the result.
    """

    def __init__(self, search: Search, wanted: float, steps: int) -> None:
        self._search, self._wanted, self._steps = search, wanted, steps
        self.faithfulness_by_size: dict[int, float] = {}

    def smallest(self, most: int) -> Tensor:
        """The smallest circuit that it finds to serve, or else its best of the `most` parts."""
        # Gradients alone cost little, and give a size to come down from.
        size = min(_FIRST_SIZE, most)
        while not self.serves(best := self._search.choice_of_gradients(size)) and size < most:
            size = min(2 * size, most)
        if not self.serves(best) and not self.serves(best := self._searched(most)):
            return best

        too_small = 0
        while len(best) > max(too_small + 1, _CLOSE_ENOUGH * too_small):
            # Descent may need a hundredth of the gradients' size, so the steps are by factors.
            lower = too_small or min(_FIRST_SIZE, len(best) / 4)
            size = round(math.sqrt(lower * len(best)))
            if self.serves(tried := self._searched(size)):
                best = tried
            else:
                too_small = size
        return self._noted(best)

    def serves(self, circuit: Tensor) -> bool:
        """Whether that circuit is faithful enough."""
        return abs(1 - self._search.faithfulness(circuit)) <= 1 - self._wanted

    def _searched(self, size: int) -> Tensor:
        return self._noted(self._search.best(size, self._steps, is_enough=self.serves))

    def _noted(self, circuit: Tensor) -> Tensor:
        self.faithfulness_by_size[len(circuit)] = self._search.faithfulness(circuit)
        return circuit
