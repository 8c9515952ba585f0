"""Result tables as CSV files and as DataFrames."""

import csv
import io
import math
from collections.abc import Iterable
from pathlib import Path
from typing import IO, TYPE_CHECKING

from cavcore.io.provenance import make_damaged_error
from cavcore.utils.files import write_atomically
from cavcore.utils.tables import Table

if TYPE_CHECKING:
    import pandas as pd

# A spreadsheet would evaluate a cell that starts like this, so it gets a leading apostrophe.
_FORMULA_PREFIXES = ("=", "+", "-", "@", "\t", "\r", "'")
_TEXT_COLUMNS = (
    *("layer", "concept", "class", "method", "name", "label", "shape", "units", "from_layer"),
    *("columns", "related_columns", "model", "against", "other", "file", "task"),
    *("adjusted_for", "operation", "located_by", "not_isolated", "example"),
)


def _format_cell(value: object) -> object:
    if isinstance(value, float):
        return "" if math.isnan(value) else float(f"{value:.8g}")
    if isinstance(value, str) and value.startswith(_FORMULA_PREFIXES):
        return f"'{value}"
    return value


def _write_csv(file: IO[str], table: Table) -> None:
    writer = csv.writer(file, lineterminator="\n")
    writer.writerow(table.columns)
    writer.writerows(map(_format_cell, row) for row in table.rows)


def write_table(path: str | Path, table: Table) -> None:
    """Write `table` atomically as CSV, with floats rounded to 8 significant digits."""
    with write_atomically(path) as output, open(output, "w", newline="", encoding="utf-8") as file:
        _write_csv(file, table)


def format_csv(frame: "pd.DataFrame") -> str:
    """Return the CSV text of a table that was read as `frame`."""
    _write_csv(text := io.StringIO(), Table(list(frame), frame.itertuples(index=False, name=None)))
    return text.getvalue()


def read_table(source: str | Path | IO[str]) -> "pd.DataFrame":
    """Read what `write_table` wrote. Names stay strings even if they look like numbers."""
    import pandas as pd  # slow to import, and the jobs that only write tables do not need it

    dtypes = dict.fromkeys(_TEXT_COLUMNS, object)
    try:
        table = pd.read_csv(source, dtype=dtypes, keep_default_na=False, na_values=[""])
    except ValueError as error:
        raise make_damaged_error(source, error) from error
    for column in dtypes.keys() & set(table):
        codes, escaped = pd.factorize(table[column])
        texts = [*(name.removeprefix("'") for name in escaped), ""]  # an empty cell has the code -1
        table[column] = pd.Series(texts, dtype=str).array[codes]
    return table


def read_tables(paths: Iterable[str | Path]) -> "dict[str, pd.DataFrame]":
    """Read CSV files into a dict whose keys are the file names without suffix."""
    return {Path(path).stem: read_table(path) for path in paths}


def to_dataframe(table: Table) -> "pd.DataFrame":
    """Convert `table` by way of CSV, so that it equals what `read_table` gives for its file."""
    with io.TextIOWrapper(io.BytesIO(), encoding="utf-8", newline="") as text:
        _write_csv(text, table)
        text.seek(0)
        return read_table(text)
