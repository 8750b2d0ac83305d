"""Numbers and lists as text, the same in every figure, message and report."""

from collections.abc import Sequence

Ends = tuple[float, float]
_PLURALS = ("logits", "bits", "nats", "layers", "heads")


def number(value: float | None, unit: str) -> str:
    """A share as a percentage, and anything else to three digits. None stands for NaN."""
    if value is None:
        return "NaN"
    if unit == "share":
        return f"{round(value * 100, 1) + 0:g}%".replace("-0%", "0%")
    return f"{value:.0f}" if 1000 <= abs(value) < 1e9 else f"{value:.3g}"


def with_unit(value: float | None, unit: str) -> str:
    """`number`, followed by the unit where it has one to give."""
    text = number(value, unit)
    return text + unit_suffix(unit, is_one=text == "1") if value is not None else text


def unit_suffix(unit: str, is_one: bool = False) -> str:
    """What follows a number of that unit, with its space."""
    if unit in ("share", "number", "count"):
        return ""
    return f" {unit.removesuffix('s') if is_one and unit in _PLURALS else unit}"


def from_to(ends: Ends | None, unit: str) -> str:
    """An interval, such as "24% to 38%"; empty if there is none."""
    return " to ".join(number(end, unit) for end in ends or ())


def with_interval(value: float | None, ends: Ends | None, unit: str) -> str:
    """`number`, followed by its 95% interval if it has one."""
    return number(value, unit) + (f" (95% CI {from_to(ends, unit)})" if ends else "")


def distance(change: float, unit: str) -> str:
    """The size of a change. A share's is in points, which cannot be taken for a relative change."""
    return with_unit(abs(change), unit).replace("%", " points")


def signed(change: float, unit: str) -> str:
    """A change with its sign, and without a unit."""
    text = number(change, unit).removesuffix("%")
    return text if text.startswith("-") or text == "0" else f"+{text}"


def own_share(share: float | None, weight: float) -> str:
    """An item's share of the mean divisor, as a share of its own: `weight` times the mean."""
    return number(share / weight, "share") if share is not None and weight > 0 else ""


def marks(estimated: bool, in_sample: bool = False) -> str:
    """What follows a value or a statement that is less than it seems."""
    return (" (estimate)" if estimated else "") + (" (in sample)" if in_sample else "")


def count(number: int, one: str, several: str = "") -> str:
    """Such as "1 claim" or "2 claims"."""
    return f"{number} {one if number == 1 else several or one + 's'}"


def at_most(entries: Sequence[str], most: int, rest: str = "") -> list[str]:
    """The first `most` entries and, if that leaves some out, "and N more", followed by `rest`."""
    n_more = len(entries) - most
    return [*entries[:most], f"and {n_more} more {rest}".strip()] if n_more > 0 else list(entries)


def listed(names: Sequence[str], most: int) -> str:
    """Such as "a, b", or "a, b and 3 more"."""
    shown = at_most(names, most)
    return " ".join([", ".join(shown[:most]), *shown[most:]])


def distinct_names(names: Sequence[str]) -> list[str]:
    """With a name numbered from its second use on, as in "mean", "mean (2)"."""
    times_seen: dict[str, int] = {}
    numbered = []
    for name in names:
        times_seen[name] = times_seen.get(name, 0) + 1
        numbered.append(name if times_seen[name] == 1 else f"{name} ({times_seen[name]})")
    return numbered


def visible(token: str) -> str:
    """Without the space before a word. Other white space would not show, and so is quoted."""
    word = token.removeprefix(" ")
    return word if not token or (word and word == word.strip()) else repr(token)
