"""A snapshot's file: its values, and the items behind them, which tell drift from noise."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, SupportsFloat

from pydantic import BaseModel, FiniteFloat

from gps_metrics.data.model_names import slug
from gps_metrics.data.results.intervals import Interval
from gps_metrics.data.results.item_mean import BY_HAND
from gps_metrics.data.results.measurement import Measurement, paired_interval
from gps_metrics.data.results.sample import Labels, digest

SNAPSHOTS = "snapshots"


class SeriesItems(BaseModel):
    """For one series. Its items are sorted, so the order of a suite's pairs does not matter."""

    # A digest of which items they are.
    of: str
    # For shares, each item's denominator, scaled to a mean of 1.
    gaps: list[FiniteFloat] | None = None
    # For each place in the series, each item's value.
    values: list[list[FiniteFloat]]


class SnapshotFile(BaseModel):
    format: int = 1
    series: dict[str, list[FiniteFloat]]
    by_item: dict[str, SeriesItems] = {}


def snapshot_text(
    series: Mapping[Any, Sequence[SupportsFloat]], by_item: Mapping[str, SeriesItems] | None = None
) -> str:
    """One series a line, so that diffs are readable."""

    def in_lines(entries: Mapping[Any, Any]) -> str:
        lines = [
            f"  {json.dumps(str(name))}: {json.dumps(entry, allow_nan=False)}"
            for name, entry in entries.items()
        ]
        return "{\n" + ",\n".join(lines) + "\n}"

    values = in_lines({name: list(map(float, row)) for name, row in series.items()})
    items = {name: each.model_dump(exclude_none=True) for name, each in (by_item or {}).items()}
    of_items = f', "by_item": {in_lines(items)}' if items else ""
    return f'{{"format": 1, "series": {values}{of_items}}}\n'


def snapshot_name(claim: str) -> str:
    """The first choice for its file. Several claims may have the same."""
    return f"{SNAPSHOTS}/{slug(claim).strip('_')}.json"


def snapshots_in(folder: Path) -> list[str]:
    """The files in a baseline's folder, named from there."""
    return [f"{SNAPSHOTS}/{file.name}" for file in sorted(folder.glob(f"{SNAPSHOTS}/[!.]*.json"))]


def items_of(rows: Mapping[str, Sequence[Any]]) -> dict[str, SeriesItems]:
    """For the series that are measurements of the same items, with the same denominators."""
    by_series = {}
    for name, row in rows.items():
        if row and all(_are_alike(each, row[0]) for each in row):
            which, items = _sorted_items(row[0])
            gap_of = row[0]._weight_by_item
            by_series[name] = SeriesItems(
                of=which,
                gaps=_rounded(gap_of, items) if row[0]._weights else None,
                values=[_rounded(each.by_item, items) for each in row],
            )
    return by_series


def inputs_of(rows: Mapping[str, Sequence[Any]]) -> dict[str, str]:
    """The digests of the items behind the values. A second set of items is named by its series."""
    inputs: dict[str, str] = {}
    seen: list[Labels] = []
    for name, row in sorted(rows.items()):
        for place, value in enumerate(row):
            digests = getattr(value, "_sample", BY_HAND).digests
            if digests and digests not in seen:
                where = f" of {name}[{place}]" if seen else ""
                inputs |= {f"{item}{where}": its for item, its in digests.items()}
                seen.append(digests)
    return inputs


def interval_of_change(now: Any, recorded: SeriesItems | None, place: int) -> Interval | None:
    """Of the value now less the one on record at that place, if both are of the same items."""
    if not (recorded and _is_plain(now) and place < len(recorded.values)):
        return None
    which, items = _sorted_items(now)
    lengths = {len(items), len(recorded.values[place]), len(recorded.gaps or items)}
    if which != recorded.of or len(lengths) > 1:
        return None
    value_of = dict(zip(items, recorded.values[place], strict=True))
    gap_of = dict(zip(items, recorded.gaps or (), strict=False))
    was = replace(
        now,
        by_item={item: value_of[item] for item in now.by_item},
        _weights=tuple(gap_of[item] for item in now.by_item) if gap_of else None,
    )
    return paired_interval(now, was)


def _is_plain(value: Any) -> bool:
    """Whether it is a measurement whose items and gaps are all that its interval takes."""
    return isinstance(value, Measurement) and not value._from_gaps


def _are_alike(one: Any, other: Any) -> bool:
    return _is_plain(one) and _is_plain(other) and one._weight_by_item == other._weight_by_item


def _sorted_items(measured: Measurement) -> tuple[str, list[str]]:
    """A digest of them, and their names. One without an id goes by its content."""
    identity = {item: measured._sample.contents.get(item, str(item)) for item in measured.by_item}
    return digest(sorted(identity.values())), sorted(identity, key=identity.__getitem__)


def _rounded(by_item: Mapping[str, float], items: Sequence[str]) -> list[float]:
    """To float32's digits."""
    return [float(f"{by_item[item]:.7g}") for item in items]
