"""A number measured over items, with its uncertainty."""

import math
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from html import escape
from numbers import Real
from statistics import fmean
from typing import Any

from gps_metrics.data.errors import CircuitError, CircuitWarning, Inconclusive
from gps_metrics.data.inputs.designs import conditions_of, levels_of, require_factor
from gps_metrics.data.results.comparable import EqualToItsValue, with_marks
from gps_metrics.data.results.contrasts import require_design
from gps_metrics.data.results.intervals import (
    Interval,
    bootstrap_interval,
    counted_interval,
    t_interval,
)
from gps_metrics.data.results.item_mean import BY_HAND, UNBOUNDED, ItemMean
from gps_metrics.data.results.sample import Sample
from gps_metrics.data.results.sums import (
    contrasted,
    have_one_gap,
    joined_sample,
    paired,
    summed,
    summed_limits,
)
from gps_metrics.data.results.views import Plot, Plottable, frame_of_items
from gps_metrics.figures import text
from gps_metrics.figures.kinds import ConditionMean, DotRow, Dots, Figure, Interaction, finite

SMALLEST_GAP = 0.1


@dataclass(frozen=True, repr=False, eq=False)
class Measurement(ItemMean, Plottable):
    """The mean of `by_item`, in `unit` ("logits", "bits", "nats", "share" or "number").

    `method` says in words what was done. `estimated` is true if it comes from gradients, and not
    from running the intervention. Measurements of the same items add and subtract item by item,
    and a number can be added to one or scale it. The result has the interval that follows.
    """

    @cached_property
    def interval(self) -> Interval | None:
        """The 95% interval of the value; None under two independent items.

        It is Student's, or Wilson's for a proportion. Repeats of a pair count as one item.
        """
        if len(self.by_item) < 2:
            return None
        groups = self._sample.groups(list(self.by_item))
        if not self._counted_limits:
            return t_interval(self.value, list(self._deviations.values()), groups, self._weights)
        ends = counted_interval(list(self._contributions.values()), self._counted_limits, groups)
        least, most = self._range
        return ends and (max(ends[0], least), min(ends[1], most))

    @property
    def largest(self) -> float:
        """The largest absolute value of any item.

        "No effect" is a claim about this, not the mean.
        """
        sizes = [abs(value) for value in self.by_item.values()]
        largest = math.nan if any(map(math.isnan, sizes)) else max(sizes)
        return with_marks(largest, self.estimated, self._sample)

    def by(self, column: str | Mapping[Any, Any]) -> "Measurement":
        """The same value, with an interval that treats the items of each group as one.

        `column` names a field of the pairs, such as "template", or is `{item: group}`. Use it
        where items come in families, and the claim is about other families too.

        Where two measurements are grouped differently, items that either puts together are one
        group in what is computed from both.
        """
        return replace(self, _sample=self._sample.grouped(self.by_item, column))

    def named(self, name: str, *, unit: str | None = None) -> "Measurement":
        """The same numbers, with `name` as the method that reports show, and any new `unit`."""
        return replace(self, method=str(name), unit=unit or self.unit)

    def contrast(self, /, **levels: Any) -> "Measurement":
        """A difference between conditions of a design, for each item, with its paired interval.

        Args:
            levels: for a factor, `(first, second)` gives the first less the second, and one level
                keeps to that level. Two differences give the interaction, which is the difference
                of the differences. Factors that are not named are averaged over.
        """
        return contrasted(self, levels)

    def count(self, condition: Callable[[float], bool]) -> "Count":
        """The items whose value meets the condition."""
        for item, value in self.by_item.items():
            if math.isnan(value):
                raise CircuitError(
                    f'The item "{item}" is NaN, so it cannot be counted either way. Mend its value.'
                )
        meets_it = {item: bool(condition(value)) for item, value in self.by_item.items()}
        return Count(meets_it, self._sample, estimated=self.estimated)

    def share_of(self, whole: "Measurement") -> "Measurement":
        """Each item over the mean of `whole`, which must be clearly away from 0."""
        part, whole = paired([self, whole])
        sample = joined_sample([part, whole])
        divisor = whole if sample is whole._sample else replace(whole, _sample=sample)
        divisor._require_a_divisor()
        return part._over(whole, sample)

    def _over(self, whole: "Measurement", sample: Sample) -> "Measurement":
        """`share_of` a whole that has the same items in the same order, and is no 0."""
        part, total = self, whole.value
        ratio = part.value / total
        to_first_order = [(1 / total, part), (-ratio / total, whole)]
        are_never_negative = part._range[0] >= 0 and whole._range[0] >= 0
        share = replace(
            part,
            by_item={item: value / total for item, value in part.by_item.items()},
            unit="share",
            _weights=tuple(whole.by_item[item] / total for item in part.by_item),
            _divisor="total",
            _sample=sample,
            _from_gaps=None,
            _range=(0.0, math.inf) if are_never_negative else UNBOUNDED,
            _limits=summed_limits(to_first_order, ratio),
            _is_derived=True,
            estimated=part.estimated or whole.estimated,
        )
        if have_one_gap([part, whole]):  # which cancels
            return share
        return share._deviating_as(to_first_order)

    def plot(self, *factors: str) -> Plot:
        """A dot for each item, with the mean and its interval; for a design, its interaction plot.

        Of two `factors`, the first has a line for each level, and the second lies along the axis.
        By default they are the design's first two. Any others are averaged over.
        """
        return Plot.of(self._figure(factors))

    def to_frame(self) -> Any:
        """A pandas data frame with a row for each item: its value, any raw scores, your columns.

        In a design, the column "item" holds your item, with the factors beside it.

        A contrast's frame has the columns on which an item's rows agree. Without `item=`, the
        column "item" holds each pair's id or index.
        """
        scores = {item: raw._asdict() for item, raw in self.scores.items()}
        results = [(item, {"value": x, **scores.get(item, {})}) for item, x in self.by_item.items()]
        return frame_of_items(results, self._sample)

    def _require_a_divisor(self) -> None:
        """Raise `Inconclusive` if it is too near 0 to divide by, and warn if it may be."""
        if warning := self._warning_as_a_divisor:
            warnings.warn(warning, CircuitWarning, stacklevel=3)

    @cached_property
    def _warning_as_a_divisor(self) -> str | None:
        total, interval = self.value, self.interval
        too_small = total == 0 or (self.unit in ("logits", "bits") and abs(total) < SMALLEST_GAP)
        if not too_small and (len(self.by_item) < 2 or (interval and not _has_zero(interval))):
            return None
        spread = f" (95% interval {interval[0]:.2f} to {interval[1]:.2f})" if interval else ""
        fact = f"{self.method or 'the whole'} is {total:.2f}{spread}"
        advice = 'Use more pairs or clearer ones, or measure with unit="logits".'
        values, gaps = list(self.by_item.values()), list(self._weight_by_item.values())
        if too_small or _has_zero(bootstrap_interval(values, gaps)):
            raise Inconclusive(f"{fact}, too small to divide by. {advice}")
        risk = "so it may be 0, and a share of it may lie far outside its own interval"
        return f"{fact}, {risk}. {advice}" if interval else None

    def _marked_as(self, number: object) -> "Measurement":
        """What is computed from an estimate is one."""
        return replace(self, estimated=True) if getattr(number, "estimated", False) else self

    def __add__(self, other: "Measurement | float") -> "Measurement":
        if isinstance(other, Measurement):
            return summed([(1, self), (1, other)], f"({self.method}) plus ({other.method})")
        if not isinstance(other, Real):
            return NotImplemented
        sign = "plus" if other > 0 else "minus"
        method = f"({self.method}) {sign} {abs(float(other)):g}"
        return (summed([(1, self)], method, float(other)) if other else self)._marked_as(other)

    __radd__ = __add__

    def __sub__(self, other: "Measurement | float") -> "Measurement":
        if isinstance(other, Measurement):
            return summed([(1, self), (-1, other)], difference_of(self.method, other.method))
        return self + -other if isinstance(other, Real) else NotImplemented

    def __rsub__(self, other: float) -> "Measurement":
        if not isinstance(other, Real):
            return NotImplemented
        method = f"{float(other):g} minus ({self.method})"
        return summed([(-1, self)], method, float(other))._marked_as(other)

    def __neg__(self) -> "Measurement":
        return replace(summed([(-1, self)], self.method), scores=self.scores)

    def __mul__(self, factor: float) -> "Measurement":
        if not isinstance(factor, Real):
            return NotImplemented
        method = f"({self.method}) times {float(factor):g}"
        return summed([(float(factor), self)], method)._marked_as(factor)

    __rmul__ = __mul__

    def __truediv__(self, divisor: float) -> "Measurement":
        if isinstance(divisor, Measurement):
            raise CircuitError("A measurement is divided by another. Write a.share_of(b).")
        if not isinstance(divisor, Real):
            return NotImplemented
        method = f"({self.method}) over {float(divisor):g}"
        return summed([(1 / float(divisor), self)], method)._marked_as(divisor)

    def __repr__(self) -> str:
        spread = f" ({self.interval[0]:.3g} to {self.interval[1]:.3g})" if self.interval else ""
        kind = "Estimate" if self.estimated else "Measurement"
        return (
            f"<{kind} {self.value:.3g} {self.unit}{spread}, {len(self.by_item)} items:"
            f" {self.method}>"
        )

    def _repr_html_(self) -> str:
        value = text.with_unit(self.value, self.unit) + text.marks(self.estimated)
        spread = f" (95% CI {text.from_to(self.interval, self.unit)})" if self.interval else ""
        return (
            f"<p><strong>{escape(value)}</strong>{spread}, {len(self.by_item)} items"
            f"<br><small>{escape(self.method)}</small></p>"
        )

    def _figure(self, factors: Sequence[str] = ()) -> Figure:
        title = self.method or "A measurement"
        has_factors = any(cell.levels for cell in self._sample.cells.values())
        if factors or (has_factors and not self._from_gaps):
            return Figure(title, interaction_of(self, factors), estimated=self.estimated)
        return Figure(title, Dots(unit=self.unit, rows=[dot_row("", self)]))


@dataclass(frozen=True, eq=False)
class Count(EqualToItsValue):
    """How many items meet a condition. For a proportion, such as an accuracy, take `.share`."""

    by_item: Mapping[str, bool]
    _sample: Sample = field(default=BY_HAND, compare=False, repr=False)
    estimated: bool = field(default=False, kw_only=True)

    def __post_init__(self) -> None:
        for item, is_counted in self.by_item.items():
            if isinstance(is_counted, EqualToItsValue) or is_counted not in (True, False):
                raise CircuitError(
                    f'A count has {is_counted!r:.40} for the item "{item}". Give True or False for'
                    " each; for the mean of numbers, use Measurement."
                )

    @property
    def value(self) -> int:
        return sum(map(bool, self.by_item.values()))

    @property
    def share(self) -> Measurement:
        """The share of the items that meet the condition, from 0 to 1, with Wilson's interval."""
        if not self.by_item:
            raise Inconclusive("The count is of no items, so it has no share.")
        return Measurement(
            {item: float(meets_it) for item, meets_it in self.by_item.items()},
            "share",
            f"{self.value} of {len(self.by_item)} items",
            _sample=self._sample,
            _range=(0.0, 1.0),
            _limits=(0.0, 1.0),
            estimated=self.estimated,
        )

    @property
    def interval(self) -> Interval | None:
        """Wilson's 95% interval, as a number of items; None under two independent ones."""
        n_items = len(self.by_item)
        of_share = self.share.interval if n_items else None
        return of_share and (of_share[0] * n_items, of_share[1] * n_items)


def mean_of(measurements: list[Measurement]) -> Measurement:
    """The mean item by item of `measurements` on the same items, such as random draws."""
    if not (given := list(measurements)):
        raise CircuitError("mean_of() got no measurements. Pass one or more.")
    given = list(paired(given))
    mean = summed([(1 / len(given), each) for each in given], f"mean of {len(given)} draws")
    # fmean does not round on the way, so a mean of equal draws is that very value.
    exact = {item: fmean(each.by_item[item] for each in given) for item in mean.by_item}
    return replace(mean, by_item=exact)


def paired_interval(first: Measurement, second: Measurement) -> Interval | None:
    """The interval of first minus second, on the same items."""
    return (first - second).interval


def difference_of(method: str, other: str) -> str:
    """The method of a difference."""
    if method == other and method:
        return f"the difference between two measurements of {method}"
    return f"({method}) minus ({other})"


def _has_zero(interval: Interval) -> bool:
    return interval[0] <= 0 <= interval[1]


def marked(title: str, values: Iterable[object]) -> str:
    """The title, which says so if any of the values is an estimate."""
    return (title + text.marks(has_estimates(values))).lstrip()


def has_estimates(values: Iterable[object]) -> bool:
    """Whether any of them, measurements or plain numbers, comes from gradients."""
    return any(getattr(each, "estimated", False) for each in values)


def weights_of(share: Measurement) -> list[float] | None:
    """For a share, each item's divisor, scaled to a mean of 1."""
    return list(map(float, share._weights)) if share._weights else None


def dot_row(label: str, row: Measurement | Sequence[Measurement]) -> DotRow:
    """A measurement's items, or several measurements' means, as they are drawn."""
    label = marked(label, [row] if isinstance(row, Measurement) else row)
    if not isinstance(row, Measurement):
        return DotRow(label=label, of="draws", dots=[(draw.method, finite(draw)) for draw in row])
    mean = finite(row)
    return DotRow(
        label=label,
        of="items",
        dots=[(str(item), finite(value)) for item, value in row.by_item.items()],
        mean=mean,
        interval=None if mean is None else row.interval,
        divisor=row._divisor,
        weights=None if row._from_gaps else weights_of(row),
    )


def interaction_of(measured: Measurement, factors: Sequence[str]) -> Interaction:
    """For those factors of its design, as in `Measurement.plot`."""
    cells = measured._sample.cells
    require_design(cells, list(measured.by_item))
    levels = levels_of(cells.values())
    shown = [require_factor(name, levels) for name in factors or list(levels)[:2]]
    if len(shown) > 2 or len(set(shown)) < len(shown):
        raise CircuitError("An interaction plot shows one factor, or two that differ. Name those.")
    lines, along = ["", *shown][-2:]
    means = []
    for condition in conditions_of({name: levels[name] for name in shown}):
        in_it = measured.contrast(**condition)
        mean = finite(in_it)
        interval = None if mean is None else in_it.interval
        line, place = condition.get(lines, ""), condition[along]
        means.append(ConditionMean(line=line, place=place, mean=mean, interval=interval))
    return Interaction(
        unit=measured.unit,
        lines=lines,
        along=along,
        averaged=[name for name in levels if name not in shown and len(levels[name]) > 1],
        n_items=len({cell.item for cell in cells.values()}),
        means=means,
    )
