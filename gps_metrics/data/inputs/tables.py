"""Rows from a CSV, TSV, JSON or JSON Lines file, as people save them."""

import csv
import io
import json
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import product
from pathlib import Path
from typing import Any

from gps_metrics.data.errors import CircuitError, raise_all
from gps_metrics.data.files import read_text

SUFFIXES = (".csv", ".tsv", ".json", ".jsonl")
LARGEST_FILE = 20_000_000  # bytes

Row = dict[str, Any]


@dataclass
class Table:
    """Rows by number, with names and cells as written.

    In JSON, `beside` is what stands beside "prompts".
    """

    rows: dict[int, Row]
    beside: Row = field(default_factory=dict)


def plain(name: str) -> str:
    """A column's name without its case and spacing."""
    return "_".join(name.lower().split())


def with_nested(row: Row) -> Row:
    """The row's cells, and those within them under dotted names such as "target.0.text"."""
    cells = dict(row)
    for name, cell in row.items():
        inner = dict(enumerate(cell)) if isinstance(cell, list) else cell
        if isinstance(inner, dict):
            cells = with_nested({f"{name}.{key}": each for key, each in inner.items()}) | cells
    return cells


def is_json(path: Path) -> bool:
    return path.suffix.lower() in (".json", ".jsonl", ".ndjson")


def read_table(path: Path, missing: Callable[[set[str]], Sequence[str]]) -> Table:
    """The file's filled rows.

    `missing` says which columns a header lacks, given its `plain` names.
    """
    if path.is_file() and (size := path.stat().st_size) > LARGEST_FILE:
        raise CircuitError(
            f"{path}: it has {size / 1e6:.1f} MB, and the limit is {LARGEST_FILE / 1e6:.0f}. Split"
            " or sample it."
        )
    text = read_text(path)
    table = (
        _from_json(path, text, missing)
        if is_json(path)
        else Table(_from_delimited(path, text, missing))
    )
    if not table.rows:
        raise CircuitError(f"{path}: there are no rows in it. Add some.")
    return table


def _from_delimited(
    path: Path, text: str, missing: Callable[[set[str]], Sequence[str]]
) -> dict[int, Row]:
    """The header is the first row that lacks no column.

    That settles the delimiter, and whether a space follows it. A row with one name may be a title,
    and so it is the header only if no longer row can be.
    """
    nearest = missing(set())
    for fewest_names, delimiter, padded in product((2, 1), ",;\t", (False, True)):
        # Strict, since a quotation mark left open would swallow the rows after it.
        reader = csv.reader(
            io.StringIO(text), delimiter=delimiter, skipinitialspace=padded, strict=True
        )
        rows = enumerate(reader, start=1)
        with suppress(csv.Error):  # not this delimiter
            for _, row in rows:
                is_padded = len(row) > 1 and all(cell.startswith(" ") for cell in row[1:])
                if not is_padded and sum(map(bool, row)) >= fewest_names:
                    nearest = min(nearest, missing(set(map(plain, row))), key=len)
                    if not nearest:
                        return _rows_under(path, [name.strip() for name in row], rows, delimiter)
    raise CircuitError(
        f"{path}: no row names the columns that are needed. The header lacks {to_add(nearest)}."
    )


def to_add(names: Sequence[str]) -> str:
    """How a message goes on after "it lacks"."""
    which = "that column" if len(names) == 1 else "those columns"
    return f"{', '.join(names)}. Add or rename {which}"


def _rows_under(
    path: Path, header: list[str], rows: Iterator[tuple[int, list[str]]], delimiter: str
) -> dict[int, Row]:
    filled = {}
    try:
        for number, row in rows:
            # Files that were joined repeat their header.
            if "".join(row).strip() and [cell.strip(" \ufeff") for cell in row] != header:
                filled[number] = row
    except csv.Error as error:
        where = f"after row {max(filled)}" if filled else "under the header"
        raise CircuitError(f"{path}, {where}: {error}. Check the quotation marks there.") from None
    counts = Counter(filter(None, map(plain, header)))
    problems = [
        f'{path}: the column "{name}" occurs twice. Rename one.'
        for name in counts
        if counts[name] > 1
    ]
    problems += [
        f"{path}, row {number}: it has more cells than the header. Quote text that contains the"
        " delimiter."
        for number, row in filled.items()
        if "".join(row[len(header) :]).strip()
    ]
    problems += [
        f"{path}, row {number}: a quoted cell runs on over tabs and lines. Check the quotation"
        " marks there."
        for number, row in filled.items()
        if delimiter == "\t" and any("\t" in cell and "\n" in cell for cell in row)
    ]
    raise_all(problems)
    return {
        number: {
            name: cell for name, cell in zip(header, row + [""] * len(header), strict=False) if name
        }
        for number, row in filled.items()
    }


def _from_json(path: Path, text: str, missing: Callable[[set[str]], Sequence[str]]) -> Table:
    lines = {n: line for n, line in enumerate(text.split("\n"), start=1) if line.strip()}
    # JSON Lines is often saved as .json. No single value has a whole object as its first line.
    has_a_row_a_line = len(lines) > 1 and _is_an_object(lines[min(lines)])
    if path.suffix.lower() == ".json" and not has_a_row_a_line:
        table = _from_one_value(path, parse_json(path, text), missing)
    else:
        table = Table({number: parse_json(path, line, number) for number, line in lines.items()})
    table.rows = {number: row for number, row in table.rows.items() if row not in ({}, None)}
    problems = []
    for number, row in table.rows.items():
        if not isinstance(row, dict):
            problems.append(
                f"{path}, row {number}: it is not an object. Write it as {{name: value, ...}}."
            )
        elif lacking := missing(set(map(plain, with_nested(row)))):
            problems.append(f"{path}, row {number}: it lacks {to_add(lacking)}.")
    raise_all(problems)
    return table


def _is_an_object(line: str) -> bool:
    try:
        return isinstance(json.loads(line), dict)
    except json.JSONDecodeError:
        return False


def _from_one_value(
    path: Path, content: Any, missing: Callable[[set[str]], Sequence[str]]
) -> Table:
    if isinstance(content, list):
        return Table(dict(enumerate(content, start=1)))
    if isinstance(content, dict) and isinstance(content.get("prompts"), list):
        return Table(dict(enumerate(content.pop("prompts"), start=1)), beside=content)
    if isinstance(content, dict) and not missing(set(map(plain, with_nested(content)))):
        return Table({1: content})
    raise CircuitError(
        f'{path}: it has no list of rows. Make it one, or an object with one as "prompts". '
        "A SyntaxGym suite is read with load_suite."
    )


def parse_json(path: Path, text: str, first_line: int = 1) -> Any:
    """The value in `text`, which starts on that line of the file. A repeated key is an error."""

    def without_repeats(entries: list[tuple[str, Any]]) -> Row:
        if len(by_key := dict(entries)) < len(entries):
            ((name, _),) = Counter(name for name, _ in entries).most_common(1)
            raise CircuitError(
                f'{path}: the key "{name}" occurs twice in {json.dumps(by_key):.80}. Remove one.'
            )
        return by_key

    try:
        return json.loads(text, object_pairs_hook=without_repeats)
    except json.JSONDecodeError as error:
        raise CircuitError(
            f"{path}, line {first_line + error.lineno - 1}, column {error.colno}: {error.msg}. Mend"
            " the JSON there."
        ) from None
