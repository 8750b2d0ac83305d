"""A number measured over items, with its uncertainty."""

import math
import operator
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from statistics import fmean
from typing import Any, NamedTuple, SupportsFloat

from gps_metrics.data.errors import CircuitError, Inconclusive
from gps_metrics.data.results.matching import Contents, moved
from gps_metrics.data.results.views import data_frame, notebook_views

SEED = 0
RESAMPLES = 10_000
SMALLEST_GAP = 0.1


class Scores(NamedTuple):
    """One item's scores. An ablation has no corrupted run."""

    clean: float
    corrupted: float | None
    patched: float


@dataclass(frozen=True, repr=False)
class Measurement:
    """The mean of `by_item`, in `unit` ("logits", "bits", "share" or "number").

    `method` says in words what was done. `estimated` is true if it comes from gradients, and not
    from running the intervention.
    """

    by_item: Mapping[str, float]
    unit: str = "logits"
    method: str = ""
    scores: Mapping[str, Scores] = field(default_factory=dict)
    # A share's denominator per item, scaled to a mean of 1, so that it is resampled with the
    # numerator.
    _weights: tuple[float, ...] | None = None
    # What that denominator is called in a report.
    _divisor: str = "total"
    _contents: Contents = field(default_factory=dict, compare=False)
    estimated: bool = field(default=False, kw_only=True)

    @property
    def value(self) -> float:
        return fmean(self.by_item.values())

    @cached_property
    def interval(self) -> tuple[float, float] | None:
        """The 95% percentile bootstrap interval over items, seeded; None under two items."""
        return _interval([self], lambda mean: mean)

    @property
    def largest(self) -> float:
        """The largest absolute value of any item.

        "No effect" is a claim about this, not the mean.
        """
        sizes = [abs(value) for value in self.by_item.values()]
        return math.nan if any(map(math.isnan, sizes)) else max(sizes)

    def count(self, condition: Callable[[float], bool]) -> "Count":
        """The items whose value meets the condition."""
        for item, value in self.by_item.items():
            if math.isnan(value):
                raise CircuitError(
                    f'The item "{item}" is NaN, so it cannot be counted either way. Mend its value.'
                )
        meets_it = {item: condition(value) for item, value in self.by_item.items()}
        return Count(meets_it, self._contents, estimated=self.estimated)

    def plot(self) -> Any:
        """A dot for each item, with the mean and its interval."""
        return notebook_views().dots(self.method or "A measurement", {"": self})

    def to_frame(self) -> Any:
        """A pandas data frame with a row for each item: its value, and any raw scores."""
        scores = {item: raw._asdict() for item, raw in self.scores.items()}
        rows = self.by_item.items()
        return data_frame([{"item": item, "value": x, **scores.get(item, {})} for item, x in rows])

    def __sub__(self, other: "Measurement") -> "Measurement":
        """The difference item by item, so that its interval is a paired one."""
        self._require_same_items(other)
        differences = {item: value - other.by_item[item] for item, value in self.by_item.items()}
        weights = self._weights if self._weight_by_item == other._weight_by_item else None
        unit = self.unit if self.unit == other.unit else "number"
        method = f"({self.method}) minus ({other.method})"
        difference = replace(self, by_item=differences, unit=unit, method=method, scores={})
        return replace(difference, _weights=weights, estimated=self.estimated or other.estimated)

    def __neg__(self) -> "Measurement":
        negated = {item: -value for item, value in self.by_item.items()}
        return replace(self, by_item=negated)

    def share_of(self, whole: "Measurement") -> "Measurement":
        """Each item over the mean of `whole`, which must be clearly away from 0."""
        self._require_same_items(whole)
        total, interval = whole.value, whole.interval
        too_small = total == 0 or (whole.unit in ("logits", "bits") and abs(total) < SMALLEST_GAP)
        if too_small or (interval and interval[0] <= 0 <= interval[1]):
            spread = f" (95% interval {interval[0]:.2f} to {interval[1]:.2f})" if interval else ""
            raise Inconclusive(
                f"{whole.method or 'the whole'} is {total:.2f}{spread}, too small to divide by. "
                'Use more pairs or clearer ones, or measure with unit="logits".'
            )
        shares = {item: value / total for item, value in self.by_item.items()}
        weights = tuple(whole.by_item[item] / total for item in self.by_item)
        share = replace(self, by_item=shares, unit="share", _weights=weights, _divisor="total")
        return replace(share, estimated=True) if whole.estimated else share

    @property
    def _weight_by_item(self) -> dict[str, float]:
        return dict(zip(self.by_item, self._weights or [1.0] * len(self.by_item), strict=True))

    def _require_same_items(self, other: "Measurement") -> None:
        if self.by_item.keys() != other.by_item.keys():
            raise CircuitError(
                "The two measurements cover different items. Take both on the same pairs."
            )
        # Either could be meant: a reordered list, or a list of counterparts that has some of the
        # same pairs.
        for index, others in moved(self._contents, other._contents).items():
            raise CircuitError(
                f"The two measurements have the same pair at different indices ({index} and"
                f" {others}), so it is not clear which belong together. Give the pairs ids, or take"
                " both in the same order."
            )

    def __float__(self) -> float:
        return self.value

    def __format__(self, spec: str) -> str:
        return format(self.value, spec) if spec else repr(self)

    def __lt__(self, other: SupportsFloat) -> bool:
        return self.value < float(other) if isinstance(other, SupportsFloat) else NotImplemented

    def __le__(self, other: SupportsFloat) -> bool:
        return self.value <= float(other) if isinstance(other, SupportsFloat) else NotImplemented

    def __gt__(self, other: SupportsFloat) -> bool:
        return self.value > float(other) if isinstance(other, SupportsFloat) else NotImplemented

    def __ge__(self, other: SupportsFloat) -> bool:
        return self.value >= float(other) if isinstance(other, SupportsFloat) else NotImplemented

    def __repr__(self) -> str:
        spread = f" ({self.interval[0]:.3g} to {self.interval[1]:.3g})" if self.interval else ""
        kind = "Estimate" if self.estimated else "Measurement"
        return (
            f"<{kind} {self.value:.3g} {self.unit}{spread}, {len(self.by_item)} items:"
            f" {self.method}>"
        )

    def _repr_html_(self) -> str:
        return str(notebook_views().measurement_summary(self))


@dataclass(frozen=True)
class Count:
    """How many items meet a condition."""

    by_item: Mapping[str, bool]
    _contents: Contents = field(default_factory=dict, compare=False, repr=False)
    estimated: bool = field(default=False, kw_only=True)

    @property
    def value(self) -> int:
        return sum(self.by_item.values())


def mean_of(measurements: list[Measurement]) -> Measurement:
    """The mean item by item of `measurements` on the same items, such as random draws."""
    first = measurements[0]
    for each in measurements:
        first._require_same_items(each)
    means = {item: fmean(each.by_item[item] for each in measurements) for item in first.by_item}
    method, estimated = f"mean of {len(measurements)} draws", any(m.estimated for m in measurements)
    return replace(first, by_item=means, method=method, scores={}, estimated=estimated)


def paired_interval(first: Measurement, second: Measurement) -> tuple[float, float] | None:
    """The interval of first minus second, on the same items.

    Each share is resampled with its own gap.
    """
    first._require_same_items(second)
    return _interval([first, second], operator.sub)


def _interval(
    measurements: list[Measurement], combine: Callable[..., Any]
) -> tuple[float, float] | None:
    """Of `combine(*means)`, with one draw of items for all the measurements."""
    items = list(measurements[0].by_item)
    if len(items) < 2:
        return None
    # Imported here because pytest loads this module in every project.
    import numpy as np
    from scipy.stats import bootstrap

    columns = []
    for each in measurements:
        columns += [
            np.array([values[item] for item in items])
            for values in (each.by_item, each._weight_by_item)
        ]
    if not np.ptp(columns, axis=1).any():
        value = combine(*(each.value for each in measurements))
        return (value, value)

    def statistic(*drawn: Any, axis: int) -> Any:
        means = (
            shifts.sum(axis) / gaps.sum(axis)
            for shifts, gaps in zip(drawn[::2], drawn[1::2], strict=True)
        )
        return combine(*means)

    low, high = bootstrap(
        columns,
        statistic,
        paired=True,
        vectorized=True,
        method="percentile",
        n_resamples=RESAMPLES,
        batch=500,
        rng=np.random.default_rng(SEED),
    ).confidence_interval
    return (float(low), float(high))
