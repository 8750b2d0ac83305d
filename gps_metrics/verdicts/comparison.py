"""How a claim's result differs from the one on record."""

import math

from gps_metrics.data.results.matching import moved
from gps_metrics.data.results.measurement import Measurement, paired_interval
from gps_metrics.data.results.sample import Sample
from gps_metrics.verdicts.baselines.files import RecordedClaim
from gps_metrics.verdicts.record import Change, ClaimRecord, Subject

_ROUNDING = {"share": 0.01, "logits": 0.1, "bits": 0.1}
_ROUNDING_RATIO = 0.02


def rounding_of(value: float, unit: str) -> float:
    """About what another dtype or machine does to a value."""
    if unit in _ROUNDING:
        return _ROUNDING[unit]
    is_a_count = float(value).is_integer()
    return 0 if is_a_count else _ROUNDING_RATIO * abs(value)


def change_from(recorded: RecordedClaim, claim: ClaimRecord) -> Change | None:
    # A snapshot claim's value is itself a distance from the baseline.
    if claim.verdict == "not run" or claim.is_snapshot:
        return None
    change = Change(verdict_was=recorded.verdict)
    if recorded.value is None or claim.value is None:
        return change
    change.value_was = recorded.value
    n_recorded, recorded = len(recorded.by_item), _renumbered(recorded, claim)
    both = {
        item: (was, now)
        for item, now in claim.by_item.items()
        if now is not None and (was := recorded.by_item.get(item)) is not None
    }
    if claim.unit == "count":
        change.flipped = {item: values for item, values in both.items() if values[0] != values[1]}
        return change
    if recorded.verdict == "holds" and _is_about_a_sign(claim):
        change.flipped = {
            item: (was, now) for item, (was, now) in both.items() if (was > 0) != (now > 0)
        }
    if len(both) == len(claim.by_item) == n_recorded:
        today, on_record = measurement_of(claim, claim), measurement_of(recorded, claim)
        change.interval = paired_interval(today, on_record)
    return change


def subject_on_record(
    recorded: RecordedClaim | None, claim: ClaimRecord, of: Subject
) -> float | None:
    """What the claim's bound is about, in the baseline. An interval is taken by today's method."""
    if recorded is None or recorded.value is None:
        return None
    if of in ("low", "high"):
        interval = measurement_of(_renumbered(recorded, claim), claim).interval
        scale = len(recorded.by_item) if claim.unit == "count" else 1
        return scale * interval[of == "high"] if interval else None
    return abs(recorded.value) if of == "abs" else recorded.value


def _renumbered(recorded: RecordedClaim, claim: ClaimRecord) -> RecordedClaim:
    """The recorded items under the indices that they have now.

    Once any has moved, those that are gone are left out.
    """
    now_at = moved(recorded.contents, claim.contents)
    if not now_at:
        return recorded
    now_at |= {
        item: item
        for item in recorded.by_item
        if recorded.contents.get(item) == claim.contents.get(item)
    }
    by_item = {now_at[item]: value for item, value in recorded.by_item.items() if item in now_at}
    return recorded.model_copy(update={"by_item": by_item})


def _is_about_a_sign(claim: ClaimRecord) -> bool:
    """Where a claim is that a value stays near 0, its items' signs are noise."""
    bound = claim.bound
    if bound is None or bound.value is None or bound.of == "abs":
        return False
    return (bound.op in (">", ">=") and bound.value >= 0) or (
        bound.op in ("<", "<=") and bound.value <= 0
    )


def measurement_of(entry: ClaimRecord | RecordedClaim, claim: ClaimRecord) -> Measurement:
    """The entry's values, grouped as the claim's are."""
    by_item = {item: value for item, value in entry.by_item.items() if value is not None}
    weights = tuple(entry.weights) if entry.weights and len(entry.weights) == len(by_item) else None
    # An older baseline lacks these. Today's keep its interval comparable.
    having = entry if entry.from_gaps else claim
    from_gaps = dict(zip(having.by_item, having.from_gaps or (), strict=False))
    groups = dict(zip(claim.by_item, map(str, claim.groups), strict=False))
    return Measurement(
        by_item,
        _weights=weights,
        _sample=Sample(groupings=(groups,)),
        _from_gaps=from_gaps,
        _range=(0 if claim.never_negative else -math.inf, math.inf),
        _limits=claim.limits,
    )
