"""Where a model's baseline lies, what is in it at one moment, and how to tell a user to record
one.
"""

import hashlib
from collections.abc import Collection
from dataclasses import dataclass, field
from pathlib import Path

from gps_metrics.data.errors import CircuitError
from gps_metrics.data.files import read_json, read_toml
from gps_metrics.data.model_names import slug
from gps_metrics.verdicts.baselines.files import (
    MISSES,
    RECORD,
    BaselineFile,
    KnownMiss,
    KnownMisses,
    RecordedClaim,
)
from gps_metrics.verdicts.baselines.folders import locked_for_reading
from gps_metrics.verdicts.baselines.snapshot_files import SNAPSHOTS, SnapshotFile, snapshots_in
from gps_metrics.verdicts.baselines.upgrade import upgraded
from gps_metrics.verdicts.record import Origin, StimulusSet
from gps_metrics.verdicts.versions import METHOD_VERSION

# How to record a baseline, for messages that cannot know whose it is.
BY_ITS_OWN_MODEL = "by running its own model with --snapshot-update"


@dataclass(frozen=True)
class StoredBaseline:
    """`recorded` is None for a model that has no baseline."""

    name: str
    folder: Path
    misses: dict[str, KnownMiss]
    recorded: BaselineFile | None = None
    # For each claim that has a snapshot on record, its file; and what the files that exist hold.
    snapshot_file: dict[str, str] = field(default_factory=dict)
    snapshots: dict[str, SnapshotFile] = field(default_factory=dict)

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

    def snapshot_of(self, claim: str) -> SnapshotFile | None:
        return self.snapshots.get(self.snapshot_file.get(claim, ""))

    def has_result(self, claim: str) -> bool:
        """Whether a value or a snapshot is on record for it."""
        entry = self.claims.get(claim)
        return claim in self.snapshot_file or bool(entry and entry.value is not None)

    def apart_from(self, claims: Collection[str]) -> list[str]:
        """The other claims on record."""
        return [claim for claim in {**self.claims, **self.snapshot_file} if claim not in claims]


def read_baseline(
    folder: Path, stimuli: StimulusSet, name: str, claims: Collection[str], *, updating: bool
) -> StoredBaseline:
    """Read all of it, so that a damaged file stops the run before anything is measured.

    Lock the folder first. `claims` are the ids of those that will be looked up in it.
    """
    file = folder / RECORD
    recorded = read_json(file, BaselineFile) if file.exists() else None
    misses = read_toml(folder / MISSES, KnownMisses).misses if (folder / MISSES).exists() else {}
    if recorded is None:
        if not updating and (folder / SNAPSHOTS).exists():
            raise CircuitError(
                f"{file}: it is missing. Restore it, or record it {BY_ITS_OWN_MODEL}."
            )
        return StoredBaseline(name, folder, misses)
    if recorded.stimuli.hash != stimuli.hash:
        raise CircuitError(
            f"{file}: it was recorded before the stimuli were edited. Restore them, give the edited"
            f" set another name, or delete that file and record it anew {BY_ITS_OWN_MODEL}."
        )
    snapshots = {each: read_json(folder / each, SnapshotFile) for each in snapshots_in(folder)}
    recorded, snapshot_file = upgraded(recorded, snapshots, claims)
    return StoredBaseline(name, folder, misses, recorded, snapshot_file, snapshots)


def folder_of(root: Path, stimuli: StimulusSet, name: str) -> Path:
    return root / slug(stimuli.name) / slug(name)


def names_on_record(root: Path, stimuli: StimulusSet) -> list[str]:
    files = (root / slug(stimuli.name)).glob(f"[!.]*/{RECORD}")
    return sorted(file.parent.name.replace("--", "/") for file in files)


def why_misplaced(
    root: Path, stimuli: StimulusSet, name: str, *, root_is_named: bool
) -> str | None:
    """For a model that has no baseline: the sign, if there is one, that it is looked for in the
    wrong place.
    """
    holds_baselines = any(root.glob(f"*/*/{RECORD}")) or any(root.glob(f"*/*/{MISSES}"))
    is_empty = root.is_dir() and not any(root.glob("[!.]*"))
    if root_is_named and not (holds_baselines or is_empty):
        fact = "it holds no baselines" if root.is_dir() else "there is no such folder"
        return (
            f"{root}: {fact}. Check --circuit-baseline-dir, or record a first baseline"
            f" {BY_ITS_OWN_MODEL}."
        )
    for other in names_on_record(root, stimuli):
        if slug(other).casefold() == slug(name).casefold():
            return f'"{name}" has no baseline, but "{other}" has. Spell the model\'s name that way.'
    for file in sorted(root.glob(f"*/{slug(name)}/{RECORD}")):
        try:
            recorded = read_json(file, BaselineFile).stimuli
        except CircuitError:  # the runs that use it will say so
            continue
        if recorded.hash == stimuli.hash:
            return (
                f'{file}: it is of these very stimuli, under the name "{recorded.name}". Give the'
                f" set that name again, or rename the folder {file.parents[1]} to"
                f" {slug(stimuli.name)}."
            )
        if None in (recorded.hash, stimuli.hash):
            return (
                f'{file}: it is for the stimuli "{recorded.name}", and the suite now calls them'
                f' "{stimuli.name}". Undo that change to pytest_circuit_stimuli, or record the'
                f" baseline anew {BY_ITS_OWN_MODEL}."
            )
    return None


def digest_of_files(root: Path, stimuli: StimulusSet, name: str) -> str:
    """Equal on two machines if they have the same stimuli and the same baseline,
    or both have none.
    """
    folder = folder_of(root, stimuli, name)
    with locked_for_reading(folder):
        files = sorted(
            file
            for pattern in ("*.json", "*.toml", f"{SNAPSHOTS}/*.json")
            for file in folder.glob(pattern)
        )
        content = [
            stimuli.name,
            stimuli.hash,
            *((file.name, file.read_bytes().splitlines()) for file in files),
        ]
    return hashlib.sha256(repr(content).encode()).hexdigest()


# --snapshot-update is refused beside --circuit-baseline, so the advice depends on the other model
# that a run is `held_to`.


def how_to_record(held_to: str | None) -> str:
    """Of what this run has measured, after "record it"."""
    if held_to is None:
        return "with --snapshot-update"
    return "as this model's own baseline, with --snapshot-update in place of --circuit-baseline"


def how_to_renew(held_to: str | None) -> str:
    """Of the baseline that this run is compared with, after "record it"."""
    if held_to is None:
        return "with --snapshot-update"
    return f"by running {held_to} with --snapshot-update, and without --circuit-baseline"
