"""Parsing a CSV or TSV file whose separator, quoting, padding and header row are unknown.

The readers of worksheets and attribute lists share the functions that find the header.
"""

import csv
import io
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import NamedTuple

import pandas as pd

from cavcore.datasets.tables.columns import contains_columns, normalize_column_name
from cavcore.utils.errors import InputError

HEADER_SEARCH_ROW_COUNT = 200
HEADER_SEARCH_CHARACTER_COUNT = 1 << 20

_SEPARATORS = ",;\t|"
_UNUSED_SEPARATOR = "\x1f"  # makes each line a single cell
_PADDING = " \t\xa0"
_MAX_CELL_LENGTH = 1 << 30
_BLANK_FILE = re.compile(r"[\s=_*+|,;-]*")
_BLANK_CELL = re.compile(r"[\s=_*+|-]*|sep=.?")
_NUMBER = re.compile(r"\s*-?\d[\d.,]*\s*")
_QUOTED_CELL = re.compile(r'"([^"]*(?:""[^"]*)*)"')
_MIN_PARTIAL_HEADER_CELL_COUNT = 3  # for a header in which one cell is empty
_TOTAL_LABELS = ("total", "totals", "sum", "grandtotal")


class Row(NamedTuple):
    """The cells of a row, and its line number from 1."""

    line_number: int
    cells: list[str]


def has_content(cells: Sequence[str]) -> bool:
    """Return whether a row is more than whitespace, a horizontal rule or Excel's `sep=` line."""
    return not all(map(_BLANK_CELL.fullmatch, cells))


def find_header_index(rows: list[Row], expected_columns: Sequence[str]) -> int:
    """Return the index of the first row that has all `expected_columns`.

    If there is none, use the first row with about as many nonempty cells as a typical row.
    """
    rows = rows[:HEADER_SEARCH_ROW_COUNT]
    for index, row in enumerate(rows):
        if expected_columns and contains_columns(row.cells, expected_columns):
            return index
    counts = [sum(bool(cell.strip()) for cell in row.cells) for row in rows]
    if rows[0].cells[0] == "" and counts[0] == len(rows[0].cells) - 1:
        counts[0] += 1  # pandas saves its index as a column without a name
    typical_count = Counter(reversed(counts)).most_common(1)[0][0]
    min_count = min(typical_count, max(_MIN_PARTIAL_HEADER_CELL_COUNT, typical_count - 1))
    return next(index for index, count in enumerate(counts) if count >= min_count)


def build_frame(path: Path, rows: list[Row], header_index: int, hint: str) -> pd.DataFrame:
    """Return the rows below the header as strings, indexed by line number.

    Comments and repeated headers are skipped. Raises InputError for no rows, for a final row of
    totals, or, with `hint` appended, for a row whose cell count differs from the header's.
    """
    header = rows[header_index]
    names = [cell.strip() for cell in header.cells]
    column_count = max(index for index, name in enumerate(names) if name) + 1
    cells_by_line = {}
    for line_number, cells in rows[header_index + 1 :]:
        if len(cells) < column_count or any(cell.strip() for cell in cells[len(names) :]):
            if cells[0].startswith("#"):
                continue
            raise InputError(
                f"{path}: line {line_number} has {len(cells)} cells, but the header on line "
                f"{header.line_number} has {column_count}. {hint}"
            )
        if cells != header.cells:
            cells_by_line[line_number] = cells[:column_count]
    if not cells_by_line:
        raise InputError(f"{path} has a header but no rows.")
    last_line = max(cells_by_line)
    if column_count > 1 and normalize_column_name(cells_by_line[last_line][0]) in _TOTAL_LABELS:
        raise InputError(f"{path}: line {last_line} looks like a row of totals. Delete it.")
    frame = pd.DataFrame.from_dict(cells_by_line, "index", object, names[:column_count])
    return frame.loc[:, frame.columns != ""]


def _iterate_rows(
    text: str, separator: str, is_quoted: bool = True, skip_spaces: bool = True
) -> Iterator[Row]:
    """Yield the rows that have content. Raises csv.Error for an unmatched quote."""
    reader = csv.reader(
        io.StringIO(text),
        delimiter=separator,
        skipinitialspace=skip_spaces,
        strict=True,
        quoting=csv.QUOTE_MINIMAL if is_quoted else csv.QUOTE_NONE,
    )
    try:
        yield from (Row(reader.line_num, cells) for cells in reader if has_content(cells))
    except csv.Error as error:
        raise csv.Error(f"line {reader.line_num} has an unmatched quote ({error})") from error


def _read_first_rows(text: str, separator: str) -> list[Row]:
    rows: list[Row] = []
    with suppress(csv.Error):  # keeps the rows before the error
        rows.extend(islice(_iterate_rows(text, separator), HEADER_SEARCH_ROW_COUNT))
    return rows


def _score_separator(
    text: str, separator: str, expected_columns: Sequence[str]
) -> tuple[bool, float, int]:
    """Return a sort key: the header matches, the consistency of row lengths, the column count."""
    rows = _read_first_rows(text, separator)
    if not rows:
        return False, 0, 0
    header, *body = (row.cells for row in rows[find_header_index(rows, expected_columns) :])
    header_matches = bool(expected_columns) and contains_columns(header, expected_columns)
    consistent_fraction = sum(len(cells) == len(header) for cells in body) / max(1, len(body))
    consistency = 1 + round(consistent_fraction, 1) if len(header) > 1 else 0
    return header_matches, consistency, len(header)


def _parse_rows(path: Path, text: str, separator: str, header_index: int) -> tuple[list[Row], bool]:
    """Return the rows that have content, and whether quotes enclose cells in this file."""
    # TSV files often do not escape quotes, so two of them may appear to enclose several rows.
    unquoted_rows = list(_iterate_rows(text, "\t", is_quoted=False)) if separator == "\t" else []
    try:
        rows = list(_iterate_rows(text, separator))
    except csv.Error as error:
        if unquoted_rows:
            return unquoted_rows, False
        raise InputError(
            f"{path}: {error}. Enclose the cell in quotes, and double the quotes inside it."
        ) from error
    cell_counts = {len(row.cells) for row in unquoted_rows[header_index:]}
    is_unquoted = len(unquoted_rows) > len(rows) and len(cell_counts) == 1 and cell_counts != {1}
    return (unquoted_rows, False) if is_unquoted else (rows, True)


def _restore_leading_spaces(rows: list[Row], text: str, separator: str, is_quoted: bool) -> None:
    """Restore the spaces that `_iterate_rows` skipped at the start of unquoted cells, in place."""
    if f"{separator} " not in text and "\n " not in text:
        return
    cells_by_line = {row.line_number: row.cells for row in rows}
    with suppress(csv.Error):  # a space precedes a quoted cell, so the spaces are padding
        raw_rows = list(_iterate_rows(text, separator, is_quoted, skip_spaces=False))
        for line_number, raw_cells in raw_rows:
            cells = cells_by_line.get(line_number, [])
            if cells != raw_cells and len(cells) == len(raw_cells):
                pairs = zip(raw_cells, cells, strict=True)
                cells[:] = [raw if raw.lstrip(" ") == cell else cell for raw, cell in pairs]


def _remove_padding(rows: list[Row], text: str, header_index: int) -> None:
    """Strip unquoted cells in place, on each side where the header or the numbers are padded.

    Elsewhere whitespace is content: CSV writers do not quote a cell for its spaces.
    """
    first_rows = rows[header_index : header_index + HEADER_SEARCH_ROW_COUNT]
    header, *body = (row.cells for row in first_rows)
    columns = zip(*(cells for cells in body if len(cells) == len(header)), strict=True)
    numbers = [cell for cells in columns if all(map(_NUMBER.fullmatch, cells)) for cell in cells]
    # The only column of a table contains the texts, even if they look like numbers.
    sample = [cell for cell in (header + numbers if len(header) > 1 else header) if cell.strip()]
    left = _PADDING if any(cell[0] in _PADDING for cell in sample) else ""
    right = _PADDING if any(cell[-1] in _PADDING for cell in sample) else ""
    if left or right:
        quoted = {cell.replace('""', '"') for cell in _QUOTED_CELL.findall(text)}
        for _, cells in rows:
            cells[:] = (c if c in quoted else c.lstrip(left).rstrip(right) for c in cells)


def _read_rows(path: Path, text: str, separator: str, header_index: int) -> list[Row]:
    rows, is_quoted = _parse_rows(path, text, separator, header_index)
    _restore_leading_spaces(rows, text, separator, is_quoted)
    _remove_padding(rows, text, header_index)
    return rows


def parse_delimited(path: Path, text: str, expected_columns: Sequence[str]) -> pd.DataFrame:
    """Return the cells of `text` as strings, indexed by line number.

    `expected_columns` help to find the separator and the header. `path` is for error messages.
    """
    csv.field_size_limit(_MAX_CELL_LENGTH)
    if _BLANK_FILE.fullmatch(text):
        raise InputError(f"{path} is empty.")
    start = text[:HEADER_SEARCH_CHARACTER_COUNT]
    separator = max(_SEPARATORS, key=lambda s: _score_separator(start, s, expected_columns))
    first_rows = _read_first_rows(start, separator)
    header_index = find_header_index(first_rows, expected_columns) if first_rows else 0
    rows = _read_rows(path, text, separator, header_index)
    has_one_column = len(rows[header_index].cells) == 1
    if has_one_column and any(len(row.cells) > 1 for row in rows[header_index + 1 :]):
        rows = _read_rows(path, text, _UNUSED_SEPARATOR, header_index)  # cells need no quotes
    hint = f"Enclose cells that contain {separator!r} in quotes."
    return build_frame(path, rows, header_index, hint)
