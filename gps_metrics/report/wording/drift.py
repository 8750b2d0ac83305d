"""A snapshot in words: where it left its tolerance, where it did not, and which heads lead it."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import groupby
from typing import Any, NamedTuple

from gps_metrics.data.errors import CircuitError
from gps_metrics.data.sites import Head, Site, parse_site
from gps_metrics.figures.text import (
    distance,
    number,
    signed,
    with_unit,
)
from gps_metrics.verdicts.record import ClaimRecord, ModelRecord
from gps_metrics.verdicts.snapshot import ComparedValue, Series, Snapshot, by_head

# So many leading heads are named, unless the suite has chosen some.
_UNLESS_CHOSEN = 4


def departures(snapshot: Snapshot) -> list[str]:
    """A line for each head of a grid, or for each curve, worst first."""
    old, new = snapshot.baseline or {}, snapshot.series
    lines = [
        f"{name}: {len(new.get(name, ()))} values, and {len(old.get(name, ()))} on record"
        for name in snapshot.mismatched()
    ]
    cells = sorted(snapshot.departures(), key=lambda cell: -abs(cell.change))
    if snapshot.is_grid or snapshot.is_of_single_values:
        moves = [_one_value(cell, snapshot) for cell in cells]
    else:
        names = dict.fromkeys(cell.series for cell in cells)
        moves = [_curve([c for c in cells if c.series == name], snapshot) for name in names]
    return lines + [worst + _drift_or_noise(snapshot) for worst in moves[:1]] + moves[1:]


def _drift_or_noise(snapshot: Snapshot) -> str:
    if snapshot.worst_interval is None:
        return ""
    low, high = snapshot.worst_interval
    ends = " to ".join(signed(end, snapshot.unit) for end in (low, high))
    points = " points" if snapshot.unit == "share" else ""
    reading = "it may be noise" if low <= 0 <= high else "beyond noise"
    return f" (95% CI of the change, paired: {ends}{points}, so {reading})"


def steady_curves(snapshot: Snapshot) -> str:
    """Of a snapshot that moved: the curves that did not, and those that did but peak where they
    did.
    """
    moved = {cell.series for cell in snapshot.departures()}
    compared = dict.fromkeys(cell.series for cell in snapshot.cells())
    if not moved:
        return ""
    steady = [name for name in compared if name not in moved]
    parts = [f"within tolerance: {', '.join(steady)}"] if steady else []
    for name in () if snapshot.is_of_single_values else filter(moved.__contains__, compared):
        cells = [cell for cell in snapshot.cells() if cell.series == name]
        was, now = (
            max(cells, key=lambda cell: abs(cell.recorded)),
            max(cells, key=lambda cell: abs(cell.now)),
        )
        if was == now and abs(was.recorded) > snapshot.tolerance and was.recorded * was.now > 0:
            parts.append(f"{name} still peaks at {snapshot.along(name)} {now.place}")
    return "; ".join(parts)


def _one_value(cell: ComparedValue, snapshot: Snapshot) -> str:
    name, unit = snapshot.name_of(cell), snapshot.unit
    verb = "gained" if cell.change > 0 else "lost"
    return f"{name} {verb} {distance(cell.change, unit)}: {_from_to(cell, unit)}"


def _curve(cells: list[ComparedValue], snapshot: Snapshot) -> str:
    worst, over = cells[0], snapshot.along(cells[0].series)
    sides = {
        "lower": [c.place for c in cells if c.change < 0],
        "higher": [c.place for c in cells if c.change > 0],
    }
    where = [
        f"{side} at {over}{'s' if len(places) > 1 else ''} {_runs(places)}"
        for side, places in sides.items()
        if places
    ]
    most = f"most at {worst.place}, " if len(cells) > 1 else ""
    return f"{worst.series} is {' and '.join(where)}: {most}{_from_to(worst, snapshot.unit)}"


def _from_to(cell: ComparedValue, unit: str) -> str:
    was, now = with_unit(cell.recorded, unit), with_unit(cell.now, unit)
    return f"{was} -> {now}" if was != now else f"{cell.recorded} -> {cell.now}"


def _runs(places: list[int]) -> str:
    """[3, 4, 5, 9] is "3-5, 9"."""
    runs = [
        [place for _, place in run]
        for _, run in groupby(enumerate(sorted(places)), lambda at: at[1] - at[0])
    ]
    return ", ".join(f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]) for run in runs)


class Leader(NamedTuple):
    rank: int
    head: Head
    value: str
    on_record: str
    chosen: bool


@dataclass(frozen=True)
class Ranking:
    title: str
    leaders: list[Leader]

    @property
    def line(self) -> str:
        listed = ", ".join(
            f"{leader.rank}. {leader.head} {leader.value}" for leader in self.leaders
        )
        return f"{self.title}: {listed}"


def chosen_heads(model: ModelRecord | None, grid: Snapshot) -> list[Head]:
    """The grid's heads that are among the suite's recorded choices."""
    sites = _sites_in(model.choices if model and grid.is_grid else {})
    heads = dict.fromkeys(site.at(None) for site in sites if isinstance(site, Head))
    in_grid = by_head(grid.series)
    return [head for head in heads if head in in_grid]


def _sites_in(choice: Any) -> Iterator[Site]:
    """A record has a chosen site as {"site": name}, at any depth."""
    if isinstance(choice, dict) and list(choice) == ["site"]:
        with suppress(CircuitError):  # a dict of the suite's own may have that key too
            yield parse_site(str(choice["site"]))
    elif isinstance(choice, dict | list):
        for part in choice.values() if isinstance(choice, dict) else choice:
            yield from _sites_in(part)


def rankings(model: ModelRecord | None, claims: Sequence[ClaimRecord]) -> Iterator[Ranking]:
    """For each grid, its leading heads, and any chosen ones that are not among them."""
    for claim in claims:
        for attachment, grid in claim.snapshots():
            if grid.is_grid:
                yield Ranking(attachment.title, _leaders(grid, chosen_heads(model, grid)))


def still_leading(grid: Snapshot, chosen: Sequence[Head]) -> str | None:
    """Whether the heads that led on record lead now, with both values of each."""
    if not grid.baseline or grid.mismatched():
        return None
    count, now = len(chosen) or _UNLESS_CHOSEN, _ranked(grid.series, grid)
    led = dict(list(_ranked(grid.baseline, grid).items())[:count])
    rank = {head: place for place, head in enumerate(now, start=1)}
    stayed = sum(rank[head] <= count for head in led)

    def change(head: Head) -> str:
        fell = f" (now rank {rank[head]})" if rank[head] > count else ""
        return f"{head} {number(led[head], grid.unit)} -> {number(now[head], grid.unit)}{fell}"

    verdict = (
        f"the same {stayed} heads lead"
        if stayed == len(led)
        else f"{stayed} of the {len(led)} leaders still lead"
    )
    return f"{verdict}: {', '.join(map(change, led))}"


def _leaders(grid: Snapshot, chosen: Sequence[Head]) -> list[Leader]:
    recorded = {
        head: number(value, grid.unit) for head, value in by_head(grid.baseline or {}).items()
    }
    return [
        Leader(rank, head, number(value, grid.unit), recorded.get(head, ""), head in chosen)
        for rank, (head, value) in enumerate(_ranked(grid.series, grid).items(), start=1)
        if rank <= (len(chosen) or _UNLESS_CHOSEN) or head in chosen
    ]


def _ranked(series: Series, grid: Snapshot) -> dict[Head, float]:
    """Strongest first, in the direction of the grid's largest effect on record: an ablation's are
    negative.
    """
    largest = max(by_head(grid.baseline or grid.series).values(), key=abs, default=0)
    return dict(sorted(by_head(series).items(), key=lambda entry: entry[1], reverse=largest >= 0))
