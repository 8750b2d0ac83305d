"""The ways in which a claim can be known not to hold, as one type."""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

from gps_metrics.data.results.divergences import OWN_REFERENCE
from gps_metrics.verdicts.baselines.files import KnownMiss, RecordedClaim
from gps_metrics.verdicts.comparison import rounding_of, subject_on_record
from gps_metrics.verdicts.record import Bound, ClaimRecord, Subject

_SLACK = 1e-12  # keeps 0.33 within 0.30 +- 0.03 in binary floating point
_WORSE = "It is published as failing, but not in the way that {} does: {}."
_NO_LIMIT = (
    "It is published as failing, but nothing says by how much. Give the figure that misses as"
    " claim(x, published=), or record this one with --snapshot-update."
)


class AllowedRange(NamedTuple):
    """The range in which a claim's value, or an end of its interval, must lie; and what to say if
    it does not.
    """

    of: Subject
    low: float
    high: float
    objection: str


@dataclass(frozen=True)
class Expectation:
    """That a claim fails, within `limits`; or that it is inconclusive, for `reason` if one is
    given.
    """

    verdict: Literal["fails", "inconclusive"]
    reason: str | None = None
    limits: tuple[AllowedRange, ...] = ()
    # A publication is its only source.
    as_published: bool = False
    # Why it covers no value at all.
    objection: str | None = None

    def objection_to(self, claim: ClaimRecord) -> str | None:
        """Why this does not cover a claim that has its verdict; None if it does."""
        if claim.other_inputs:
            return f"It is known only on the baseline's inputs. {claim.other_inputs}"
        if self.objection:
            return self.objection
        if self.verdict == "inconclusive":
            is_its_own = self.reason is None or _without_figures(self.reason) == _without_figures(
                claim.reason or ""
            )
            return (
                None
                if is_its_own
                else f"It is on record as inconclusive, but for another reason: {self.reason}"
            )
        if claim.value is None:
            return "A value that is not a number is never a known miss."
        for limit in self.limits:
            subject = claim.subject(limit.of)
            if subject is None or not limit.low - _SLACK <= subject <= limit.high + _SLACK:
                return limit.objection
        return None


def expectations_of(
    claim: ClaimRecord,
    recorded: RecordedClaim | None = None,
    *,
    listed: KnownMiss | None = None,
    published_miss: str | None = None,
    published_inconclusive: bool = False,
    closed_by: Sequence[ClaimRecord] = (),
    updating: bool = False,
) -> list[Expectation]:
    """What is known of a claim. The baseline and `known_misses.toml` come before what is published.

    Args:
        claim: What was measured now, and its bound.
        recorded: Its entry in the baseline.
        listed: Its entry in `known_misses.toml`.
        published_miss: The reason of a `circuit_miss` marker that names this model.
        published_inconclusive: It raised `Inconclusive` with this model in `known_on`.
        closed_by: The gates that kept it from running. If their failure is known, so is that.
        updating: This run writes the baseline.
    """
    verdict_was = recorded.verdict if recorded else None
    expectations = []
    if listed:
        limits = _listed_limits(claim, listed, recorded)
        moved = _moved_bound(claim, recorded, listed.tolerance)
        expectations.append(Expectation("fails", listed.reason, limits, objection=moved))
    # A snapshot's value is its distance from the baseline, which no publication can have foreseen.
    elif published_miss and not claim.is_snapshot:
        if recorded is None:
            expectations.append(_as_published(claim, published_miss, updating))
        elif verdict_was == "fails":
            limits, moved = _recorded_limits(claim, recorded), _moved_bound(claim, recorded)
            expectations.append(Expectation("fails", published_miss, limits, objection=moved))
    gates_are_known = bool(closed_by) and all(gate.known for gate in closed_by)
    if (published_inconclusive or gates_are_known) and verdict_was in (None, "inconclusive"):
        as_published = recorded is None and all(gate.as_published for gate in closed_by)
        expectations.append(Expectation("inconclusive", as_published=as_published))
    # A baseline's model is the reference of later ones. Their change is from the 0 on record.
    if updating and claim.reason == OWN_REFERENCE:
        expectations.append(Expectation("inconclusive", OWN_REFERENCE))
    if recorded and verdict_was == "inconclusive":
        expectations.append(Expectation("inconclusive", recorded.reason))
    return expectations


def _as_published(claim: ClaimRecord, reason: str, updating: bool) -> Expectation:
    """Without a baseline, only the published figure says how far a claim may miss its bound."""
    bound, figure = claim.bound, claim.published
    if bound and not bound.measured and figure is not None:
        of: Subject = "abs" if bound.of == "abs" else "value"
        if not bound.is_met_by(abs(figure) if of == "abs" else figure):
            limits = _no_worse_than(figure, claim, of, "the published figure")
            return Expectation("fails", reason, limits, as_published=True)
    # A count has few ways to miss, and all are what "it fails" means.
    is_limited = claim.unit == "count" or updating
    return Expectation(
        "fails", reason, as_published=True, objection=None if is_limited else _NO_LIMIT
    )


def _moved_bound(
    claim: ClaimRecord, recorded: RecordedClaim | None, tolerance: float = 0
) -> str | None:
    """A miss also grows if its bound moves away, as one that is measured can."""
    now, was = (
        claim.bound.value if claim.bound else None,
        recorded.missed_bound if recorded else None,
    )
    if now is None or was is None or claim.value is None:
        return None
    growth = abs(now - claim.value) - abs(was - claim.value)
    if growth <= max(tolerance, rounding_of(was, claim.unit)) + _SLACK:
        return None
    return f"It is a known miss of the bound {was:g}, and that has moved to {now:g}."


def _listed_limits(
    claim: ClaimRecord, listed: KnownMiss, recorded: RecordedClaim | None
) -> tuple[AllowedRange, ...]:
    """The value stays within the tolerance, and an interval's end gets no further from the value
    than that.
    """
    value, tolerance = listed.value, listed.tolerance
    objection = f"It is a known miss only within {tolerance:g} of {value:g}."
    limits = [AllowedRange("value", value - tolerance, value + tolerance, objection)]
    of = claim.bound.of if claim.bound else "value"
    end_was = subject_on_record(recorded, claim, of) if of in ("low", "high") else None
    if recorded and recorded.value is not None and end_was is not None and claim.value is not None:
        reach = abs(end_was - recorded.value) + tolerance
        objection = (
            "It is a known miss, but its interval is wider than on record, by more than the"
            " tolerance."
        )
        limits.append(AllowedRange(of, claim.value - reach, claim.value + reach, objection))
    return tuple(limits)


def _recorded_limits(claim: ClaimRecord, recorded: RecordedClaim) -> tuple[AllowedRange, ...]:
    of = claim.bound.of if claim.bound else "value"
    was = subject_on_record(recorded, claim, of)
    return () if was is None else _no_worse_than(was, claim, of, "its baseline")


def _no_worse_than(
    known: float, claim: ClaimRecord, of: Subject, source: str
) -> tuple[AllowedRange, ...]:
    """What the bound is about stays on its side of it, and gets no further from it than is `known`.

    For "abs", `known` has its sign.
    """
    bound, was = claim.bound, abs(known) if of == "abs" else known
    if bound is None or bound.value is None or bound.op == "!=":
        return ()
    rounding = rounding_of(was, claim.unit)
    objection = _WORSE.format(source, "it misses by more, or on the other side")
    # The value may meet a bound that an end of its interval misses.
    stays_on_its_side = of == bound.of
    if _falls_short(was, bound):
        most = bound.value if stays_on_its_side else math.inf
        return (AllowedRange(of, was - rounding, most, objection),)
    least = bound.value if stays_on_its_side else -math.inf
    limits = [AllowedRange(of, least, was + rounding, objection)]
    if of == "abs" and known:
        low, high = (0, math.inf) if known > 0 else (-math.inf, 0)
        limits.append(
            AllowedRange("value", low, high, _WORSE.format(source, "it has changed sign"))
        )
    return tuple(limits)


def _falls_short(subject: float, bound: Bound) -> bool:
    return bound.op in (">", ">=") or (bound.op == "==" and subject < (bound.value or 0))


def _without_figures(reason: str) -> str:
    """A reason quotes what was measured, which another machine may round differently.

    F1 and L6H7 are names.
    """
    return re.sub(r"(?<![\w.])-?\d+(\.\d+)?(e[-+]?\d+)?", "#", reason)
