"""What `baseline.json` and `known_misses.toml` hold."""

import json
import operator
from typing import Any

from pydantic import BaseModel, ConfigDict, Field, FiniteFloat, field_validator

from gps_metrics.data.directions import Direction, StoredDirection
from gps_metrics.data.errors import CircuitError
from gps_metrics.data.results.circuits import Circuit, StoredCircuit
from gps_metrics.data.sites import InSite, Site, parse_site
from gps_metrics.verdicts.baselines.snapshot_files import SNAPSHOTS
from gps_metrics.verdicts.record import Origin, StimulusSet, Verdict

RECORD, MISSES = "baseline.json", "known_misses.toml"
# Not plain "circuit", which may be a key in a suite's own choice.
_CIRCUIT, _DIRECTION = "gps_metrics.Circuit", "gps_metrics.Direction"


class RecordedClaim(BaseModel):
    """Its fields are a `ClaimRecord`'s."""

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
    # What older baselines have in place of `inputs`. Only `upgrade.py` reads it.
    contents: dict[str, str] = Field(default={}, exclude_if=operator.not_)
    # Why it is inconclusive.
    reason: str | None = Field(default=None, exclude_if=operator.not_)


class BaselineFile(Origin):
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
