"""Pairs from a user's file. docs/files.md describes the formats."""

import re
import warnings
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from gps_metrics.data.errors import CircuitError, CircuitWarning, raise_all
from gps_metrics.data.pairs import Pair, Place, Span, find_word, occurrences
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


def load_pairs(
    path: str | Path,
    *,
    columns: Mapping[str, str] | None = None,
    positions: Iterable[str] = (),
    split: str | None = None,
    leading_space: bool = True,
) -> list[Pair]:
    """The pairs of a CSV, TSV, JSON or JSON Lines file with clean, corrupted, and answer and foil or a label.

    `columns` maps those names, or id or split, to the file's own. `positions` names columns that hold a
    word of the prompt, besides any that are headed `position:NAME`. Other columns stay on the pair.
    Spreadsheets lose leading spaces, so an answer that starts with a letter gets one, unless the prompt
    ends in white space or `leading_space` is false.
    """
    path = Path(path).expanduser()
    layout = _Layout(columns or {}, [positions] if isinstance(positions, str) else list(positions), is_json(path))
    table, pairs, problems = read_table(path, layout.missing), {}, []
    for number, row in table.rows.items():
        try:
            pair = layout.pair(row, table.beside.get("word_idxs") or {}, leading_space)
            pairs[number] = pair._noting(origin=f"{path}, row {number}", counted_in=_counted_in(pair, table.beside))
        except CircuitError as error:
            problems.append(f"{path}, row {number}: {error}")
    raise_all(problems)
    distinct = _distinct(path, pairs)
    return distinct if split is None else _in_split(path, distinct, str(split))


def _counted_in(pair: Pair, beside: Row) -> dict[str, int]:
    """auto-circuit's files count tokens with one tokenizer, and have a label for each token that it gave."""
    labels, shared = beside.get("seq_labels"), beside.get("word_idxs") or {}
    if not (isinstance(labels, list) and labels):
        return {}
    indices = [name for name, place in shared.items() if type(place) is int and place >= 0]
    return {name: len(labels) for name in indices if pair.positions.get(name) == (shared[name], shared[name])}


class _Layout:
    """Which of a file's columns is what."""

    def __init__(self, columns: Mapping[str, str], positions: list[str], keeps_case: bool) -> None:
        for field in set(columns) - set(_FIELDS):
            raise CircuitError(
                f'columns= has the key "{field}". Its keys are among {", ".join(_FIELDS)}, and its values are the '
                'file\'s names: columns={"clean": "prompt"}.'
            )
        self._names = {f: [plain(columns[f])] if f in columns else [f, *others] for f, others in _FIELDS.items()}
        self._asked_for, self._positions, self._keeps_case = list(columns), positions, keeps_case

    def missing(self, names: set[str]) -> list[str]:
        present = {field for field, own in self._names.items() if names.intersection(own)}
        labelled = "label" in present and not present & {"answer", "foil"}
        needed = ["clean", "corrupted", *([] if labelled else ["answer", "foil"]), *self._asked_for]
        lacking = [self._names[field][0] for field in dict.fromkeys(needed) if field not in present]
        return lacking + [name for name in self._positions if plain(name) not in names]

    def pair(self, row: Row, shared_places: Any, leading_space: bool) -> Pair:
        written = {plain(name): name for name in row}
        column_of = {f: written[name] for f, own in self._names.items() for name in reversed(own) if name in written}
        cells = {field: row[column] for field, column in column_of.items()}
        clean, corrupted = (_text(side, cells.pop(side)) for side in ("clean", "corrupted"))
        if clean == corrupted:
            raise CircuitError("the clean and the corrupted prompt are the same. Make them differ.")
        spaced = leading_space and not clean[-1].isspace()
        answer, foil = (_answers(f, cells.pop(f), spaced) if f in cells else () for f in ("answer", "foil"))
        if answer and answer == foil:
            raise CircuitError(f"answer and foil are both {answer!r}. Make them differ.")
        if not answer and cells.get("label") in ("", None):
            raise CircuitError("it has neither an answer nor a label. Fill one in.")
        name = cells.pop("id", None)

        extra = {c if self._keeps_case else plain(c): row[c] for c in row if c not in column_of.values()} | cells
        given = extra.get("positions") if self._keeps_case else None
        if not isinstance(shared_places, dict) or not isinstance(given, dict | None):
            raise CircuitError('"word_idxs" and "positions" map names to places. Write them as objects.')
        places = shared_places | (given or {})
        places |= {match[1]: row[column] for column in row if (match := _POSITION_COLUMN.fullmatch(column))}
        places |= {position: row[written[plain(position)]] for position in self._positions}
        found = {p: _places(p, cell, clean, corrupted) for p, cell in places.items() if cell not in ("", None)}
        return Pair(
            clean, corrupted, answer, foil, id=None if name in ("", None) else str(name), positions=found, extra=extra
        )


def _text(field: str, cell: Any) -> str:
    if cell in ("", None, []):
        raise CircuitError(f"{field} is empty. Fill it in.")
    if not isinstance(cell, str):
        raise CircuitError(f"{field} is {cell!r:.60}, which is not text. Write the text itself, in quotation marks.")
    return cell


def _answers(field: str, cell: Any, spaced: bool) -> str | tuple[str, ...]:
    if isinstance(cell, list) and cell:
        return tuple(str(_answers(field, _text(field, each), spaced)) for each in cell)
    text = _text(field, cell)
    return f" {text}" if spaced and text[0].isalpha() else text


def _places(name: str, cell: Any, clean: str, corrupted: str) -> Place | tuple[Place, Place]:
    """A position from its cell: one place for both prompts, or the clean one's and the corrupted one's."""
    both = cell.split("|") if isinstance(cell, str) and cell.strip() != "|" else cell
    both = both if isinstance(both, list) else [both]
    try:
        if len(both) not in (1, 2) or not all(type(each) in (str, int) for each in both):
            raise CircuitError(f"{cell!r} is not a place.")
        first = _place(both[0], clean)
        try:
            return first, _place(both[-1], corrupted)
        except CircuitError:
            # The word that was corrupted is not there to find, but its stand-in has its place.
            if len(both) == 1 and isinstance(first, Span) and (other := _stand_in(first, clean, corrupted)):
                return first, other
            raise
    except CircuitError as error:
        raise CircuitError(
            f'the position "{name}": {error} Write a word of the prompt, word#2 for its second occurrence, '
            "or one|other for the clean and the corrupted prompt. Only JSON can give a token index."
        ) from None


def _place(given: str | int, prompt: str) -> Place:
    if isinstance(given, int):
        return given
    numbered = re.fullmatch(r"(.+?)\s*#(\d+)", given.strip())
    if not numbered:
        return find_word(given, prompt)
    found = occurrences(numbered[1], prompt)
    if not 1 <= int(numbered[2]) <= len(found):
        raise CircuitError(f'"{numbered[1]}" occurs {len(found)} times in "{prompt}", so there is no {given}.')
    return found[int(numbered[2]) - 1]


def _stand_in(span: Span, clean: str, corrupted: str) -> Span | None:
    """The other word in the same place, if the prompts line up word for word."""
    own, other = ([Span(*word.span()) for word in re.finditer(r"\w+", text)] for text in (clean, corrupted))
    if len(own) != len(other) or span not in own:
        return None
    found = other[own.index(span)]
    return found if corrupted[found.start : found.end] != clean[span.start : span.end] else None


def _distinct(path: Path, pairs: dict[int, Pair]) -> list[Pair]:
    """The pairs, less any that repeats another under the same id."""
    kept, problems, repeats = [], [], []
    row_of_id: dict[str, int] = {}
    row_of_content: dict[object, int] = {}
    for number, pair in pairs.items():
        first = row_of_content.setdefault((pair.clean, pair.corrupted, pair.answer, pair.foil), number)
        namesake = number if pair.id is None else row_of_id.setdefault(pair.id, number)
        if pairs[namesake] != pair:
            problems.append(f'{path}, row {number}: row {namesake} has the id "{pair.id}" too. Give each its own.')
        if first != number:
            repeats.append(f"row {number} repeats row {first}, and counts {'again' if namesake == number else 'once'}")
        if namesake == number:
            kept.append(pair)
    raise_all(problems)
    if repeats:
        more = f"; and {len(repeats) - 5} more" if len(repeats) > 5 else ""
        warnings.warn(
            f"{path}: {'; '.join(repeats[:5])}{more}. Remove repeats that are not meant.", CircuitWarning, stacklevel=3
        )
    return kept


def _in_split(path: Path, pairs: list[Pair], split: str) -> list[Pair]:
    splits = [plain("" if (own := pair.extra.get("split")) is None else str(own)) for pair in pairs]
    if plain(split) not in splits:
        known = ", ".join(sorted(set(splits) - {""})) or "none"
        raise CircuitError(f'{path}: no row is in the split "{split}". Name one that it has ({known}).')
    return [pair for pair, own in zip(pairs, splits, strict=True) if own == plain(split)]
