"""Reading a table from an Excel workbook."""

import re
import warnings
import zipfile
from collections.abc import Sequence
from contextlib import closing
from datetime import datetime, time
from itertools import chain
from pathlib import Path

import openpyxl
import pandas as pd
from openpyxl.cell import Cell
from openpyxl.utils.escape import unescape
from openpyxl.worksheet.worksheet import Worksheet

from cavcore.datasets.tables.columns import contains_columns
from cavcore.datasets.tables.delimited import Row, build_frame, find_header_index, has_content
from cavcore.utils.errors import InputError, format_values, suggest_choices

_MAX_UNCOMPRESSED_BYTES = 1 << 28
_MAX_CELL_COUNT = 20_000_000


def _open_workbook(path: Path, **options: bool) -> openpyxl.Workbook:
    try:
        with zipfile.ZipFile(path) as archive:
            uncompressed_bytes = sum(member.file_size for member in archive.infolist())
        if uncompressed_bytes <= _MAX_UNCOMPRESSED_BYTES:
            with warnings.catch_warnings(action="ignore"):  # about unsupported styles
                return openpyxl.load_workbook(path, keep_links=False, **options)
    except Exception as error:
        raise InputError(f"{path} cannot be read as a workbook: {error}.") from error
    raise InputError(f"{path} is over 256 MiB uncompressed. Save the table as CSV or Parquet.")


def _format_cell(cell: Cell) -> str:
    """Return the cell as in a CSV export, but with all digits of a number."""
    value = cell.value
    if isinstance(value, datetime) and value.time() == time():
        return value.date().isoformat()
    if type(value) is int and re.fullmatch("00+", cell.number_format):  # a code, such as 01234
        return str(value).zfill(len(cell.number_format))
    return "" if value is None else unescape(str(value))


def _read_rows(path: Path, sheet: Worksheet) -> list[Row]:
    if sheet.max_row * sheet.max_column > _MAX_CELL_COUNT:
        raise InputError(
            f"{path}: the sheet {sheet.title!r} has over {_MAX_CELL_COUNT:,} cells. Save it as CSV."
        )
    rows = [list(map(_format_cell, row)) for row in sheet.iter_rows(min_row=1, min_col=1)]
    for merged in sheet.merged_cells.ranges:  # a vertically merged value applies to each row
        for row in rows[merged.min_row : merged.max_row]:
            row[merged.min_col - 1] = rows[merged.min_row - 1][merged.min_col - 1]
    return [Row(number, cells) for number, cells in enumerate(rows, 1) if has_content(cells)]


def _check_formulas_computed(path: Path, sheet: Worksheet) -> None:
    """Raise InputError for a formula without a cached value, as libraries write them."""
    if not any(None in row for row in sheet.values):
        return
    with closing(_open_workbook(path, read_only=True)) as formulas:
        for cell in chain.from_iterable(formulas[sheet.title].iter_rows()):
            cached = sheet[cell.coordinate] if cell.data_type == "f" else None
            if cached and cached.value is None and cached.data_type == "n":
                raise InputError(
                    f"{path}: the formula in {cell.coordinate} was never computed. Open the file "
                    "in a spreadsheet application, and save it."
                )


def read_workbook(
    path: Path, sheet_name: str | None, expected_columns: Sequence[str]
) -> pd.DataFrame:
    """Return the cells of one sheet as strings, indexed by row number.

    Without `sheet_name`, this is the only visible sheet that has the `expected_columns`, or else
    the only one that is not empty. Raises InputError if there is no such sheet, or several.
    """
    workbook = _open_workbook(path, data_only=True)
    sheets = [sheet for sheet in workbook.worksheets if sheet.sheet_state == "visible"]
    if sheet_name:
        sheets = [s for s in workbook.worksheets if s.title.casefold() == sheet_name.casefold()]
        if not sheets:
            hint = suggest_choices(sheet_name, workbook.sheetnames)
            raise InputError(f"{path} has no sheet {sheet_name!r}. {hint}")
    rows_by_title = {sheet.title: rows for sheet in sheets if (rows := _read_rows(path, sheet))}
    if not rows_by_title:
        raise InputError(f"{path} is empty.")
    header_indices, matching_titles = {}, []
    for title, rows in rows_by_title.items():
        header_indices[title] = find_header_index(rows, expected_columns)
        if contains_columns(rows[header_indices[title]].cells, expected_columns):
            matching_titles.append(title)
    titles = matching_titles or list(rows_by_title)
    if len(titles) > 1:
        raise InputError(f"{path} has the sheets {format_values(titles)}. Select one with `sheet`.")
    (title,) = titles
    _check_formulas_computed(path, workbook[title])
    return build_frame(path, rows_by_title[title], header_indices[title], "Name every column.")
