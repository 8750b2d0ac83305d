"""`circuit_snapshot`: curves and grids, held to the baseline's within a tolerance."""

import json
import math
from collections.abc import Mapping, Set
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pytest

from gps_metrics.data.errors import CircuitError, Inconclusive
from gps_metrics.data.results.divergences import OWN_REFERENCE
from gps_metrics.data.results.measurement import marked
from gps_metrics.plugin.baselines import Baselines
from gps_metrics.plugin.claim_state import ClaimState
from gps_metrics.plugin.claims import Claim
from gps_metrics.plugin.options import Settings
from gps_metrics.report.wording.drift import departures
from gps_metrics.verdicts.baselines.in_use import BaselineInUse
from gps_metrics.verdicts.baselines.snapshot_files import (
    inputs_of,
    interval_of_change,
    items_of,
    snapshot_name,
    snapshot_text,
)
from gps_metrics.verdicts.baselines.stored import how_to_record, how_to_renew
from gps_metrics.verdicts.record import Attachment
from gps_metrics.verdicts.snapshot import Series, Snapshot, as_series

_MOST_LINES = 8
_FEWEST_DECIMALS = 5  # that a stored snapshot may have


class Incomparable(pytest.skip.Exception):  # type: ignore[name-defined]
    """There is no snapshot to compare with, for a reason that is no fault."""


@dataclass(eq=False)
class ExpectedSnapshot:
    """What `circuit_snapshot()` gives."""

    state: ClaimState
    settings: Settings
    in_use: BaselineInUse
    # Its series are filled in on comparison, and so is its unit unless one was given.
    template: Snapshot
    title: str
    caption: str

    def __eq__(self, data: object) -> bool:
        self.state.require_first_comparison()
        record, (series, rows) = self.state.record, _read(data)
        if self.state.is_rerun:
            self.state.measured = rows
            return True
        values = [value for row in rows.values() for value in row]
        record.estimated = any(getattr(each, "estimated", False) for each in values)
        record.inputs = inputs_of(rows)
        obstacle = self._obstacle()
        snapshot = self._beside_the_record(series, rows, is_comparable=obstacle is None)
        title = marked(self.title, values)
        record.attachments.append(
            Attachment(
                title=title, kind="snapshot", data=snapshot.model_dump(), caption=self.caption
            )
        )
        if self.settings.updating:
            # Even within tolerance, so that a baseline is all of one model. The text travels with
            # the claim, and is written when the whole run has finished.
            self.state.new_snapshot = snapshot_text(series, items_of(rows))
            return True
        if obstacle:
            raise obstacle
        file = self.in_use.stored.snapshot_file.get(record.id) or snapshot_name(record.id)
        record.details += _explanation(snapshot, file, self.settings.baselines.held_to)
        claim = Claim(self.state)
        return claim(_largest_change(snapshot), unit=snapshot.unit) <= snapshot.tolerance

    def _beside_the_record(
        self, series: Series, rows: Mapping[str, list[Any]], is_comparable: bool
    ) -> Snapshot:
        stored = self.in_use.stored.snapshot_of(self.state.record.id) if is_comparable else None
        # Plain numbers are shares.
        units = {getattr(value, "unit", "share") for row in rows.values() for value in row}
        unit = self.template.unit or (units.pop() if len(units) == 1 else "number")
        snapshot = self.template.model_copy(
            update={"series": series, "baseline": stored and stored.series, "unit": unit}
        )
        if stored and (worst := snapshot.worst_departure()):
            now = rows[worst.series][worst.place]
            on_record = stored.by_item.get(worst.series)
            snapshot.worst_interval = interval_of_change(now, on_record, worst.place)
        return snapshot

    def _obstacle(self) -> Incomparable | Inconclusive | CircuitError | None:
        """Why the series can only be drawn. That is red, unless it is `Incomparable`."""
        settings, in_use, record = self.settings, self.in_use, self.state.record
        held_to = settings.baselines.held_to
        if in_use.misplaced:  # which could hide drift
            return CircuitError(in_use.misplaced)
        needs_no_record = record.if_recorded or settings.null
        if in_use.other_shape:
            fact = "The baseline is of another shape, so its layers and heads are not this model's."
            if needs_no_record or held_to:
                return Incomparable(fact)
            return CircuitError(f"{fact} Record this one with --snapshot-update.")
        if not in_use.stored.recorded:
            fact = _no_baseline(settings.baselines)
            return Incomparable(fact) if needs_no_record else CircuitError(fact)
        if self.state.is_own_reference:
            return Incomparable(OWN_REFERENCE)
        if other_inputs := in_use.other_inputs(record):
            return Inconclusive(
                f"{other_inputs} So a difference would say nothing of the model. Restore the"
                f" inputs, or record the baseline anew {how_to_renew(held_to)}."
            )
        return None

    def __repr__(self) -> str:
        return f"circuit_snapshot({self.template.tolerance})"


def _no_baseline(baselines: Baselines) -> str:
    if baselines.held_to:
        return f"There is no snapshot yet. Record one {how_to_renew(baselines.held_to)}."
    reason = "The model has no baseline to compare with. Record one with --snapshot-update."
    if others := baselines.names_on_record():
        reason += f" To compare it with another model, pass --circuit-baseline={others[0]}."
    return reason


def _read(data: Any) -> tuple[Series, dict[str, list[Any]]]:
    """The series as they would be stored, and with their values as they were given."""
    try:
        rows = {str(name): _in_order(name, row) for name, row in as_series(data).items()}
        series = json.loads(snapshot_text(rows))["series"]
    except CircuitError:
        raise
    except (AttributeError, TypeError, ValueError):
        series = None
    if not (series and any(series.values())):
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


def _explanation(snapshot: Snapshot, file: str, held_to: str | None) -> list[str]:
    """The lines that say how it differs from the baseline, if it does."""
    if snapshot.baseline is None:
        lines = [f"The baseline has no snapshot {Path(file).name}."]
    else:
        lines = departures(snapshot)[:_MOST_LINES]
    if not lines:
        return []
    if snapshot.tolerance < 10**-_FEWEST_DECIMALS:
        lines.append(
            f"A snapshot file with only {_FEWEST_DECIMALS} decimals is too coarse for this"
            " tolerance."
        )
    return [*lines, f"If this is as it should be, record it {how_to_record(held_to)}."]


def _largest_change(snapshot: Snapshot) -> float:
    if snapshot.baseline is None or snapshot.mismatched():
        return math.inf
    return max((abs(cell.change) for cell in snapshot.cells()), default=0.0)
