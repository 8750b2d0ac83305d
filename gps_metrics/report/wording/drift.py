"""Where a snapshot left its tolerance, and where it did not, in words."""

from itertools import groupby

from gps_metrics.report.wording import numbers
from gps_metrics.verdicts.figures import Cell, Snapshot
from gps_metrics.verdicts.record import Attachment, ClaimRecord


def snapshots_of(claim: ClaimRecord) -> list[tuple[Attachment, Snapshot]]:
    """One that gives no unit has its claim's."""
    unit = {"unit": claim.unit} if claim.bound else {}
    return [
        (each, Snapshot(**unit | each.data))
        for each in claim.attachments
        if each.kind == "snapshot"
    ]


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
    ends = " to ".join(numbers.signed(end, snapshot.unit) for end in (low, high))
    points = " points" * (snapshot.unit == "share")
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


def head_name(cell: Cell) -> str:
    return f"{cell.series}H{cell.place}"


def cell_name(cell: Cell, snapshot: Snapshot) -> str:
    if snapshot.is_grid:
        return head_name(cell)
    place = f", {snapshot.along(cell.series)} {cell.place}"
    return cell.series + place * (not snapshot.is_of_single_values)


def _one_value(cell: Cell, snapshot: Snapshot) -> str:
    name, unit = cell_name(cell, snapshot), snapshot.unit
    verb = "gained" if cell.change > 0 else "lost"
    return f"{name} {verb} {numbers.distance(cell.change, unit)}: {_from_to(cell, unit)}"


def _curve(cells: list[Cell], snapshot: Snapshot) -> str:
    worst, over = cells[0], snapshot.along(cells[0].series)
    sides = {
        "lower": [c.place for c in cells if c.change < 0],
        "higher": [c.place for c in cells if c.change > 0],
    }
    where = [
        f"{side} at {over}{'s' * (len(places) > 1)} {_runs(places)}"
        for side, places in sides.items()
        if places
    ]
    most = f"most at {worst.place}, " if len(cells) > 1 else ""
    return f"{worst.series} is {' and '.join(where)}: {most}{_from_to(worst, snapshot.unit)}"


def _from_to(cell: Cell, unit: str) -> str:
    was, now = numbers.with_unit(cell.recorded, unit), numbers.with_unit(cell.now, unit)
    return f"{was} -> {now}" if was != now else f"{cell.recorded} -> {cell.now}"


def _runs(places: list[int]) -> str:
    """[3, 4, 5, 9] is "3-5, 9"."""
    runs = [
        [place for _, place in run]
        for _, run in groupby(enumerate(sorted(places)), lambda at: at[1] - at[0])
    ]
    return ", ".join(f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]) for run in runs)
