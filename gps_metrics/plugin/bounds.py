"""Comparisons that would not mean what they seem to: each is refused, or gets a warning."""

import math
import warnings
from collections.abc import Iterator
from typing import Any

from gps_metrics.data.errors import CircuitError, CircuitWarning, Inconclusive
from gps_metrics.data.results.measurement import Count, Measurement
from gps_metrics.verdicts.record import Bound, ClaimRecord

# About what float32 does to a score, in logits, bits or a share of a gap.
_ROUNDING = 1e-5
_USE_SHARE = "For a proportion, write claim(count.share)."


def require_items(result: object) -> None:
    """Raise if it is a count or a measurement of nothing."""
    if isinstance(result, Measurement | Count) and not result.by_item:
        kind = type(result).__name__.lower()
        raise Inconclusive(f"The {kind} is of no items, so a claim about it would say nothing.")


def require_like_with_like(measured: Any, limit: Any) -> None:
    """Raise if a count is compared with what can only be a proportion."""
    for count, other in [(measured, limit), (limit, measured)]:
        if not isinstance(count, Count) or isinstance(other, Count):
            continue
        if getattr(other, "unit", None) == "share" or 0 < float(other) < 1:
            raise CircuitError(
                f"A count, {count.value} of {len(count.by_item)} items, is compared with"
                f" {float(other):g}, which is no number of items. {_USE_SHARE}"
            )


def warn_of_bound(claim: ClaimRecord, measured: object, limit: object) -> None:
    """Warn of each reason why the claim, which has its bound, would say less than it seems to."""
    for problem in _problems(claim, measured, limit):
        warnings.warn(f"{claim.id}: {problem}", CircuitWarning, stacklevel=4)


def _problems(claim: ClaimRecord, measured: Any, limit: Any) -> Iterator[str]:
    samples = [each._sample for each in (measured, limit) if hasattr(each, "_sample")]
    if n_seen := max((len(sample.chosen_on) for sample in samples), default=0):
        yield (
            f"its circuit or direction was chosen on {n_seen} of the pairs that test it here, and"
            " fits those better than others. Claim it on holdout pairs."
        )
    bound = claim.bound
    if bound is None or bound.value is None or not bound.is_met_by(claim.subject(bound.of)):
        return
    if _cannot_fail(claim, bound):
        yield f"any value is {bound.op} {bound.value:g}, so it cannot fail. Choose another bound."
    if isinstance(measured, Count) and isinstance(limit, float) and (bound.op, limit) == (">=", 1):
        yield f"its count needs 1.0, which is one item and not all of them. {_USE_SHARE}"
    if isinstance(measured, Measurement) and _holds_on_noise(measured, bound):
        yield (
            f"it holds by {abs(measured.value):.1g}, which rounding or an arbitrary choice of parts"
            f" can give. Use a bound of {_negligible(measured):g} or more."
        )


def _cannot_fail(claim: ClaimRecord, bound: Bound) -> bool:
    least, most = claim.limits or (-math.inf, math.inf)
    if claim.unit == "count":
        most = len(claim.by_item)
    if bound.of == "abs":
        least, most = 0, max(-least, most)
    return bound.op != "!=" and bound.is_met_by(least) and bound.is_met_by(most)


def _holds_on_noise(measured: Measurement, bound: Bound) -> bool:
    only_excludes_zero = abs(bound.value or 0) < _ROUNDING and not bound.is_met_by(0)
    return only_excludes_zero and abs(measured.value) < _negligible(measured)


def _negligible(measured: Measurement) -> float:
    return max(measured._negligible, _ROUNDING * (measured.unit in ("logits", "bits", "share")))
