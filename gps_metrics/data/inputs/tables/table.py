"""What a reader is asked for and what it gives, and how names and labels in a table compare."""

import re
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field
from typing import Any

# A row's cells by their columns' names, both as written.
NamedCells = dict[str, Any]
# Given a header's `plain` names, the columns that it lacks.
Missing = Callable[[set[str]], Sequence[str]]

_MOST_NAMES_SHOWN = 30


@dataclass
class InputTable:
    """The filled rows of a file or a data frame, by their numbers from 1."""

    origin: str  # how messages name the file or the frame
    rows: dict[int, NamedCells]
    is_json: bool = False
    beside_rows: dict[str, Any] = field(default_factory=dict)  # in JSON, all but "prompts"


@dataclass(frozen=True)
class WantedColumns:
    """The columns that a caller needs, by which a header is told from a title.

    `known` are all the `plain` names that it reads, and `remedy` ends a message on a missing one.
    """

    missing: Missing
    known: Collection[str]
    remedy: str

    def lacking_in(self, names: Collection[str]) -> Sequence[str]:
        """The needed columns that are not among those names."""
        return self.missing(set(map(plain, names)))

    def complaint(self, names: Collection[str]) -> str:
        """What is wrong with a header of those names, after "it"."""
        found = [f"{name.strip():.40}" for name in names if name.strip()]
        if len(found) > _MOST_NAMES_SHOWN:
            found[_MOST_NAMES_SHOWN:] = ["..."]
        lacks = to_add(self.lacking_in(names))
        return f"has {', '.join(found) or 'no columns'}, and lacks {lacks}{self.remedy}."


def to_add(names: Sequence[str]) -> str:
    """How a message goes on after "it lacks"."""
    which = "that column" if len(names) == 1 else "those columns"
    return f"{', '.join(names)}. Add or rename {which}"


def plain(name: str) -> str:
    """A column's name without its case and spacing."""
    return "_".join(name.lower().split())


def label_of(cell: Any) -> str:
    """A group's name as text, which is empty for a missing one, as a data frame has it too."""
    if cell is None or cell != cell:
        return ""
    # A data frame with a gap in a column of integers has floats there, and saves them so.
    text = str(int(cell) if isinstance(cell, float) and cell.is_integer() else cell).strip()
    return re.sub(r"^(-?\d+)\.0$", r"\1", text)


def with_nested(row: NamedCells) -> NamedCells:
    """The row's cells, and those within them under dotted names such as "target.0.text"."""
    cells = dict(row)
    for name, cell in row.items():
        inner = dict(enumerate(cell)) if isinstance(cell, list) else cell
        if isinstance(inner, dict):
            cells = with_nested({f"{name}.{key}": each for key, each in inner.items()}) | cells
    return cells
