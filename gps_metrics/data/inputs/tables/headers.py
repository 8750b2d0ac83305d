"""From the cells of a CSV file or a sheet to rows: the header among titles, and what is under it.

pandas cannot do this part. It must be told the header's row, and it renames a repeated column.
"""

import re
import warnings
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from functools import cache
from typing import Any, NamedTuple

from gps_metrics.data.errors import CircuitError, CircuitWarning, raise_all
from gps_metrics.data.inputs.tables.table import NamedCells, WantedColumns, plain
from gps_metrics.data.inputs.writing_systems import WORD

# Rows of cells. Users count them from 1, and so an index here is one less than its row's number.
Sheet = Sequence[Sequence[Any]]

ROWS_SEARCHED = 200  # for a header
_NUMBER = re.compile(r"-?[\d.,]+")
_BOM = "\ufeff"
_MOST_LEVELS = 10  # of a factor, as against the words of a text


class HeaderRow(NamedTuple):
    """A row that may be its sheet's header."""

    row_index: int
    names: list[str]
    n_lacking: int  # of the needed columns
    n_rows_as_long: int

    def likelihood(self) -> tuple[int, bool, int]:
        """A key that is greatest for the likeliest header. Of equals, the first is taken."""
        has_several_names = sum(map(bool, self.names)) > 1  # most titles fill one cell
        # Where columns are lacking anyway, the error should show the row that heads the data.
        n_headed = self.n_rows_as_long if self.n_lacking and has_several_names else 0
        return -self.n_lacking, has_several_names, n_headed


def likeliest_header(sheet: Sheet, wanted: WantedColumns) -> HeaderRow:
    """The row that is most like a header with the `wanted` columns. It may still lack some."""

    @cache
    def is_a_level(column: int, name: str) -> bool:
        """Whether it recurs in that column, in many rows that differ otherwise."""
        having_it = (row for row in sheet if _names(row[column : column + 1]) == [name])
        return len({tuple(_names(row)) for row in having_it}) > max(2, len(sheet) / _MOST_LEVELS)

    def is_data(names: list[str]) -> bool:
        """As a row is whose only known name is that of a condition, such as "ambiguous"."""
        known = [(column, name) for column, name in enumerate(names) if plain(name) in wanted.known]
        return len(known) == 1 and is_a_level(*known[0])

    rows_of_length = Counter(map(len, sheet))
    headers = [
        HeaderRow(index, names, len(wanted.lacking_in(names)), rows_of_length[len(names)])
        for index, names in _rows_that_stand_out(sheet, wanted)
        if not is_data(names)
    ]
    none = HeaderRow(0, [], len(wanted.lacking_in([])), 0)
    return max(headers, key=HeaderRow.likelihood, default=none)


def _rows_that_stand_out(sheet: Sheet, wanted: WantedColumns) -> Iterator[tuple[int, list[str]]]:
    """Those that are wider than all above them, as a header is under its title.

    Any other must have no number in it, and follow an empty row or have two known names.
    """
    widest, is_after_gap = 0, False
    for index, names in enumerate(map(_names, sheet[:ROWS_SEARCHED])):
        width = _width(names)
        is_set_apart = is_after_gap or sum(plain(name) in wanted.known for name in names) > 1
        if width > widest or (width and is_set_apart and not any(map(_NUMBER.fullmatch, names))):
            yield index, names
        widest, is_after_gap = max(widest, width), not width


def rows_under(
    origin: str, sheet: Sheet, header: HeaderRow, wanted: WantedColumns
) -> dict[int, NamedCells]:
    """The filled rows under the sheet's `header`, by their numbers. It must lack no column."""
    index, names = header.row_index, header.names
    if header.n_lacking:
        searched = f" of the first {ROWS_SEARCHED}" if len(sheet) > ROWS_SEARCHED else ""
        raise CircuitError(
            f"{origin}: no row{searched} names the columns that are needed. The header, row"
            f" {index + 1}, {wanted.complaint(names)} If that row is a title, put an empty row"
            " after it."
        )
    if any(_width(_names(row)) >= _width(names) for row in sheet[:index]):
        message = (
            f"{origin}: row {index + 1} is taken for the header, and what is above it for a title."
            " If that row is data, name the columns with columns=; if not, remove the title."
        )
        warnings.warn(message, CircuitWarning, stacklevel=2)

    numbered = enumerate(sheet[index + 1 :], start=index + 2)
    rows = _without_repeated_headers({n: row for n, row in numbered if any(_names(row))}, names)
    too_long = [
        f"{origin}, row {number}: it has more cells than the header. Quote text that contains the"
        " delimiter."
        for number, row in rows.items()
        if any(_names(row[len(names) :]))
    ]
    raise_all([*repeated_columns(origin, names), *too_long])
    blanks = [""] * len(names)
    return {
        number: {name: cell for name, cell in zip(names, [*row, *blanks], strict=False) if name}
        for number, row in rows.items()
    }


def _without_repeated_headers(
    rows: dict[int, Sequence[Any]], header: list[str]
) -> dict[int, Sequence[Any]]:
    """Files that were joined repeat their header. But a list of words may have that word in it."""
    repeats = {number for number, row in rows.items() if _names(row) == header}
    if repeats and sum(map(bool, header)) == 1:
        texts = [" ".join(_names(row)) for number, row in rows.items() if number not in repeats]
        n_single_words = sum(len(WORD.findall(text)) <= 1 for text in texts)
        if n_single_words >= len(texts) / 2:  # then only a BOM shows where a file started
            repeats = {number for number in repeats if str(rows[number][0]).startswith(_BOM)}
    return {number: row for number, row in rows.items() if number not in repeats}


def repeated_columns(origin: str, header: Iterable[str]) -> list[str]:
    """A message for each name that the header has twice."""
    counts = Counter(filter(None, map(plain, header)))
    repeated = [name for name, count in counts.items() if count > 1]
    return [f'{origin}: the column "{name}" occurs twice. Rename one.' for name in repeated]


def _names(row: Sequence[Any]) -> list[str]:
    return [str(cell).replace(_BOM, "").strip() for cell in row]


def _width(names: Sequence[str]) -> int:
    return max((column + 1 for column, name in enumerate(names) if name), default=0)
