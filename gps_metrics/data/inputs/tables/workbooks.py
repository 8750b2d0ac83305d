"""The cells of an Excel workbook, as text where that is certain to be what the sheet shows.

`pandas.read_excel` would give 7 for a cell that shows 07, and nothing for a merged one.
"""

import warnings
import zipfile
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from gps_metrics.data.errors import CircuitError
from gps_metrics.data.inputs.tables.headers import Sheet
from gps_metrics.data.inputs.tables.table import label_of

LARGEST_UNPACKED = 100_000_000  # bytes
MOST_CELLS = 5_000_000  # from A1 to a sheet's last filled row and column


@dataclass(frozen=True, repr=False)
class FailedFormula:
    """What it has left in its cell, such as #N/A. It is not text, and so is no prompt."""

    code: str

    def __repr__(self) -> str:
        return self.code


def visible_sheets(path: Path) -> dict[str, Sheet]:
    """The cells of each sheet that is not hidden, by its title."""
    from openpyxl import load_workbook  # pytest loads this module in every project

    try:
        _require_small(path)
        with (
            warnings.catch_warnings(action="ignore"),  # of styles that openpyxl does not read
            closing(load_workbook(path, data_only=True, read_only=True)) as values,
        ):
            # openpyxl gives either the formulas or their values, and merged cells only this way.
            written = load_workbook(path)
            sheets = {
                sheet.title: _cells(path, sheet, values[sheet.title])
                for sheet in written.worksheets
                if sheet.sheet_state == "visible"
            }
    except CircuitError:
        raise
    except (FileNotFoundError, IsADirectoryError, PermissionError) as error:
        raise CircuitError(f"{path}: {error.strerror}. Check the path.") from None
    except Exception as error:  # damage shows as any error of zip, XML or openpyxl
        raise CircuitError(
            f"{path}: it cannot be read as a workbook ({error}). Save it as .xlsx, without a"
            " password."
        ) from None
    if not sheets:
        raise CircuitError(f"{path}: it has no visible sheet of cells. Unhide the one to read.")
    return sheets


def _require_small(path: Path) -> None:
    with zipfile.ZipFile(path) as archive:
        size = sum(member.file_size for member in archive.infolist())
    if size > LARGEST_UNPACKED:
        raise CircuitError(
            f"{path}: it unpacks to {size / 1e6:.0f} MB, and the limit is"
            f" {LARGEST_UNPACKED / 1e6:.0f}. Split or sample it."
        )


def _cells(path: Path, written: Any, values: Any) -> Sheet:
    """Of one sheet, which is given as it is `written` and with its formulas' `values`."""
    from openpyxl.cell.read_only import EMPTY_CELL

    # The size that a sheet states may be wrong, or reach to a stray format a million rows down.
    values.reset_dimensions()
    stored = (cell for row in values.iter_rows() for cell in row if cell is not EMPTY_CELL)
    filled = {
        (cell.row, cell.column): _shown(cell)
        for cell in stored
        if written.cell(cell.row, cell.column).value is not None
    }
    height = max((row for row, _ in filled), default=0)
    width = max((column for _, column in filled), default=0)
    if height * width > MOST_CELLS:
        raise CircuitError(
            f'{path}: the sheet "{written.title}" has {height:,} rows of {width:,} cells, and the'
            f" limit is {MOST_CELLS:,} cells. Delete stray cells, or split it."
        )
    # A merged cell's value stands in each row that it spans, as an item's number is meant to.
    for merged in written.merged_cells.ranges:
        value = filled.get((merged.min_row, merged.min_col), "")
        rows = range(merged.min_row, min(merged.max_row, height) + 1)
        filled |= {(row, merged.min_col): value for row in rows}
    columns = range(1, width + 1)
    return [[filled.get((row, column), "") for column in columns] for row in range(1, height + 1)]


def _shown(cell: Any) -> Any:
    """For a cell in which something is written. A date, or 7 shown as 07, does not become text."""
    is_a_number = cell.data_type == "n"
    if cell.value is None:
        # A script saves a formula without its value, and its row must not pass for an empty one.
        return FailedFormula("a formula that no spreadsheet has computed") if is_a_number else ""
    if cell.data_type == "e":
        return FailedFormula(cell.value)
    is_plain_number = is_a_number and cell.number_format in ("General", "@", "0")
    return label_of(cell.value) if is_plain_number else cell.value
