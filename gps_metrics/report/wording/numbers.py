"""A claim's numbers as text, the same in every view: its value, its bound and its items."""

from collections.abc import Sequence
from typing import NamedTuple

from gps_metrics.figures.text import (
    at_most,
    count,
    from_to,
    marks,
    number,
    own_share,
    signed,
    unit_suffix,
    with_unit,
)
from gps_metrics.verdicts.record import Bound, ClaimRecord

_MOST_COUNTED = 6
_MOST_MEASURED = 3


def measured(claim: ClaimRecord) -> str:
    if claim.bound is None:
        return ""
    text = with_unit(claim.value, _unit_beside_bound(claim))
    text = f"{text}/{len(claim.by_item)}" if claim.unit == "count" else text
    return text + marks(_has_estimated_value(claim), claim.in_sample)


def what_is_measured(claim: ClaimRecord) -> str:
    """Its method or, for a snapshot, what its one number is. Empty if the record does not say."""
    for _, snapshot in claim.snapshots():
        if snapshot.mismatched():
            return "undefined, since its series are not those of the baseline"
        if worst := max(snapshot.cells(), key=lambda cell: abs(cell.change), default=None):
            where = f", at {snapshot.name_of(worst)}" if worst.change else ""
            return f"the largest change of any of its values from the baseline{where}"
    return claim.method


def _has_estimated_value(claim: ClaimRecord) -> bool:
    return claim.estimated and not (claim.bound and claim.bound.estimated)


def sample_size(claim: ClaimRecord) -> str:
    """How many items it rests on, and how many independent groups those are."""
    n_items, n_groups = len(claim.by_item), len(set(claim.groups))
    in_groups = f" in {count(n_groups, 'group')}" if n_groups else ""
    return count(n_items, "item") + in_groups


def interval(claim: ClaimRecord) -> str:
    return from_to(claim.interval, claim.unit)


def needs(claim: ClaimRecord) -> str:
    if claim.bound is None:
        return ""
    subject = {"value": "", "abs": "abs ", "low": "CI low ", "high": "CI high "}[claim.bound.of]
    unit = _unit_beside_bound(claim)
    within = "" if claim.bound.tolerance is None else f" +-{number(claim.bound.tolerance, unit)}"
    mark = marks(claim.bound.estimated)
    return f"{subject}{claim.bound.op} {number(claim.bound.value, unit)}{within}{mark}"


def _unit_beside_bound(claim: ClaimRecord) -> str:
    """A bound that a percentage would round to 0 is shown as a plain number,
    and so is its value.
    """
    sizes = (
        [abs(size) for size in (claim.bound.value, claim.bound.tolerance) if size]
        if claim.bound
        else []
    )
    return "number" if claim.unit == "share" and min(sizes, default=1) < 0.001 else claim.unit


def published(claim: ClaimRecord) -> str:
    return "" if claim.published is None else number(claim.published, claim.unit)


def have_published(claims: Sequence[ClaimRecord]) -> bool:
    """Whether a table of them needs a column for published figures."""
    return any(claim.published is not None for claim in claims)


def on_record(claim: ClaimRecord) -> str:
    was = claim.change.value_was if claim.change else None
    return "" if was is None else with_unit(was, claim.unit)


def change(claim: ClaimRecord) -> str:
    was = claim.change.value_was if claim.change else None
    if was is None or claim.value is None:
        return ""
    return signed(claim.value - was, claim.unit) + (
        " points" if claim.unit == "share" else unit_suffix(claim.unit)
    )


def change_interval(claim: ClaimRecord) -> str:
    return " to ".join(
        signed(end, claim.unit) for end in (claim.change and claim.change.interval) or ()
    )


def verdict(claim: ClaimRecord) -> str:
    if claim.null:
        is_untested = claim.verdict == "inconclusive" and claim.expected
        return "untested" if is_untested else f"{claim.verdict} (null)"
    return f"{claim.verdict} (known)" if claim.known else claim.verdict


def against_bound(claim: ClaimRecord, with_interval: bool = True) -> str:
    """The value, its interval and the bound, in a phrase."""
    spread = f" (95% CI {interval(claim)})" if claim.interval and with_interval else ""
    verb = "found" if _has_estimated_value(claim) else "measured"
    return f"{verb} {measured(claim)}{spread}, needs {needs(claim)}"


class ItemRow(NamedTuple):
    name: str
    value: str
    # A share of the item's own divisor, where `value` is one of the mean divisor.
    own: str
    against: bool


def item_rows(claim: ClaimRecord) -> list[ItemRow]:
    """Every item. In a count, those that count against the claim come first."""
    if claim.unit == "count":
        against = set(_counted_against(claim))
        rows = [
            ItemRow(claim.name_of(i), "yes" if counts else "no", "", i in against)
            for i, counts in claim.by_item.items()
        ]
        return sorted(rows, key=lambda row: not row.against)
    # Only a plain share has an own share.
    weights = claim.weights if claim.weights and not claim.from_gaps else [0.0] * len(claim.by_item)
    return [
        ItemRow(
            claim.name_of(item),
            with_unit(value, claim.unit),
            own_share(value, weight),
            False,
        )
        for (item, value), weight in zip(claim.by_item.items(), weights, strict=False)
    ]


def worst_items(claim: ClaimRecord) -> list[str]:
    """A line for each of the few items that count most against the claim."""
    bound = claim.bound
    if bound is None or claim.verdict == "holds":
        return []
    if claim.unit == "count":
        return at_most([claim.name_of(item) for item in _counted_against(claim)], _MOST_COUNTED)
    ranked = sorted(claim.by_item.items(), key=lambda entry: -_badness(entry[1], bound))
    return [
        f"{with_unit(value, claim.unit):>8}  {claim.name_of(item)}"
        for item, value in ranked[:_MOST_MEASURED]
    ]


def _counted_against(claim: ClaimRecord) -> list[str]:
    if claim.bound is None:
        return []
    wanted = claim.bound.op not in ("<", "<=") and claim.bound.value != 0
    return [item for item, counts in claim.by_item.items() if bool(counts) != wanted]


def _badness(value: float | None, bound: Bound) -> float:
    if value is None:
        return float("inf")
    excess = (abs(value) if bound.of == "abs" else value) - (bound.value or 0)
    return (
        -excess if bound.op in (">", ">=") else excess if bound.op in ("<", "<=") else abs(excess)
    )
