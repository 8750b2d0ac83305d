"""Curves and grids as syrupy snapshots, compared within a tolerance."""

import json
import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, SupportsFloat

from pydantic import BaseModel
from syrupy.data import SnapshotCollections
from syrupy.extensions.single_file import SingleFileSnapshotExtension, WriteMode

from gps_metrics.data.errors import CircuitError
from gps_metrics.data.files import read_json
from gps_metrics.data.record import Attachment
from gps_metrics.plugin.claims import Claim

Series = dict[str, list[float]]


class SnapshotFile(BaseModel):
    format: int = 1
    series: Series


def _as_text(series: Mapping[Any, Sequence[SupportsFloat]]) -> str:
    """One series a line, so that diffs are readable."""
    lines = [
        f"  {json.dumps(str(name))}: {json.dumps([round(float(v), 5) for v in values], allow_nan=False)}"
        for name, values in series.items()
    ]
    return '{"format": 1, "series": {\n' + ",\n".join(lines) + "\n}}\n"


def _deviations(new: Series, old: Series) -> list[tuple[float, str]]:
    """Every cell's distance from the baseline with a line that describes it, worst first."""
    found = []
    for name in {**old, **new}:
        now, then = new.get(name), old.get(name)
        if now is None or then is None or len(now) != len(then):
            found.append((math.inf, f"{name}: {len(now or ())} values, and {len(then or ())} on record"))
        else:
            cells = enumerate(zip(now, then, strict=True))
            found += [(abs(a - b), f"{name}[{i}]: {a:.3f}, and {b:.3f} on record") for i, (a, b) in cells]
    return sorted(found, reverse=True)


def extension_for(
    claim: Claim, path: Path, *, tolerance: float, unit: str, updating: bool, fresh: bool
) -> type[SingleFileSnapshotExtension]:
    """An extension that reports to `claim`. `fresh` ignores the file, which belongs to no valid baseline."""
    recorded = read_json(path, SnapshotFile).series if path.exists() and not fresh else None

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
            return _as_text(recorded or {})

        def serialize(self, data: Any, **_: Any) -> str:
            try:
                if data:
                    return _as_text(data)
            except (AttributeError, TypeError, ValueError):
                pass
            raise CircuitError("A snapshot maps names to lists of finite numbers. Pass such a dict.")

        def matches(self, *, serialized_data: Any, snapshot_data: Any) -> bool:
            claim._require_first()
            series = json.loads(serialized_data)["series"]
            data = {"series": series, "baseline": recorded, "tolerance": tolerance}
            claim._record.attachments.append(Attachment(title=claim._record.id, kind="snapshot", data=data))
            deviations = _deviations(series, recorded or {})
            largest = max((distance for distance, _ in deviations), default=0.0)
            if updating and largest > tolerance:
                return False
            if recorded is None:
                claim.explain(f"The baseline has no snapshot {path.name}.")
            else:
                for line in [line for distance, line in deviations if distance > tolerance][:8]:
                    claim.explain(line)
            if largest > tolerance:
                claim.explain("If this is as it should be, record it with --snapshot-update.")
            return claim(largest, unit=unit) <= tolerance

        @classmethod
        def write_snapshot(cls, *, snapshots: Any, **_: Any) -> None:
            # The text travels with the claim, and is written when the whole run has finished.
            ((claim._new_snapshot, _location, _index),) = snapshots

    return WithinTolerance
