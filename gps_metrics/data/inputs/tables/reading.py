"""Rows from a CSV, TSV, JSON or Excel file, or from a data frame.

Text is split by `csv`, which keeps each cell as it is written: "07" and "NA" are answers like any.
"""

import csv
import io
import json
from collections.abc import Collection
from itertools import islice
from os import PathLike
from pathlib import Path
from typing import Any

from gps_metrics.data.errors import CircuitError, raise_all
from gps_metrics.data.files import parse_json, read_text, require_shallow
from gps_metrics.data.inputs.tables.headers import (
    ROWS_SEARCHED,
    likeliest_header,
    repeated_columns,
    rows_under,
)
from gps_metrics.data.inputs.tables.table import (
    InputTable,
    Missing,
    WantedColumns,
    plain,
    with_nested,
)
from gps_metrics.data.inputs.tables.workbooks import visible_sheets

SUFFIXES = (".csv", ".tsv", ".json", ".jsonl")
LARGEST_FILE = 20_000_000  # bytes
_DELIMITERS = ",;\t"
_THROUGH_PANDAS = {
    ".xls": "read_excel",
    ".ods": "read_excel",
    ".parquet": "read_parquet",
    ".feather": "read_feather",
}


def read_table(
    path: Any, missing: Missing, known: Collection[str] = (), remedy: str = ""
) -> InputTable:
    """The file at `path`, or a data frame. The other arguments are those of `WantedColumns`."""
    wanted = WantedColumns(missing, {*known, *map(plain, missing(set()))}, remedy)
    is_a_path = isinstance(path, str | PathLike)
    table = _from_file(Path(path).expanduser(), wanted) if is_a_path else _from_frame(path, wanted)
    if not table.rows:
        raise CircuitError(f"{table.origin}: there are no rows in it. Add some.")
    return table


def _from_file(path: Path, wanted: WantedColumns) -> InputTable:
    suffix = path.suffix.lower()
    if suffix in _THROUGH_PANDAS:
        raise CircuitError(
            f"{path}: {suffix} is read through a data frame. Pass"
            f" pandas.{_THROUGH_PANDAS[suffix]}(path), or save it as .xlsx or .csv."
        )
    if path.is_file() and (size := path.stat().st_size) > LARGEST_FILE:
        raise CircuitError(
            f"{path}: it has {size / 1e6:.1f} MB, and the limit is {LARGEST_FILE / 1e6:.0f}. Split"
            " or sample it."
        )
    if suffix in (".json", ".jsonl", ".ndjson"):
        return _from_json(path, wanted)

    # A CSV file is a workbook with one sheet.
    is_a_workbook = suffix in (".xlsx", ".xlsm")
    sheets = visible_sheets(path) if is_a_workbook else {"": _delimited_cells(path, wanted)}
    headers = {title: likeliest_header(sheet, wanted) for title, sheet in sheets.items()}
    complete = [title for title, header in headers.items() if not header.n_lacking]
    if len(complete) > 1:
        raise CircuitError(
            f"{path}: the sheets {', '.join(complete)} all have the columns. Hide the others, or"
            " pass one as a data frame: pandas.read_excel(path, sheet_name=..., dtype=str)."
        )
    title = max(headers, key=lambda title: headers[title].likelihood())
    return InputTable(str(path), rows_under(str(path), sheets[title], headers[title], wanted))


def _delimited_cells(path: Path, wanted: WantedColumns) -> list[list[str]]:
    text = read_text(path)
    delimiter, is_padded = _dialect(text, wanted, is_tsv=path.suffix.lower() == ".tsv")
    # Strict, since a quotation mark left open would swallow the rows after it.
    reader = csv.reader(
        io.StringIO(text), delimiter=delimiter, skipinitialspace=is_padded, strict=True
    )
    rows: list[list[str]] = []
    try:
        rows.extend(reader)
    except csv.Error as error:
        raise CircuitError(
            f"{path}, row {len(rows) + 1}: {error}. Check the quotation marks there."
        ) from None
    if delimiter == "\t":
        # Programs that write TSV often leave quotation marks as they are, and two may pair up.
        raise_all(
            [
                f"{path}, row {number}: a quoted cell runs on over tabs and lines. Check the"
                " quotation marks there."
                for number, row in enumerate(rows, start=1)
                if any("\t" in cell and "\n" in cell for cell in row)
            ]
        )
    return rows


def _dialect(text: str, wanted: WantedColumns, is_tsv: bool) -> tuple[str, bool]:
    """The header's delimiter, and whether a space follows it there.

    `csv.Sniffer` goes by all the lines, and so takes the commas of sentences for delimiters.
    """
    start = text[: csv.field_size_limit()]
    samples, headers = {}, {}
    for delimiter in _DELIMITERS:
        reader = csv.reader(io.StringIO(start), delimiter=delimiter)
        samples[delimiter] = list(islice(reader, ROWS_SEARCHED)) or [[]]
        # After a space, `csv` leaves a name's quotation marks on it.
        unquoted = [[cell.strip(' "') for cell in row] for row in samples[delimiter]]
        headers[delimiter] = likeliest_header(unquoted, wanted)

    def likelihood(delimiter: str) -> tuple[int, ...]:
        """At commas, a sentence such as "tidy, clean, and warm" also splits into a header."""
        header = headers[delimiter]
        if header.n_lacking:
            return header.likelihood()
        n_known = sum(plain(name) in wanted.known for name in header.names)
        is_as_named = is_tsv and delimiter == "\t"
        return 0, n_known, is_as_named, *header.likelihood(), len(header.names)

    delimiter = max(headers, key=likelihood)
    later_names = samples[delimiter][headers[delimiter].row_index][1:]
    return delimiter, bool(later_names) and all(name.startswith(" ") for name in later_names)


def _from_json(path: Path, wanted: WantedColumns) -> InputTable:
    text = read_text(path)
    lines = {n: line for n, line in enumerate(text.split("\n"), start=1) if line.strip()}
    # JSON Lines is often saved as .json. No single value has a whole object as its first line.
    has_a_row_a_line = len(lines) > 1 and _is_an_object(lines[min(lines)])
    if path.suffix.lower() == ".json" and not has_a_row_a_line:
        listed, beside_rows = _rows_in_value(path, parse_json(path, text), wanted)
        rows = dict(enumerate(listed, start=1))
    else:
        rows, beside_rows = {n: parse_json(path, line, n) for n, line in lines.items()}, {}
    rows = {number: row for number, row in rows.items() if row not in ({}, None)}
    problems = []
    for number, row in rows.items():
        if not isinstance(row, dict):
            problems.append(
                f"{path}, row {number}: it is not an object. Write it as {{name: value, ...}}."
            )
        elif wanted.lacking_in(names := with_nested(row)):
            problems.append(f"{path}, row {number}: it {wanted.complaint(names)}")
    raise_all(problems)
    return InputTable(str(path), rows, is_json=True, beside_rows=beside_rows)


def _is_an_object(line: str) -> bool:
    try:
        return isinstance(json.loads(line), dict)
    except (json.JSONDecodeError, RecursionError):
        return False


def _rows_in_value(
    path: Path, content: Any, wanted: WantedColumns
) -> tuple[list[Any], dict[str, Any]]:
    """The rows in a JSON file's one value, and what stands beside them."""
    if isinstance(content, list):
        return content, {}
    if isinstance(content, dict) and isinstance(content.get("prompts"), list):
        return content.pop("prompts"), content
    if isinstance(content, dict) and not wanted.lacking_in(with_nested(content)):
        return [content], {}
    raise CircuitError(
        f'{path}: it has no list of rows. Make it one, or an object with one as "prompts". '
        "A SyntaxGym suite is read with load_suite."
    )


def _from_frame(given: Any, wanted: WantedColumns) -> InputTable:
    """Of pandas, or of whatever has `to_pandas`. Rows count from 1, whatever its index."""
    import pandas as pd  # pytest loads this module in every project

    origin = "The data frame"
    frame = given.to_pandas() if hasattr(given, "to_pandas") else given
    if not isinstance(frame, pd.DataFrame):
        raise CircuitError(
            f"{given!r:.60} is neither a path nor a data frame. Pass one; pandas.DataFrame(rows)"
            " makes a frame."
        )
    in_index = [name for name in frame.index.names if name is not None and name not in frame]
    frame = frame.reset_index(level=in_index) if in_index else frame
    header = [str(name).strip() for name in frame.columns]
    raise_all(repeated_columns(origin, header))
    # A gap has made floats of whole numbers, and this undoes that.
    cells = frame.convert_dtypes().astype(object).where(frame.notna(), "").to_numpy().tolist()
    require_shallow(origin, cells)
    rows = {
        number: dict(zip(header, map(_without_numpy, row), strict=True))
        for number, row in enumerate(cells, start=1)
    }
    rows = {number: row for number, row in rows.items() if set(map(str, row.values())) != {""}}
    names = with_nested(next(iter(rows.values()))) if rows else header
    if wanted.lacking_in(names):
        raise CircuitError(f"{origin}: it {wanted.complaint(names)}")
    return InputTable(origin, rows)


def _without_numpy(cell: Any) -> Any:
    """Parquet's lists come as numpy arrays."""
    return cell.tolist() if hasattr(cell, "tolist") else cell
