"""A baseline's files: what they hold, where they are, and how they are replaced."""

import hashlib
import json
import shutil
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, SupportsFloat

from pydantic import BaseModel, ConfigDict, Field, FiniteFloat, field_validator

from gps_metrics.data.errors import CircuitError
from gps_metrics.data.model_names import slug
from gps_metrics.data.record import Origin, StimulusSet, Verdict
from gps_metrics.data.sites import Site, parse_site

RECORD, MISSES, SNAPSHOTS = "baseline.json", "known_misses.toml", "snapshots"


class RecordedClaim(BaseModel):
    verdict: Verdict
    value: FiniteFloat | None = None
    by_item: dict[str, FiniteFloat | None] = {}
    weights: list[FiniteFloat] | None = Field(default=None, exclude_if=lambda weights: weights is None)


class Recorded(Origin):
    """`baseline.json`, which `--snapshot-update` writes."""

    format: int = 1
    name: str | None = None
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

    def covers(self, value: float | None) -> bool:
        # The slack keeps 0.33 within 0.30 +- 0.03 in binary floating point.
        return value is not None and abs(value - self.value) <= self.tolerance + 1e-12


class KnownMisses(BaseModel):
    """`known_misses.toml`, which only people write."""

    model_config = ConfigDict(extra="forbid")
    format: int = 1
    misses: dict[str, KnownMiss] = {}


class SnapshotFile(BaseModel):
    format: int = 1
    series: dict[str, list[FiniteFloat]]


def snapshot_text(series: Mapping[Any, Sequence[SupportsFloat]]) -> str:
    """One series a line, so that diffs are readable."""
    lines = [
        f"  {json.dumps(str(name))}: {json.dumps([float(v) for v in values], allow_nan=False)}"
        for name, values in series.items()
    ]
    return '{"format": 1, "series": {\n' + ",\n".join(lines) + "\n}}\n"


def to_plain(choice: Any) -> Any:
    """A choice as JSON types; a site becomes {"site": name}."""

    def encode(value: Any) -> Any:
        if isinstance(value, Site):
            return {"site": str(value)}
        if isinstance(value, range):
            return list(value)
        raise CircuitError(f"A baseline cannot keep {value!r}. Choose sites, numbers, text, lists or dicts.")

    return json.loads(json.dumps(choice, default=encode))


def from_plain(plain: Any) -> Any:
    def decode(entry: dict[str, Any]) -> Any:
        return parse_site(str(entry["site"])) if list(entry) == ["site"] else entry

    return json.loads(json.dumps(plain), object_hook=decode)


def folder_of(root: Path, stimuli: StimulusSet, name: str) -> Path:
    """The baseline's folder, put back first if an update was killed while it was set aside."""
    folder = root / slug(stimuli.name) / slug(name)
    if not folder.exists() and _beside(folder, "old").exists():
        with suppress(FileNotFoundError):  # another worker was quicker
            _beside(folder, "old").rename(folder.resolve())
    return folder


def snapshot_name(claim: str) -> str:
    return f"{SNAPSHOTS}/{slug(claim).strip('_')}.json"


def names_on_record(root: Path, stimuli: StimulusSet) -> list[str]:
    files = (root / slug(stimuli.name)).glob(f"[!.]*/{RECORD}")
    return sorted(file.parent.name.replace("--", "/") for file in files)


def fingerprint(root: Path, stimuli: StimulusSet, name: str) -> str:
    """Equal on two machines if they have the same stimuli and the same baseline, or both have none."""
    folder = folder_of(root, stimuli, name)
    files = sorted(file for pattern in ("*.json", "*.toml", f"{SNAPSHOTS}/*.json") for file in folder.glob(pattern))
    content = [stimuli.name, stimuli.hash, *((file.name, file.read_bytes().splitlines()) for file in files)]
    return hashlib.sha256(repr(content).encode()).hexdigest()


def change_together(folder: Path, files: Mapping[str, str | None]) -> None:
    """Write these files, and delete those that map to None. An interruption leaves all changed or none."""
    folder = folder.resolve()
    draft, aside = _beside(folder, "new"), _beside(folder, "old")
    try:
        for leftover in (draft, aside):
            shutil.rmtree(leftover, ignore_errors=True)
        folder.mkdir(parents=True, exist_ok=True)
        shutil.copytree(folder, draft, symlinks=True)
        for name, text in files.items():
            (draft / name).unlink(missing_ok=True)
            if text is not None:
                (draft / name).parent.mkdir(exist_ok=True)
                (draft / name).write_text(text, encoding="utf-8")
        folder.rename(aside)
        draft.rename(folder)
    except OSError as error:
        raise CircuitError(f"{folder}: not updated ({error.strerror}). Mend that, and update again.") from None
    finally:
        if aside.exists() and not folder.exists():
            aside.rename(folder)
        for leftover in (draft, aside):
            shutil.rmtree(leftover, ignore_errors=True)


def _beside(folder: Path, role: str) -> Path:
    real = folder.resolve()
    return real.with_name(f".{real.name}.{role}")
