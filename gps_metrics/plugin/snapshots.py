"""Curves and grids as syrupy snapshots, compared within a tolerance."""

import json
import math
from collections.abc import Mapping, Set
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import pytest
from syrupy.assertion import SnapshotAssertion
from syrupy.data import SnapshotCollections
from syrupy.extensions.single_file import SingleFileSnapshotExtension, WriteMode

from gps_metrics.data.errors import CircuitError
from gps_metrics.plugin.claims import Claim, ClaimState
from gps_metrics.report.wording.drift import departures
from gps_metrics.verdicts.baselines.cell_items import SeriesItems, interval_of_change, items_of
from gps_metrics.verdicts.baselines.files import snapshot_text
from gps_metrics.verdicts.figures import Series, Snapshot, as_series, marked
from gps_metrics.verdicts.record import Attachment

_MOST_LINES = 8
_FEWEST_DECIMALS = 5  # that a stored snapshot may have


class Incomparable(pytest.skip.Exception):  # type: ignore[name-defined]
    """There is no snapshot to compare with, for a reason that is no fault."""


@dataclass(eq=False)
class Expected:
    """What `circuit_snapshot()` gives. `obstacle` is raised if the series can only be drawn."""

    state: ClaimState
    assertion: SnapshotAssertion
    path: Path
    title: str
    caption: str
    # Its series are filled in on comparison, and so is its unit unless one was given.
    template: Snapshot
    updating: bool
    obstacle: Incomparable | CircuitError | None
    how_to_record: str
    recorded_items: Mapping[str, SeriesItems] = field(default_factory=dict)

    def __eq__(self, data: object) -> bool:
        self.state.require_first_comparison()
        series, rows = _read(data)
        if self.state.is_rerun:
            self.state.measured = rows
            return True
        values = [value for row in rows.values() for value in row]
        units = {getattr(value, "unit", "share") for value in values}  # plain numbers are shares
        unit = units.pop() if len(units) == 1 else "number"
        self.state.record.estimated = any(getattr(each, "estimated", False) for each in values)
        snapshot = self.template.model_copy(
            update={"series": series, "unit": self.template.unit or unit}
        )
        if worst := snapshot.worst_departure():
            now, on_record = rows[worst.series][worst.place], self.recorded_items.get(worst.series)
            snapshot.worst_interval = interval_of_change(now, on_record, worst.place)
        drawn = Attachment(
            title=marked(self.title, values),
            kind="snapshot",
            data=snapshot.model_dump(),
            caption=self.caption,
        )
        self.state.record.attachments.append(drawn)
        if self.obstacle and not self.updating:
            raise self.obstacle
        by_item = items_of(rows) if self.updating else {}
        return series == self.assertion.use_extension(_extension(self, snapshot, by_item))

    def __repr__(self) -> str:
        return f"circuit_snapshot({self.template.tolerance})"


def _read(data: Any) -> tuple[Series, dict[str, list[Any]]]:
    """The series as they would be stored, and with their values as they were given."""
    try:
        rows = {str(name): _in_order(name, row) for name, row in as_series(data).items()}
        series = json.loads(snapshot_text(rows))["series"]
    except CircuitError:
        raise
    except (AttributeError, TypeError, ValueError):
        series = None
    if not series:
        raise CircuitError(
            "A snapshot maps names to finite numbers, or to lists of them. Pass such a dict, or a"
            " sweep."
        )
    return series, rows


def _in_order(name: object, row: Any) -> list[Any]:
    """A dict would give its keys, and text its characters, which no model changes."""
    if isinstance(row, Mapping | Set | str) or hasattr(row, "columns"):
        raise CircuitError(
            f'The snapshot\'s "{name}" is a {type(row).__name__}. Give a list of numbers there, or'
            " make {name: number} the whole snapshot."
        )
    return list(row)


def _extension(
    expected: Expected, snapshot: Snapshot, by_item: Mapping[str, SeriesItems]
) -> type[SingleFileSnapshotExtension]:
    state, path = expected.state, expected.path

    class WithinTolerance(SingleFileSnapshotExtension):
        _write_mode = WriteMode.TEXT
        file_extension = "json"

        @classmethod
        def get_location(cls, **_: Any) -> str:
            return str(path)

        def discover_snapshots(self, **_: Any) -> SnapshotCollections:
            # syrupy deletes what it discovers and sees unused, which -k would turn into data loss.
            return SnapshotCollections()

        def read_snapshot(self, **_: Any) -> str:
            return snapshot_text(snapshot.baseline or {})

        def serialize(self, data: Any, **_: Any) -> str:
            return snapshot_text(data, by_item)

        def matches(self, **_: Any) -> bool:
            # An update rewrites it even within tolerance, so that a baseline is all of one model.
            return not expected.updating and _is_within_tolerance(
                Claim(state), snapshot, path, expected.how_to_record
            )

        @classmethod
        def write_snapshot(cls, *, snapshots: Any, **_: Any) -> None:
            # The text travels with the claim, and is written when the whole run has finished.
            ((state.new_snapshot, _location, _index),) = snapshots

    return WithinTolerance


def _is_within_tolerance(claim: Claim, snapshot: Snapshot, path: Path, how_to_record: str) -> bool:
    missing = snapshot.baseline is None
    lines = [f"The baseline has no snapshot {path.name}."] if missing else departures(snapshot)
    for line in lines[:_MOST_LINES]:
        claim.explain(line)
    if lines and snapshot.tolerance < 10**-_FEWEST_DECIMALS:
        claim.explain(
            f"A snapshot file with only {_FEWEST_DECIMALS} decimals is too coarse for this"
            " tolerance."
        )
    if lines:
        claim.explain(f"If this is as it should be, record it {how_to_record}.")
    largest = max((abs(cell.change) for cell in snapshot.cells()), default=0.0)
    return (
        claim(math.inf if missing or snapshot.mismatched() else largest, unit=snapshot.unit)
        <= snapshot.tolerance
    )
