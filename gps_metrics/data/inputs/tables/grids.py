"""Finding the header in a grid of cells, and naming the cells under it."""

import re
import warnings
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from functools import cache
from typing import Any

from gps_metrics.data.errors import CircuitError, CircuitWarning, raise_all
from gps_metrics.data.inputs.tables.table import Row, Wanted, plain
from gps_metrics.data.inputs.writing_systems import WORD

# Rows of cells. Users count them from 1, and so an index here is one less than its row's number.
Grid = Sequence[Sequence[Any]]

# A row with one name may be a title, and so it is the header only if no longer row can be.
FEWEST_NAMES = (2, 1)
_NUMBER = re.compile(r"-?[\d.,]+")
_BOM = "\ufeff"
_MOST_LEVELS = 10  # of a factor, as against the words of a text


def header_index(grid: Grid, wanted: Wanted, fewest_names: int) -> int | None:
    """The first row that lacks no column, and is not data that happens to have a column's name."""

    @cache
    def is_a_level(place: int, name: str) -> bool:
        """Whether it recurs in that column, in many rows that differ otherwise."""
        alike = {tuple(row) for row in map(_names, grid) if row[place : place + 1] == [name]}
        return len(alike) > max(2, len(grid) / _MOST_LEVELS)

    for index, names in _possible_headers(grid, wanted):
        if sum(map(bool, names)) >= fewest_names and not wanted.lacking_in(names):
            known = [(at, name) for at, name in enumerate(names) if plain(name) in wanted.known]
            if len(known) != 1 or not is_a_level(*known[0]):
                return index
    return None


def _possible_headers(grid: Grid, wanted: Wanted) -> Iterator[tuple[int, list[str]]]:
    """Those that are wider than all above them, as a header is under its title.

    Any other must have no number in it, and follow an empty row or have two known names.
    """
    widest, is_after_gap = 0, False
    for index, names in enumerate(map(_names, grid)):
        width = _width(names)
        stands_out = is_after_gap or sum(plain(name) in wanted.known for name in names) > 1
        if width > widest or (width and stands_out and not any(map(_NUMBER.fullmatch, names))):
            yield index, names
        widest, is_after_gap = max(widest, width), not width


def _width(names: Sequence[str]) -> int:
    return max((place + 1 for place, name in enumerate(names) if name), default=0)


def no_header(subject: object, grids: Iterable[Grid], wanted: Wanted) -> CircuitError:
    """The error, about the row that is most like a header in any of the ways to read the file."""
    ranked = []
    for grid in grids:
        rows_of_length = Counter(map(len, grid))
        for index, names in _possible_headers(grid, wanted):
            if lacking := wanted.lacking_in(names):
                rows_like_it = rows_of_length[len(names)] if sum(map(bool, names)) > 1 else 0
                ranked.append((len(lacking), -rows_like_it, index, names))
    *_, index, names = min(ranked, default=(0, 0, 0, []))
    return CircuitError(
        f"{subject}: no row names the columns that are needed. The header, row {index + 1},"
        f" {wanted.complaint(names)} If that row is a title, put an empty row after it."
    )


def rows_under(subject: object, grid: Grid, index: int) -> dict[int, Row]:
    """The filled rows under the header at that index, by their numbers."""
    header = _names(grid[index])
    _warn_of_rows_above(subject, grid[:index], header)
    numbered = enumerate(grid[index + 1 :], start=index + 2)
    filled = {number: row for number, row in numbered if any(_names(row))}
    # Files that were joined repeat their header. But a list of words may have that word in it.
    others = {number: row for number, row in filled.items() if _names(row) != header}
    if _is_a_list_of_words(header, others.values()):
        filled = {number: row for number, row in filled.items() if not _starts_a_file(row, header)}
    else:
        filled = others
    too_long = [
        f"{subject}, row {number}: it has more cells than the header. Quote text that contains the"
        " delimiter."
        for number, row in filled.items()
        if any(_names(row[len(header) :]))
    ]
    raise_all([*repeated_columns(subject, header), *too_long])
    blanks = [""] * len(header)
    return {
        number: {name: cell for name, cell in zip(header, [*row, *blanks], strict=False) if name}
        for number, row in filled.items()
    }


def _is_a_list_of_words(header: Sequence[str], rows: Iterable[Sequence[Any]]) -> bool:
    """Whether there is one column, and half of its cells or more are a single word."""
    are_words = [len(WORD.findall(" ".join(_names(row)))) <= 1 for row in rows]
    return sum(map(bool, header)) == 1 and sum(are_words) >= len(are_words) / 2


def _starts_a_file(row: Sequence[Any], header: Sequence[str]) -> bool:
    return str(row[0]).startswith(_BOM) and _names(row) == header


def _warn_of_rows_above(subject: object, above: Grid, header: Sequence[str]) -> None:
    """One that is as wide as the header may be the real one."""
    if any(_width(_names(row)) >= _width(header) for row in above):
        message = (
            f"{subject}: row {len(above) + 1} is taken for the header, and what is above it for a"
            " title. If that row is data, name the columns with columns=; if not, remove the title."
        )
        warnings.warn(message, CircuitWarning, stacklevel=2)


def repeated_columns(subject: object, header: Iterable[str]) -> list[str]:
    """A message for each name that the header has twice."""
    counts = Counter(filter(None, map(plain, header)))
    repeated = [name for name, count in counts.items() if count > 1]
    return [f'{subject}: the column "{name}" occurs twice. Rename one.' for name in repeated]


def _names(row: Sequence[Any]) -> list[str]:
    return [str(cell).replace(_BOM, "").strip() for cell in row]
