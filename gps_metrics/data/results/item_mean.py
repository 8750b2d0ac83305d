"""What a measurement estimates, and how far each item pulls it. Its interval follows from that.

The value is the mean of n items, R = mean(y). It estimates the mean over many more items like
them. Each item has a deviation d[i], and the interval is Student's: R +- t * sd(d) / sqrt(n).

    a plain mean    y[i] is the item's score     d[i] = y[i] - R
    a share         y[i] = x[i] / mean(g)        d[i] = y[i] - R * w[i],  w[i] = g[i] / mean(g)
    a sum           y[i] = sum of a * y'[i]      d[i] = sum of a * d'[i]

A share is of shifts x over gaps g. Its d is the delta method's: an item with twice the gap is
expected to have twice the shift, and only the rest is a deviation. A plain mean is the case w = 1.
A sum is over measurements y', each with a factor a. `sums.py` makes those.

All three are held in one form, d[i] = y[i] - R - f[i], where f[i] is the part of y[i] that only
reflects the item's gaps. For a share, f[i] = R * (w[i] - 1). For a sum of shares with different
gaps no w gives f, and so f itself is kept.

`intervals.py` goes from d to the interval. It takes items that belong together as one, widens a
share's d by the jackknife, and has another method for counts.
"""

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
    """The numbers of a `Measurement`, which adds the public methods. Letters are as above."""

    by_item: Mapping[str, float]  # y
    unit: str = "logits"
    method: str = ""
    scores: Mapping[str, Scores] = field(default_factory=dict)
    # For a share: w, in the order of `by_item`, and what a report calls g.
    _weights: tuple[float, ...] | None = None
    _divisor: str = "total"
    _sample: Sample = field(default=BY_HAND, compare=False)
    # f, where it does not follow from w.
    _from_gaps: Mapping[str, float] | None = None
    # The least and the most that R can be, whatever the model.
    _range: Interval = field(default=UNBOUNDED, compare=False)
    # If it is made of counts: the least and the most that an item's R + d can be.
    _limits: Interval | None = None
    # It was computed from other measurements, which decided its `_limits`.
    _is_derived: bool = field(default=False, compare=False)
    # A value that is nearer to 0 than this is no evidence of being above or below it.
    _negligible: float = field(default=0.0, compare=False)
    estimated: bool = field(default=False, kw_only=True)

    @property
    def value(self) -> float:
        """The mean over the items, in `unit`."""
        return fmean(self.by_item.values())

    @cached_property
    def _weight_by_item(self) -> dict[str, float]:
        """w, which is 1 throughout for a plain mean."""
        return dict(zip(self.by_item, self._weights or [1.0] * len(self.by_item), strict=True))

    @cached_property
    def _contributions(self) -> dict[str, float]:
        """y - f, which is R + d: what each item alone would put the value at, to first order."""
        mean, from_gaps = self.value, self._from_gaps
        if not from_gaps:
            from_gaps = {item: mean * (w - 1) for item, w in self._weight_by_item.items()}
        return {item: y - from_gaps.get(item, 0) for item, y in self.by_item.items()}

    @cached_property
    def _deviations(self) -> dict[str, float]:
        """d: how far each item pulls the value."""
        mean = self.value
        return {item: contribution - mean for item, contribution in self._contributions.items()}

    def _deviating_as(self, terms: Sequence[tuple[float, "ItemMean"]]) -> Self:
        """The same values, with the f that makes d the sum of the terms' a * d'."""
        mean, from_gaps = self.value, {}
        for item, y in self.by_item.items():
            deviation = sum(factor * term._deviations[item] for factor, term in terms)
            from_gaps[item] = y - mean - deviation
        return replace(self, _from_gaps=from_gaps)

    @cached_property
    def _counted_limits(self) -> Interval | None:
        """`_limits`, or those of a user's metric that turns out to be an accuracy; else None.

        Such a metric gave only 0 and 1, and so a shift in it is -1, 0 or 1.
        """
        if self._limits or self._is_derived or self.unit not in ("number", "share"):
            return self._limits
        values = set(self.by_item.values())
        raw_scores = {score for scores in self.scores.values() for score in scores}
        if not (values <= {-1, 0, 1} and raw_scores <= {0, 1, None}):
            return None
        is_a_shift = any(self.by_item.get(item) != raw.patched for item, raw in self.scores.items())
        least = -1.0 if is_a_shift or -1 in values else 0.0
        return least, 1.0
