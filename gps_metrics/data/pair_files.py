"""Pairs from a user's file. docs/files.md describes the formats."""

import re
import warnings
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from gps_metrics.data.errors import CircuitError, CircuitWarning, raise_all
from gps_metrics.data.pairs import Pair
from gps_metrics.data.position_cells import read_place
from gps_metrics.data.tables import Row, is_json, plain, read_table

# Each field, and the names that it goes by in other tools' files.
_FIELDS = {
    "clean": (),
    "corrupted": ("corrupt",),
    "answer": ("answers",),
    "foil": ("wrong_answers", "foils"),
    "id": (),
    "split": (),
    "label": (),
}
_POSITION_COLUMN = re.compile(r"position\s*:\s*(.+)", re.IGNORECASE)
_EMPTY = ("", None)
_Answers = str | tuple[str, ...]


def load_pairs(
    path: str | Path,
    *,
    columns: Mapping[str, str] | None = None,
    positions: Iterable[str] = (),
    split: str | None = None,
    leading_space: bool = True,
) -> list[Pair]:
    """Read pairs from a CSV, TSV, JSON or JSON Lines file, in the file's order.

    Args:
        path: a file with clean, corrupted, and either answer and foil or a label. Its other
            columns stay on each pair, as attributes.
        columns: maps those names, or id or split, to the file's own.
        positions: columns that hold a word of the prompt, besides any headed `position:NAME`.
        split: keep only the rows whose split column has this value.
        leading_space: spreadsheets lose leading spaces, so an answer that starts with a letter
            gets one, unless this is false or the prompt ends in white space.
    """
    path = Path(path).expanduser()
    position_columns = [positions] if isinstance(positions, str) else list(positions)
    reader = _RowReader(columns or {}, position_columns, is_json(path), leading_space)
    table, pairs, problems = read_table(path, reader.missing), {}, []
    shared_places = table.beside.get("word_idxs") or {}
    for number, row in table.rows.items():
        origin = f"{path}, row {number}"
        try:
            pair = reader.pair(row, shared_places)
            pairs[number] = pair._noting(origin=origin, counted_in=_counted_in(pair, table.beside))
        except CircuitError as error:
            problems.append(f"{origin}: {error}")
    raise_all(problems)
    distinct = _distinct(path, pairs)
    return distinct if split is None else _in_split(path, distinct, str(split))


def _counted_in(pair: Pair, beside: Row) -> dict[str, int]:
    """For each token index from an auto-circuit file, how many tokens its tokenizer gave."""
    labels, shared = beside.get("seq_labels"), beside.get("word_idxs") or {}
    if not (isinstance(labels, list) and labels):
        return {}
    indices = {name: place for name, place in shared.items() if type(place) is int and place >= 0}
    in_use = [name for name, index in indices.items() if pair.positions.get(name) == (index, index)]
    return dict.fromkeys(in_use, len(labels))


class _RowReader:
    """Knows which of a file's columns is what, and makes a pair of each row."""

    def __init__(
        self, columns: Mapping[str, str], positions: list[str], is_json: bool, leading_space: bool
    ) -> None:
        for field in set(columns) - set(_FIELDS):
            raise CircuitError(
                f'columns= has the key "{field}". Its keys are among {", ".join(_FIELDS)}, and its '
                'values are the file\'s names: columns={"clean": "prompt"}.'
            )
        # For each field, the names that its column may have, the preferred one first.
        self._names = {field: [field, *others] for field, others in _FIELDS.items()}
        self._names |= {field: [plain(name)] for field, name in columns.items()}
        self._asked_for, self._positions = list(columns), positions
        self._is_json, self._leading_space = is_json, leading_space

    def missing(self, names: set[str]) -> list[str]:
        """The columns that are needed, and are not among those `names`."""
        present = {field for field, own in self._names.items() if names.intersection(own)}
        has_only_a_label = "label" in present and not present & {"answer", "foil"}
        answers = [] if has_only_a_label else ["answer", "foil"]
        needed = dict.fromkeys(["clean", "corrupted", *answers, *self._asked_for])
        lacking = [self._names[field][0] for field in needed if field not in present]
        return lacking + [name for name in self._positions if plain(name) not in names]

    def pair(self, row: Row, shared_places: Any) -> Pair:
        """The row's pair. `shared_places` are positions that the file gives for all its rows."""
        column_of = self._columns_of_fields(row)
        fields = {field: row[column] for field, column in column_of.items()}
        clean, corrupted = _text("clean", fields["clean"]), _text("corrupted", fields["corrupted"])
        if clean == corrupted:
            raise CircuitError("the clean and the corrupted prompt are the same. Make them differ.")
        answer, foil = self._answer_and_foil(fields, clean)

        others = [column for column in row if column not in column_of.values()]
        extra = {column if self._is_json else plain(column): row[column] for column in others}
        extra |= {field: value for field, value in fields.items() if field in ("split", "label")}
        given = self._given_places(row, shared_places, extra)
        positions = {name: read_place(name, cell, clean, corrupted) for name, cell in given.items()}
        name = None if fields.get("id") in _EMPTY else str(fields["id"])
        return Pair(clean, corrupted, answer, foil, id=name, positions=positions, extra=extra)

    def _columns_of_fields(self, row: Row) -> dict[str, str]:
        """For each field that the row has, its column's name as the file spells it."""
        as_written = {plain(column): column for column in row}
        column_of = {}
        for field, names in self._names.items():
            if present := [name for name in names if name in as_written]:
                column_of[field] = as_written[present[0]]
        return column_of

    def _answer_and_foil(self, fields: Row, clean: str) -> tuple[_Answers, _Answers]:
        gets_space = self._leading_space and not clean[-1].isspace()
        answer, foil = (
            _answers(field, fields[field], gets_space) if field in fields else ()
            for field in ("answer", "foil")
        )
        if answer and answer == foil:
            raise CircuitError(f"answer and foil are both {answer!r}. Make them differ.")
        if not answer and fields.get("label") in _EMPTY:
            raise CircuitError("it has neither an answer nor a label. Fill one in.")
        return answer, foil

    def _given_places(self, row: Row, shared_places: Any, extra: Row) -> Row:
        """Each position's cell. The row's own come after those of the whole file, and win."""
        in_an_object = extra.get("positions") if self._is_json else None
        if not isinstance(shared_places, dict) or not isinstance(in_an_object, dict | None):
            raise CircuitError(
                '"word_idxs" and "positions" map names to places. Write them as objects.'
            )
        places = shared_places | (in_an_object or {})
        for column, cell in row.items():
            if heading := _POSITION_COLUMN.fullmatch(column):
                places[heading[1]] = cell
        cells = {plain(column): cell for column, cell in row.items()}
        places |= {name: cells[plain(name)] for name in self._positions}
        return {name: cell for name, cell in places.items() if cell not in _EMPTY}


def _text(field: str, cell: Any) -> str:
    if cell in ("", None, []):
        raise CircuitError(f"{field} is empty. Fill it in.")
    if not isinstance(cell, str):
        raise CircuitError(
            f"{field} is {cell!r:.60}, which is not text. Write the text itself, in quotation"
            " marks."
        )
    return cell


def _answers(field: str, cell: Any, gets_space: bool) -> _Answers:
    if isinstance(cell, list) and cell:
        return tuple(str(_answers(field, _text(field, each), gets_space)) for each in cell)
    text = _text(field, cell)
    return f" {text}" if gets_space and text[0].isalpha() else text


def _distinct(path: Path, pairs: dict[int, Pair]) -> list[Pair]:
    """The pairs, less any that repeats another under the same id. `pairs` are by row number."""
    kept, problems, repeats = [], [], []
    row_of_id: dict[str, int] = {}
    row_of_content: dict[object, int] = {}
    for number, pair in pairs.items():
        content = pair.clean, pair.corrupted, pair.answer, pair.foil
        first_alike = row_of_content.setdefault(content, number)
        first_with_id = number if pair.id is None else row_of_id.setdefault(pair.id, number)
        is_kept = first_with_id == number
        if pairs[first_with_id] != pair:
            problems.append(
                f'{path}, row {number}: row {first_with_id} has the id "{pair.id}" too. '
                "Give each its own."
            )
        if first_alike != number:
            how_often = "again" if is_kept else "once"
            repeats.append(f"row {number} repeats row {first_alike}, and counts {how_often}")
        if is_kept:
            kept.append(pair)
    raise_all(problems)
    if repeats:
        more = f"; and {len(repeats) - 5} more" if len(repeats) > 5 else ""
        message = f"{path}: {'; '.join(repeats[:5])}{more}. Remove repeats that are not meant."
        warnings.warn(message, CircuitWarning, stacklevel=3)
    return kept


def _in_split(path: Path, pairs: list[Pair], split: str) -> list[Pair]:
    written = [pair.extra.get("split") for pair in pairs]
    splits = ["" if own is None else plain(str(own)) for own in written]
    if plain(split) not in splits:
        known = ", ".join(sorted(set(splits) - {""})) or "none"
        raise CircuitError(
            f'{path}: no row is in the split "{split}". Name one that it has ({known}).'
        )
    return [pair for pair, own in zip(pairs, splits, strict=True) if own == plain(split)]
