"""Circuits on disk, as JSON."""

import operator
from pathlib import Path

from pydantic import BaseModel, ConfigDict, Field, FiniteFloat, field_validator

from gps_metrics.data.files import parse_json, read_text, save_json, validated


class SearchRecord(BaseModel):
    """What a search learnt of the circuit that it found. Parts go by their names."""

    model_config = ConfigDict(extra="forbid", frozen=True)
    weights: dict[str, FiniteFloat] = {}
    # For each repeat of the search, 1 if it found the part and else 0, as in "1101".
    found_again: dict[str, str] = Field(default={}, exclude_if=operator.not_)
    faithfulness_by_size: dict[int, FiniteFloat] = Field(default={}, exclude_if=operator.not_)

    @field_validator("found_again")
    @classmethod
    def _has_a_mark_for_each_repeat(cls, by_part: dict[str, str]) -> dict[str, str]:
        is_well_marked = all(marks and set(marks) <= {"0", "1"} for marks in by_part.values())
        if not is_well_marked or len(set(map(len, by_part.values()))) > 1:
            raise ValueError("each part needs a 0 or a 1 for each repeat")
        return by_part

    def is_of(self, names: set[str]) -> bool:
        """Whether all that it says of parts, it says of exactly those."""
        return all(set(each) == names for each in (self.weights, self.found_again) if each)

    def __bool__(self) -> bool:
        return bool(self.weights or self.found_again or self.faithfulness_by_size)


class StoredCircuit(BaseModel):
    """A circuit's file, and its entry in a baseline or a report. `shape` is layers and heads."""

    model_config = ConfigDict(extra="forbid")
    format: int = 3
    shape: tuple[int, int] | None = None
    nodes: list[str]
    edges: list[str]
    # A digest of each prompt that the search saw. It is all that format 2 adds.
    chosen_on: list[str] = Field(default=[], exclude_if=operator.not_)
    # All that format 3 adds.
    search: SearchRecord = Field(default=SearchRecord(), exclude_if=operator.not_)


def read_circuit(path: Path) -> StoredCircuit:
    """From a file that `write_circuit` wrote."""
    return validated(path, parse_json(path, read_text(path)), StoredCircuit)


def write_circuit(path: Path, circuit: StoredCircuit) -> None:
    """With a part on each line."""
    save_json(path, circuit)
