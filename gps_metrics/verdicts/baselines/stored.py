"""What is on disk for one model and one stimulus set, read at one moment."""

from collections.abc import Collection
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

from gps_metrics.data.errors import CircuitError
from gps_metrics.data.files import read_json, read_toml
from gps_metrics.verdicts.baselines.advice import BY_ITS_OWN_MODEL
from gps_metrics.verdicts.baselines.cell_items import SeriesItems
from gps_metrics.verdicts.baselines.files import (
    MISSES,
    RECORD,
    SNAPSHOTS,
    KnownMiss,
    KnownMisses,
    Recorded,
    RecordedClaim,
    SnapshotFile,
    snapshot_name,
)
from gps_metrics.verdicts.figures import Series
from gps_metrics.verdicts.record import Origin, StimulusSet
from gps_metrics.verdicts.versions import METHOD_VERSION


@dataclass(frozen=True)
class StoredBaseline:
    """`recorded` is None for a model that has no baseline. `snapshots` go by their files' names."""

    name: str
    folder: Path
    recorded: Recorded | None
    misses: dict[str, KnownMiss]
    snapshots: dict[str, Series]
    snapshot_items: dict[str, dict[str, SeriesItems]] = field(default_factory=dict)

    @property
    def origin(self) -> Origin | None:
        return self.recorded and Origin.model_validate(
            self.recorded.model_dump(include=set(Origin.model_fields))
        )

    @property
    def other_methods(self) -> int | None:
        """The method version that measured it, unless that is today's."""
        version = self.recorded.methods if self.recorded else METHOD_VERSION
        return None if version == METHOD_VERSION else version

    def is_of_a_namesake(self, folder: Path) -> bool:
        """Whether it was recorded from another folder that has the same name, such as another run's
        `final`.
        """
        if self.recorded is None:
            return False
        both = {Path(self.recorded.source).expanduser().resolve(), folder.expanduser().resolve()}
        return len(both) == 2 and all(each.is_dir() and each.name == self.name for each in both)

    @property
    def claims(self) -> dict[str, RecordedClaim]:
        return self.recorded.claims if self.recorded else {}

    def snapshot_file(self, claim: str) -> str | None:
        """The one that its entry names. In an older baseline, the one that is named after it."""
        entry = self.claims.get(claim)
        if entry and (entry.snapshot or entry.file):
            return entry.snapshot
        return snapshot_name(claim) if snapshot_name(claim) in self._unlisted_snapshots else None

    def has_result(self, claim: str) -> bool:
        """Whether a value or a snapshot is on record for it."""
        entry = self.claims.get(claim)
        return bool(self.snapshot_file(claim) or (entry and entry.value is not None))

    def apart_from(self, claims: Collection[str]) -> list[str]:
        """The ids of the other claims on record, and the files of other snapshots that lack one."""
        own_files = set(map(snapshot_name, claims))
        other_files = [file for file in self._unlisted_snapshots if file not in own_files]
        return [claim for claim in self.claims if claim not in claims] + other_files

    @cached_property
    def _unlisted_snapshots(self) -> list[str]:
        listed = {entry.snapshot for entry in self.claims.values()}
        return [file for file in self.snapshots if file not in listed]


def read_baseline(
    folder: Path, stimuli: StimulusSet, name: str, *, updating: bool
) -> StoredBaseline:
    """Read all of it, so that a damaged file stops the run before anything is measured.

    Lock the folder first.
    """
    file = folder / RECORD
    recorded = read_json(file, Recorded) if file.exists() else None
    misses = read_toml(folder / MISSES, KnownMisses).misses if (folder / MISSES).exists() else {}
    if recorded is None and not updating and (folder / SNAPSHOTS).exists():
        raise CircuitError(f"{file}: it is missing. Restore it, or record it {BY_ITS_OWN_MODEL}.")
    if recorded and recorded.stimuli.hash != stimuli.hash:
        raise CircuitError(
            f"{file}: it was recorded before the stimuli were edited. Restore them, give the edited"
            f" set another name, or delete that file and record it anew {BY_ITS_OWN_MODEL}."
        )
    names = snapshot_files(folder) if recorded else []
    files = {each: read_json(folder / each, SnapshotFile) for each in names}
    snapshots = {each: content.series for each, content in files.items()}
    items = {each: content.by_item for each, content in files.items()}
    return StoredBaseline(name, folder, recorded, misses, snapshots, items)


def snapshot_files(folder: Path) -> list[str]:
    return [f"{SNAPSHOTS}/{file.name}" for file in sorted(folder.glob(f"{SNAPSHOTS}/[!.]*.json"))]
