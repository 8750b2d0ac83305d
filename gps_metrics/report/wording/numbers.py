"""A claim's numbers as text, the same in every view."""

from gps_metrics.verdicts.record import ClaimRecord

_PLURALS = ("logits", "bits", "layers", "heads")


def number(value: float | None, unit: str) -> str:
    if value is None:
        return "NaN"
    if unit == "share":
        return f"{round(value * 100, 1) + 0:g}%".replace("-0%", "0%")
    return f"{value:.0f}" if 1000 <= abs(value) < 1e9 else f"{value:.3g}"


def with_unit(value: float | None, unit: str) -> str:
    """`number`, followed by the unit where it has one to give."""
    text = number(value, unit)
    return text + _suffix(unit, is_one=text == "1") if value is not None else text


def with_interval(value: float | None, ends: tuple[float, float] | None, unit: str) -> str:
    """`number`, followed by its 95% interval if it has one."""
    spread = " to ".join(number(end, unit) for end in ends or ())
    return number(value, unit) + (f" (95% CI {spread})" if spread else "")


def _suffix(unit: str, is_one: bool = False) -> str:
    if unit in ("share", "number", "count"):
        return ""
    return f" {unit.removesuffix('s') if is_one and unit in _PLURALS else unit}"


def distance(change: float, unit: str) -> str:
    """The size of a change. A share's is in points, which cannot be taken for a relative change."""
    return with_unit(abs(change), unit).replace("%", " points")


def signed(change: float, unit: str) -> str:
    text = number(change, unit).removesuffix("%")
    return text if text.startswith("-") or text == "0" else f"+{text}"


def own_share(share: float | None, weight: float) -> str:
    """An item's share of the mean divisor, as a share of its own,
    which is `weight` times the mean.
    """
    return number(share / weight, "share") if share is not None and weight > 0 else ""


def measured(claim: ClaimRecord) -> str:
    if claim.bound is None:
        return ""
    text = with_unit(claim.value, _unit_beside_bound(claim))
    text = f"{text}/{len(claim.by_item)}" if claim.unit == "count" else text
    return text + marks(_has_estimated_value(claim), claim.in_sample)


def marks(estimated: bool, in_sample: bool) -> str:
    """What follows a value or a statement that is less than it seems."""
    return (" (estimate)" if estimated else "") + (" (in sample)" if in_sample else "")


def _has_estimated_value(claim: ClaimRecord) -> bool:
    return claim.estimated and not (claim.bound and claim.bound.estimated)


def sample_size(claim: ClaimRecord) -> str:
    """How many items it rests on, and how many independent groups those are."""
    n_items, n_groups = len(claim.by_item), len(set(claim.groups))
    in_groups = f" in {n_groups} group{'s' * (n_groups != 1)}" if n_groups else ""
    return f"{n_items} item{'s' * (n_items != 1)}{in_groups}"


def interval(claim: ClaimRecord) -> str:
    return " to ".join(number(end, claim.unit) for end in claim.interval or ())


def needs(claim: ClaimRecord) -> str:
    if claim.bound is None:
        return ""
    subject = {"value": "", "abs": "abs ", "low": "CI low ", "high": "CI high "}[claim.bound.of]
    unit = _unit_beside_bound(claim)
    within = "" if claim.bound.tolerance is None else f" +-{number(claim.bound.tolerance, unit)}"
    mark = " (estimate)" * claim.bound.estimated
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


def on_record(claim: ClaimRecord) -> str:
    was = claim.change.value_was if claim.change else None
    return "" if was is None else with_unit(was, claim.unit)


def change(claim: ClaimRecord) -> str:
    was = claim.change.value_was if claim.change else None
    if was is None or claim.value is None:
        return ""
    return signed(claim.value - was, claim.unit) + (
        " points" if claim.unit == "share" else _suffix(claim.unit)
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
