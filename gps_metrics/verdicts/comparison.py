"""How a claim's result differs from the one on record."""

import math
from collections import Counter

from gps_metrics.data.results.measurement import Measurement, paired_interval
from gps_metrics.data.results.sample import Sample, moved
from gps_metrics.figures.text import listed
from gps_metrics.verdicts.baselines.files import RecordedClaim
from gps_metrics.verdicts.baselines.upgrade import digests_in_common
from gps_metrics.verdicts.record import Change, ClaimRecord, Subject

_ROUNDING = {"share": 0.01, "logits": 0.1, "bits": 0.1}
_ROUNDING_RATIO = 0.02
_MOST_NAMED = 5


def rounding_of(value: float, unit: str) -> float:
    """About what another dtype or machine does to a value."""
    if unit in _ROUNDING:
        return _ROUNDING[unit]
    is_a_count = float(value).is_integer()
    return 0 if is_a_count else _ROUNDING_RATIO * abs(value)


def as_recorded(claim: ClaimRecord) -> RecordedClaim:
    """Its result, as a baseline has it."""
    fields = {"verdict", "value", "by_item", "weights", "from_gaps", "inputs"}
    return RecordedClaim(**claim.model_dump(include=fields))


def changed_items(recorded: RecordedClaim, claim: ClaimRecord) -> str | None:
    """A sentence that names the items whose inputs are not as on record, if there are any.

    Items may have moved, or have other ids. Where either side has no digests, nothing is known.
    """
    was, now = digests_in_common(recorded, claim)
    n_was, n_now = Counter(was.values()), Counter(now.values())
    if not (was and now) or n_was == n_now:
        return None
    # One that stands where it stood is as on record, even if it has a new or a lost repeat.
    new = [i for i, its in now.items() if n_now[its] > n_was[its] and was.get(i) != its]
    gone = [i for i, its in was.items() if n_was[its] > n_now[its] and now.get(i) != its]
    by_kind = {
        "edited": [item for item in new if item in gone],
        "added": [item for item in new if item not in gone],
        "removed": [item for item in gone if item not in new],
    }
    parts = [f"{kind}: {_named(items)}" for kind, items in by_kind.items() if items]
    return f"Its items are not those on record ({'; '.join(parts)})."


def _named(items: list[str]) -> str:
    return listed([f'"{item}"' for item in items], _MOST_NAMED)


def change_from(recorded: RecordedClaim, claim: ClaimRecord) -> Change | None:
    # A snapshot claim's value is itself a distance from the baseline.
    if claim.verdict in ("not run", "passes") or claim.is_snapshot or claim.other_inputs:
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
    """The value on record, with its sign, or that end of its interval by today's method."""
    if recorded is None or recorded.value is None:
        return None
    if of in ("low", "high"):
        interval = measurement_of(_renumbered(recorded, claim), claim).interval
        scale = len(recorded.by_item) if claim.unit == "count" else 1
        return scale * interval[of == "high"] if interval else None
    return recorded.value


def _renumbered(recorded: RecordedClaim, claim: ClaimRecord) -> RecordedClaim:
    """The recorded items under the indices or ids that they have now."""
    now_at = moved(*digests_in_common(recorded, claim))
    by_item = {now_at.get(item, item): value for item, value in recorded.by_item.items()}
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
