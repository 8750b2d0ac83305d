"""Pairs from a user's file, and the checks that take all its rows. `pair_rows.py` reads each."""

import re
import unicodedata
import warnings
from collections import Counter
from collections.abc import Iterable, Mapping
from difflib import get_close_matches
from pathlib import Path
from typing import Any

from gps_metrics.data.errors import CircuitError, CircuitWarning, raise_all
from gps_metrics.data.inputs.designs import Design, faults_in
from gps_metrics.data.inputs.pair_rows import PairColumns, RowReader, WordNumbers
from gps_metrics.data.inputs.pairs import Pair, each_of
from gps_metrics.data.inputs.tables.reading import read_table
from gps_metrics.data.inputs.tables.table import InputTable, label_of, plain, to_add, with_nested
from gps_metrics.figures.text import at_most

_NAME_OF_IDS = re.compile(r"(^|[^a-z]|token)(idxs?|ids?)$")
_NAME_OF_IDS_OR_TEXT = re.compile(r"(^|[^a-z])(index|indices|tokens?)$")
# A vocabulary starts with bytes and markers, so the ids of words are above these.
_BYTES = range(256)
_YEARS = range(1000, 2100)
_OR_MAP_IT = ', or say which of the file\'s it is: columns={"clean": "sentence"}'


def load_pairs(
    path: str | Path | Any,
    *,
    columns: Mapping[str, str] | None = None,
    positions: Iterable[str] = (),
    split: str | None = None,
    leading_space: bool = True,
    word_numbers: WordNumbers | None = None,
    token_ids: bool | None = None,
    prefix: str = "",
    item: str | None = None,
    factors: Iterable[str] = (),
) -> Design:
    """Read pairs from a CSV, TSV, .xlsx, JSON or JSON Lines file, or a data frame, in its order.

    An unnamed index column is ignored, and a frame's named index counts as columns. Put an empty
    row after a title that is as wide as the header. JSON nests 100 deep at most.

    Args:
        path: a file or a frame with the column clean and, as experiments need them, corrupted,
            answer and foil; or a file of BLiMP or SAP. Its other columns stay on each pair, as
            attributes.
        columns: maps those names, or id, split or label, to the file's own, which in JSON may be
            nested ("rewrite.target.str"). A subject fills the "{}" in each prompt.
        positions: columns that hold words of the prompt, besides any headed `position:NAME`.
        split: keep only the rows whose split column has this value. Every row must have one. In a
            design, all of an item's rows must be in one split.
        leading_space: spreadsheets lose leading spaces, so an answer that starts with a letter gets
            one, unless no space would follow the prompt. If false, the pairs are `literal`. No
            space follows white space, an opening quote or bracket, a hyphen or a script without
            spaces. After a word, a number beside such an answer gets one too.
        word_numbers: maps a position's name to the column with its word's number, counted from 1,
            or to two such columns, for the clean and the corrupted prompt.
        token_ids: whether answers and foils are token ids. By default they are text, and digits
            that may as well be ids are refused.
        prefix: text to put before every prompt, such as a space. Positions stay on their words.
        item: for a file with a row for each item and condition, the column that names the item.
            Measurements then have a `contrast`, and the list's `pairs` pairs two conditions.
        factors: the columns that give a row's condition. Each item needs one row in each.
    """
    positions, factors = _as_list(positions), _as_list(factors)
    meanings = PairColumns(
        columns or {}, positions, word_numbers or {}, bool(token_ids), item, factors
    )
    table = read_table(path, meanings.missing, meanings.known, _OR_MAP_IT)
    origin = table.origin
    _require_same_fields(table, meanings)
    reader = RowReader(meanings, table.is_json, leading_space, bool(token_ids), prefix)
    by_row = _pairs_by_row(table, reader)
    if item:
        cells = {number: pair._facts.cell for number, pair in by_row.items() if pair._facts.cell}
        raise_all(faults_in(origin, cells))
    pairs = _distinct(origin, by_row)
    if token_ids is None:
        first_row = with_nested(next(iter(table.rows.values())))
        _check_digits(origin, pairs, meanings.of_fields(first_row).get("answer", ""))
    _warn_of_blanks(origin, pairs)
    _warn_of_escapes(pairs)
    return Design(pairs if split is None else _in_split(origin, pairs, str(split)))


def _as_list(names: Iterable[str]) -> list[str]:
    return [names] if isinstance(names, str) else list(names)


def _pairs_by_row(table: InputTable, reader: RowReader) -> dict[int, Pair]:
    shared_places = table.beside_rows.get("word_idxs") or {}
    pairs, problems = {}, []
    for number, row in table.rows.items():
        origin = f"{table.origin}, row {number}"
        try:
            pair = reader.pair(row, shared_places)
            counted_in = _counted_in(pair, table.beside_rows)
            pairs[number] = pair._noting(origin=origin, counted_in=counted_in)
        except CircuitError as error:
            problems.append(f"{origin}: {error}")
    raise_all(problems)
    return pairs


def _require_same_fields(table: InputTable, columns: PairColumns) -> None:
    """A file may do without corrupted prompts or answers, but then in every row."""
    fields = {number: columns.of_fields(with_nested(row)) for number, row in table.rows.items()}
    in_some = {field for in_row in fields.values() for field in in_row}
    problems = []
    for number, in_row in fields.items():
        needed = ["corrupted"] if "label" in in_row else ["corrupted", "answer", "foil"]
        if lacking := [
            columns.name_of(field) for field in needed if field in in_some - set(in_row)
        ]:
            problems.append(f"{table.origin}, row {number}: it lacks {to_add(lacking)}.")
    raise_all(problems)


def _check_digits(origin: str, pairs: list[Pair], answer_column: str) -> None:
    """Refuse answers that may be token ids, by their column's name or by their values."""
    answers = [str(each) for pair in pairs for each in (*each_of(pair.answer), *each_of(pair.foil))]
    numbers = [answer.removesuffix(".0") for answer in answers]  # as pandas may have saved them
    if not (numbers and all(map(str.isdecimal, numbers))):
        return
    name = plain(answer_column)
    run_on = any(re.search(r"[A-Za-z]\Z", pair.clean) for pair in pairs)
    are_out_of_place = run_on or _NAME_OF_IDS_OR_TEXT.search(name)
    these = f'{origin}: the answers in "{answer_column}", such as {answers[0]},'
    if _NAME_OF_IDS.search(name) or (are_out_of_place and not _are_plain_numbers(numbers, pairs)):
        raise CircuitError(
            f"{these} may be token ids or text. Say which: pass token_ids=True or token_ids=False."
        )
    if run_on:
        message = (
            f"{these} are read as written, and so follow the prompt's last word with no space. If"
            " one is meant, write it before the digits; if not, pass token_ids=False."
        )
        warnings.warn(message, CircuitWarning, stacklevel=3)


def _are_plain_numbers(numbers: list[str], pairs: list[Pair]) -> bool:
    """Whether they are small, years or padded with zeros, or most prompts have numbers too."""
    are_too_long = any(len(number) > 6 for number in numbers)  # for any vocabulary
    if are_too_long or any(re.match(r"0\d", number) for number in numbers):
        return True
    n_with_numbers = sum(bool(re.search(r"\d", pair.clean)) for pair in pairs)
    are_familiar = all(int(number) in _BYTES or int(number) in _YEARS for number in numbers)
    return are_familiar or n_with_numbers > len(pairs) / 2


def _warn_of_blanks(origin: str, pairs: list[Pair]) -> None:
    if all("{}" in pair.clean for pair in pairs):
        message = (
            f'{origin}: every prompt has a "{{}}" in it, which the model reads as it stands. If '
            'it is a blank, name the column that fills it: columns={"subject": ...}.'
        )
        warnings.warn(message, CircuitWarning, stacklevel=3)


def _warn_of_escapes(pairs: list[Pair]) -> None:
    """Only in SAP's files are they known to be no part of the text."""
    escaped = [pair for pair in pairs if "\\'" in pair.clean + (pair.corrupted or "")]
    if escaped:
        message = (
            f"{escaped[0]._facts.origin}: its prompt has \\', as {len(escaped)} in all have, and"
            " the model reads the backslash. If an apostrophe is meant, as in SAP's files, remove"
            " it."
        )
        warnings.warn(message, CircuitWarning, stacklevel=3)


def _counted_in(pair: Pair, beside_rows: Mapping[str, Any]) -> dict[str, int]:
    """For each token index from an auto-circuit file, how many tokens its tokenizer gave."""
    labels, shared = beside_rows.get("seq_labels"), beside_rows.get("word_idxs") or {}
    if not (isinstance(labels, list) and labels):
        return {}
    indices = {name: place for name, place in shared.items() if type(place) is int and place >= 0}
    in_use = [name for name, index in indices.items() if pair.positions.get(name) == (index, index)]
    return dict.fromkeys(in_use, len(labels))


def _distinct(origin: str, pairs: dict[int, Pair]) -> list[Pair]:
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
                f'{origin}, row {number}: row {first_with_id} has the id "{pair.id}" too. '
                "Give each its own."
            )
        if first_alike != number:
            how_often = "again" if is_kept else "once"
            repeats.append(f"row {number} repeats row {first_alike}, and counts {how_often}")
        if is_kept:
            kept.append(pair)
    raise_all(problems)
    if repeats:
        message = f"{origin}: {'; '.join(at_most(repeats, 5))}. Remove repeats that are not meant."
        warnings.warn(message, CircuitWarning, stacklevel=3)
    return kept


def _in_split(origin: str, pairs: list[Pair], split: str) -> list[Pair]:
    splits = [_split_name(pair.extra.get("split")) for pair in pairs]
    wanted = _split_name(split)
    if not wanted or wanted not in splits:
        known = ", ".join(sorted(set(splits) - {""})) or "none"
        raise CircuitError(
            f'{origin}: no row is in the split "{split}". Name one that it has ({known}).'
        )
    raise_all(
        [
            f"{pair._facts.origin}: its split is empty, so it would be in none. Fill it in, with"
            " any name for a row that is not to be used."
            for pair, cell in zip(pairs, splits, strict=True)
            if not cell
        ]
    )
    _warn_of_near_misses(pairs, splits, wanted)
    kept = [pair for pair, cell in zip(pairs, splits, strict=True) if cell == wanted]
    items = {pair._facts.cell.item for pair in kept if pair._facts.cell}
    raise_all(
        [
            f'{origin}: item "{pair._facts.cell.item}" is only partly in the split "{split}".'
            " Put all its rows in one."
            for pair, cell in zip(pairs, splits, strict=True)
            if pair._facts.cell and pair._facts.cell.item in items and cell != wanted
        ]
    )
    return kept


def _split_name(cell: Any) -> str:
    """Without its case and spacing, and with full-width letters as plain ones."""
    return plain(unicodedata.normalize("NFKC", label_of(cell)))


def _warn_of_near_misses(pairs: list[Pair], splits: list[str], wanted: str) -> None:
    """Of a rare split whose name is spelt almost like the `wanted` one, digits apart."""
    n_rows = Counter(splits)
    for name in get_close_matches(wanted, n_rows, n=len(n_rows), cutoff=0.65):
        is_rare = n_rows[name] <= max(1, n_rows[wanted] / 3)
        differs_in_letters = re.sub(r"\d", "", name) != re.sub(r"\d", "", wanted)
        if is_rare and differs_in_letters and abs(len(name) - len(wanted)) <= 1:
            origin = pairs[splits.index(name)]._facts.origin
            message = (
                f'{origin}: its split is "{name}", as {n_rows[name]} in'
                f' all have, so it is left out of "{wanted}". If that is a slip, mend it.'
            )
            warnings.warn(message, CircuitWarning, stacklevel=4)
