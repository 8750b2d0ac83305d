"""What a measurement is made of. `sums.py` computes with it, and `measurement.py` is its face."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from statistics import fmean
from typing import NamedTuple, Self

from gps_metrics.data.results.comparable import OrderedByValue
from gps_metrics.data.results.intervals import Interval
from gps_metrics.data.results.sample import Sample

BY_HAND = Sample()
UNBOUNDED: Interval = (-math.inf, math.inf)


class Scores(NamedTuple):
    """One item's scores. An ablation has no corrupted run."""

    clean: float
    corrupted: float | None
    patched: float


@dataclass(frozen=True, repr=False, eq=False)
class ItemMean(OrderedByValue):
    """A value for each item, and how far each pulls their mean."""

    by_item: Mapping[str, float]
    unit: str = "logits"
    method: str = ""
    scores: Mapping[str, Scores] = field(default_factory=dict)
    # A share's denominator per item, scaled to a mean of 1, and what a report calls it.
    _weights: tuple[float, ...] | None = None
    _divisor: str = "total"
    _sample: Sample = field(default=BY_HAND, compare=False)
    # If it is no plain share: the part of each item's value that only reflects its denominators.
    _from_gaps: Mapping[str, float] | None = None
    # The least and the most that its value can be, whatever the model.
    _range: Interval = field(default=UNBOUNDED, compare=False)
    # If it is made of counts: the least and the most that one of `_contributions` can be.
    _limits: Interval | None = None
    # It was computed from other measurements, which decided its `_limits`.
    _is_derived: bool = field(default=False, compare=False)
    # A value that is nearer to 0 than this is no evidence of being above or below it.
    _negligible: float = field(default=0.0, compare=False)
    estimated: bool = field(default=False, kw_only=True)

    @property
    def value(self) -> float:
        return fmean(self.by_item.values())

    @cached_property
    def _weight_by_item(self) -> dict[str, float]:
        return dict(zip(self.by_item, self._weights or [1.0] * len(self.by_item), strict=True))

    @cached_property
    def _contributions(self) -> dict[str, float]:
        """Each item, less what it owes to its denominators: twice the gap brings twice the shift.

        Their mean is the value, and their spread is its uncertainty.
        """
        mean = self.value
        from_gaps = self._from_gaps or {i: mean * (w - 1) for i, w in self._weight_by_item.items()}
        return {item: x - from_gaps.get(item, 0) for item, x in self.by_item.items()}

    @cached_property
    def _deviations(self) -> dict[str, float]:
        """How far each item pulls the value."""
        mean = self.value
        return {item: contribution - mean for item, contribution in self._contributions.items()}

    @cached_property
    def _counted_limits(self) -> Interval | None:
        """`_limits`, also of an accuracy that a metric gave as 0 or 1, or of its shift."""
        if self._limits or self._is_derived or self.unit not in ("number", "share"):
            return self._limits
        values = set(self.by_item.values())
        raw_scores = {score for scores in self.scores.values() for score in scores}
        if not (values <= {-1, 0, 1} and raw_scores <= {0, 1, None}):
            return None
        is_a_shift = any(self.by_item.get(i) != raw.patched for i, raw in self.scores.items())
        return (-1.0 if is_a_shift or -1 in values else 0.0), 1.0

    def _deviating_as(self, terms: Sequence[tuple[float, "ItemMean"]]) -> Self:
        """With deviations that are the terms', summed. That is the delta method."""
        mean = self.value
        from_gaps = {
            item: value - mean - sum(factor * each._deviations[item] for factor, each in terms)
            for item, value in self.by_item.items()
        }
        return replace(self, _from_gaps=from_gaps)
