"""A baseline's files: what they hold, and where they are."""

import hashlib
import json
import operator
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, SupportsFloat

from pydantic import BaseModel, ConfigDict, Field, FiniteFloat, field_validator

from gps_metrics.data.direction_files import StoredDirection
from gps_metrics.data.directions import Direction
from gps_metrics.data.errors import CircuitError
from gps_metrics.data.files import read_json
from gps_metrics.data.model_names import slug
from gps_metrics.data.results.circuit_files import StoredCircuit
from gps_metrics.data.results.circuits import Circuit
from gps_metrics.data.results.measurement import difference_of
from gps_metrics.data.sites import InSite, Site, parse_site
from gps_metrics.verdicts.baselines.advice import BY_ITS_OWN_MODEL
from gps_metrics.verdicts.baselines.cell_items import SeriesItems
from gps_metrics.verdicts.baselines.folders import locked_for_reading
from gps_metrics.verdicts.record import Origin, StimulusSet, Verdict

RECORD, MISSES, SNAPSHOTS = "baseline.json", "known_misses.toml", "snapshots"
# Not plain "circuit", which may be a key in a suite's own choice.
_CIRCUIT, _DIRECTION = "gps_metrics.Circuit", "gps_metrics.Direction"


class RecordedClaim(BaseModel):
    """Its fields are a `ClaimRecord`'s. Older baselines lack `file`, `snapshot` and `inputs`."""

    verdict: Verdict
    # Of its test, from the project's root.
    file: str | None = Field(default=None, exclude_if=operator.not_)
    # Its snapshot's file, if it has one in place of a value.
    snapshot: str | None = Field(
        default=None, pattern=rf"^{SNAPSHOTS}/[^/\\]+\.json$", exclude_if=operator.not_
    )
    value: FiniteFloat | None = None
    missed_bound: FiniteFloat | None = Field(default=None, exclude_if=lambda bound: bound is None)
    by_item: dict[str, FiniteFloat | None] = {}
    weights: list[FiniteFloat] | None = Field(
        default=None, exclude_if=lambda weights: weights is None
    )
    from_gaps: list[FiniteFloat] | None = Field(default=None, exclude_if=operator.not_)
    inputs: dict[str, str] = Field(default={}, exclude_if=operator.not_)
    # Only older baselines have these, in place of `inputs`.
    contents: dict[str, str] = Field(default={}, exclude_if=operator.not_)
    # Why it is inconclusive.
    reason: str | None = Field(default=None, exclude_if=operator.not_)

    @field_validator("reason")
    @classmethod
    def _in_todays_words(cls, reason: str | None) -> str | None:
        """A reason is matched by its words, and one that quotes a difference had others."""
        twice = re.compile(r"\((.+)\) minus \(\1\)")
        return reason and twice.sub(lambda found: difference_of(found[1], found[1]), reason)


class Recorded(Origin):
    """`baseline.json`, which `--snapshot-update` writes."""

    format: int = 1
    # The `METHOD_VERSION` that measured it, or its oldest part.
    methods: int = 1
    name: str | None = None
    # The suite's, at the last update.
    commit: str | None = Field(default=None, exclude_if=operator.not_)
    stimuli: StimulusSet
    choices: dict[str, Any] = Field(default_factory=dict)
    claims: dict[str, RecordedClaim] = Field(default_factory=dict)

    @field_validator("choices")
    @classmethod
    def _readable(cls, choices: dict[str, Any]) -> dict[str, Any]:
        for choice in choices.values():
            from_plain(choice)
        return choices


class KnownMiss(BaseModel):
    model_config = ConfigDict(extra="forbid", allow_inf_nan=False)
    value: float
    tolerance: float = Field(ge=0)
    reason: str = Field(min_length=1)


class KnownMisses(BaseModel):
    """`known_misses.toml`, which only people write."""

    model_config = ConfigDict(extra="forbid")
    format: int = 1
    misses: dict[str, KnownMiss] = {}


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


def to_plain(choice: Any) -> Any:
    """A choice as JSON types; a circuit or a direction as in its file, a site as {"site": name}."""

    def encode(value: Any) -> Any:
        if isinstance(value, Circuit):
            return {_CIRCUIT: value._stored().model_dump(mode="json")}
        if isinstance(value, Direction):
            return {_DIRECTION: value._stored().model_dump(mode="json")}
        if isinstance(value, Site) and not isinstance(value, InSite):
            return {"site": str(value)}
        if isinstance(value, range):
            return list(value)
        raise CircuitError(
            f"A baseline cannot keep {value!r}. Choose circuits, directions, sites, numbers, "
            "text, lists or dicts; of an SAE's features, keep their numbers."
        )

    return json.loads(json.dumps(choice, default=encode))


def from_plain(plain: Any) -> Any:
    def decode(entry: dict[str, Any]) -> Any:
        if list(entry) == [_CIRCUIT]:
            return Circuit._from_stored(StoredCircuit.model_validate(entry[_CIRCUIT]))
        if list(entry) == [_DIRECTION]:
            return Direction._from_stored(StoredDirection.model_validate(entry[_DIRECTION]))
        return parse_site(str(entry["site"])) if list(entry) == ["site"] else entry

    return json.loads(json.dumps(plain), object_hook=decode)


def folder_of(root: Path, stimuli: StimulusSet, name: str) -> Path:
    return root / slug(stimuli.name) / slug(name)


def snapshot_name(claim: str) -> str:
    """The first choice for its file. Several claims may have the same."""
    return f"{SNAPSHOTS}/{slug(claim).strip('_')}.json"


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
            recorded = read_json(file, Recorded).stimuli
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


def fingerprint(root: Path, stimuli: StimulusSet, name: str) -> str:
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
