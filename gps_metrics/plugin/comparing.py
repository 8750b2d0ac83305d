"""Comparing a claim's value with its bound.

A comparison that would not mean what it seems to is an error, or inconclusive.
"""

import math
from dataclasses import replace
from numbers import Integral
from typing import Any, SupportsFloat

import pytest

from gps_metrics.data.errors import CircuitError, Inconclusive
from gps_metrics.data.results.divergences import OWN_REFERENCE, Divergence
from gps_metrics.data.results.item_mean import UNBOUNDED
from gps_metrics.data.results.measurement import Count, Measurement
from gps_metrics.data.results.sums import require_one_unit
from gps_metrics.figures.kinds import finite
from gps_metrics.plugin.claim_state import ClaimState, is_estimated, number_of
from gps_metrics.verdicts.judging import meets_bound
from gps_metrics.verdicts.record import Bound, Subject

_APPROX: Any = type(pytest.approx(0.0))
# About what float32 does to a score, in logits, bits, nats or a share of a gap.
_ROUNDING = 1e-5
_USE_SHARE = "For a proportion, write claim(count.share)."


class Claimed:
    """Compare this with the bound: as it is, under `abs()`, or by `.low` or `.high` of its
    interval.
    """

    def __init__(self, state: ClaimState, of: Subject, measured: Any) -> None:
        self._state, self._of, self._measured = state, of, measured

    @property
    def low(self) -> "Claimed":
        return self._narrowed("low")

    @property
    def high(self) -> "Claimed":
        return self._narrowed("high")

    def __abs__(self) -> "Claimed":
        return self._narrowed("abs")

    def __lt__(self, limit: SupportsFloat) -> bool:
        return self._compare("<", limit)

    def __le__(self, limit: SupportsFloat) -> bool:
        return self._compare("<=", limit)

    def __eq__(self, limit: object) -> bool:
        return self._compare("==", limit)

    def __ne__(self, limit: object) -> bool:
        return self._compare("!=", limit)

    def __ge__(self, limit: SupportsFloat) -> bool:
        return self._compare(">=", limit)

    def __gt__(self, limit: SupportsFloat) -> bool:
        return self._compare(">", limit)

    def __repr__(self) -> str:
        return f"claim({self._state.record.value})"

    def _narrowed(self, of: Subject) -> "Claimed":
        if self._of not in ("value", of):
            raise CircuitError(
                "abs(), .low and .high do not combine. To hold an interval near 0, make two claims:"
                " claim(x).high < bound, and claim(x).low > -bound."
            )
        return Claimed(self._state, of, self._measured)

    def _require_a_bound(self, limit: object) -> None:
        if not isinstance(limit, Count | SupportsFloat):
            raise CircuitError(
                f"A claim is compared with {limit!r}. Use a number or a measurement."
            )
        require_evidence(limit, self._state.record.in_sample)
        _require_like_with_like(self._measured, self._state.record.unit, limit)

    def _paired_with(self, other: Measurement | Count) -> "Claimed":
        """The claim about their difference. One's own interval leaves out how the other varies."""
        self._state.require_first_comparison()
        self._require_a_bound(other)
        own, its = (
            each.share if isinstance(each, Count) else each for each in (self._measured, other)
        )
        difference = own - its
        self._state.record_value(difference)
        self._state.record.published = None  # it is of the measurement, and not of the difference
        return Claimed(self._state, self._of, difference)

    def _compare(self, op: Any, limit: Any) -> bool:
        if self._of in ("low", "high") and _are_of_the_same_items(self._measured, limit):
            return self._paired_with(limit)._compare(op, 0)
        if self._state.is_rerun:
            return True
        self._state.require_first_comparison()
        is_from_itself = isinstance(self._measured, Divergence) and self._measured._is_from_itself
        if is_from_itself or self._state.is_own_reference:
            self._state.record.reason = OWN_REFERENCE
            raise Inconclusive(OWN_REFERENCE)
        record, tolerance = self._state.record, None
        if isinstance(limit, _APPROX) and op in ("==", "!="):
            limit, tolerance = limit.expected, finite(limit.tolerance)
        self._require_a_bound(limit)
        if record.value is not None and record.subject(self._of) is None:
            are_alike = " Its items are all repeats, or of one group." if record.groups else ""
            raise Inconclusive(
                f"The claim is about an interval, which needs two items or more.{are_alike}"
            )
        bound = Bound(
            op=op,
            value=number_of(limit),
            of=self._of,
            tolerance=tolerance,
            measured=isinstance(limit, Measurement | Count),
            estimated=is_estimated(limit) and not record.estimated,
        )
        # Another measurement could have come out otherwise, wherever it lies in this run.
        if not bound.measured:
            _require_a_way_to_fail(self._measured, bound)
        _require_more_than_rounding(self._measured, record.subject(self._of), bound)
        self._state.record_bound(bound, limit)
        return bool(meets_bound(record))


def require_evidence(result: object, in_sample: bool) -> None:
    """Raise if it is of no items or, unless `in_sample`, of pairs that its circuit or direction was
    chosen on.
    """
    if isinstance(result, Measurement | Count) and not result.by_item:
        kind = type(result).__name__.lower()
        raise Inconclusive(f"The {kind} is of no items, so a claim about it would say nothing.")
    sample = getattr(result, "_sample", None)
    if sample and sample.chosen_on and not in_sample:
        raise CircuitError(
            f"The claim's circuit or direction was chosen on {len(sample.chosen_on)} of the pairs"
            " that test it here, and fits those better than others. Claim it on holdout pairs, or"
            " write claim(x, in_sample=True)."
        )


def _are_of_the_same_items(measured: object, limit: object) -> bool:
    """Whether both are measurements, or both counts, that can be paired item by item."""
    if not (isinstance(measured, Measurement | Count) and isinstance(limit, type(measured))):
        return False
    results = [measured, limit]
    in_design = [{cell.item for cell in each._sample.cells.values()} for each in results]
    have_one_design = bool(in_design[0]) and in_design[0] == in_design[1]
    return have_one_design or measured.by_item.keys() == limit.by_item.keys()


def _require_like_with_like(measured: Any, unit: str, limit: Any) -> None:
    """Raise unless what was `measured`, in `unit`, and its `limit` are two things of one kind."""
    if limit is measured and isinstance(limit, Measurement | Count):
        raise CircuitError(
            "A result is compared with itself, so the model has no say. Choose another bound."
        )
    if isinstance(measured, Count) and isinstance(limit, Count):
        sizes = len(measured.by_item), len(limit.by_item)
        if sizes[0] != sizes[1]:
            raise CircuitError(
                f"A count of {measured.value} in {sizes[0]} items is compared with one of"
                f" {limit.value} in {sizes[1]}. Compare their .share."
            )
    _require_no_proportion_against_a_count(measured, limit)
    if isinstance(measured, Measurement) and measured.unit != "number":
        unit = measured.unit  # whatever the claim calls it
    if isinstance(limit, Measurement):
        require_one_unit(unit, limit.unit)
    elif isinstance(limit, Count) and isinstance(measured, Measurement):
        require_one_unit(unit, "count")


def _require_no_proportion_against_a_count(measured: Any, limit: Any) -> None:
    for count, other in [(measured, limit), (limit, measured)]:
        if not isinstance(count, Count) or isinstance(other, Count):
            continue
        compared = f"A count, {count.value} of {len(count.by_item)} items, is compared with"
        if getattr(other, "unit", None) == "share" or 0 < float(other) < 1:
            raise CircuitError(
                f"{compared} {float(other):g}, which is no number of items. {_USE_SHARE}"
            )
        if other == 1 and not isinstance(other, Integral | Measurement) and len(count.by_item) > 1:
            raise CircuitError(
                f"{compared} 1.0, which may be one item or all of them. For one item, write 1."
                f" {_USE_SHARE}"
            )


def _require_a_way_to_fail(measured: object, bound: Bound) -> None:
    """Raise if every value that the measure can give meets the bound, which is a fixed number."""
    least, most = _range_of(measured, bound.of)
    if bound.of == "abs":
        least, most = max(least, -most, 0), max(-least, most)
    if bound.value is None:
        return
    if bound.op == "!=":  # it fails only at the value that is nearest to the bound
        nearest = min(max(bound.value, least), most)
        is_whole = isinstance(measured, Count) and bound.of in ("value", "abs")
        least = most = round(nearest) if is_whole else nearest
    if bound.is_met_by(least) and bound.is_met_by(most):
        raise CircuitError(
            f"Any value that this measure can give is {bound.op} {bound.value:g}, so the claim"
            " cannot fail. Choose a bound that it could miss."
        )


def _require_more_than_rounding(measured: object, subject: float | None, bound: Bound) -> None:
    """Raise `Inconclusive` if the claim's `subject` meets the bound, but only as noise could."""
    if not isinstance(measured, Measurement) or measured._counted_limits:  # counts are exact
        return
    if subject is None or bound.value is None or not bound.is_met_by(subject):
        return
    rounding = _ROUNDING if measured.unit in ("logits", "bits", "nats", "share") else 0
    negligible = max(measured._negligible, rounding)
    only_excludes_zero = abs(bound.value) < _ROUNDING and not bound.is_met_by(0)
    if only_excludes_zero and abs(measured.value) < negligible:
        raise Inconclusive(
            "The claim holds only by what rounding or an arbitrary choice of parts can give. Use a"
            f" bound of {negligible:g} or more in size."
        )
    # A fixed bound may itself be as small as rounding, to say that there is no effect.
    nearness = rounding if bound.measured else rounding * min(abs(bound.value), 1)
    if bound.op in ("<", ">", "!=") and abs(subject - bound.value) < nearness:
        raise Inconclusive(
            "The value and its bound differ only by what rounding can give. Claim a larger"
            " difference."
        )


def _range_of(measured: object, of: Subject) -> tuple[float, float]:
    if isinstance(measured, Count):
        least, most = _range_of(measured.share, of)
        return least * len(measured.by_item), most * len(measured.by_item)
    if not isinstance(measured, Measurement):
        return UNBOUNDED
    least, most = (round(end, 12) for end in measured._range)  # seven sevenths are not quite 1
    if of in ("low", "high") and measured._counted_limits == (least, most) == (0, 1):
        # Even of no hits at all, the interval reaches above 0.
        extremes = (dict.fromkeys(measured.by_item, end) for end in (least, most))
        intervals = [replace(measured, by_item=each).interval or (0, 1) for each in extremes]
        return intervals[0][of == "high"], intervals[1][of == "high"]
    if measured._counted_limits:
        return least, most
    # Only a count can reach its ends: a surprisal is never 0, and an attention weight never 1.
    return math.nextafter(least, most), math.nextafter(most, least)
