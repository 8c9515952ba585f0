"""Creating a `Table` from a file, a directory of text files, a DataFrame or records."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from cavcore.config.inputs import ExampleSet
from cavcore.datasets.example_set import Origins, make_object_array
from cavcore.datasets.paths import get_suffix
from cavcore.datasets.tables.attribute_lists import parse_celeba, read_cub
from cavcore.datasets.tables.columns import Table, normalize_column_name
from cavcore.datasets.tables.delimited import parse_delimited
from cavcore.datasets.tables.json_lines import parse_json_lines
from cavcore.datasets.texts import read_text
from cavcore.utils.errors import InputError


def read_table(files: list[Path], spec: ExampleSet, expected_columns: Sequence[str]) -> Table:
    """Read the table in `files`, which come from `list_example_files`.

    `expected_columns` help to find the header. Raises InputError if the file is malformed.
    """
    path, suffix = files[0], get_suffix(files[0])
    if suffix == ".parquet":
        try:
            return convert_frame_to_table(str(path), pd.read_parquet(path))
        except (OSError, ValueError) as error:
            raise InputError(f"{path} cannot be read as Parquet: {error}") from error
    file_column, image_directory = spec.image_column or "file", None
    if suffix == ".xlsx":
        from cavcore.datasets.tables.excel import read_workbook  # loads openpyxl

        frame = read_workbook(path, spec.sheet, expected_columns)
    elif len(files) > 1:  # only CUB has metadata files
        frame = read_cub(files, spec.encoding, file_column)
        image_directory = files[1].with_name("images")
    elif suffix in (".jsonl", ".ndjson"):
        frame = parse_json_lines(path, read_text(path, spec.encoding))
    else:
        text = read_text(path, spec.encoding)
        frame = parse_celeba(path, text, file_column) if suffix == ".txt" else None
        if frame is None:
            frame = parse_delimited(path, text, expected_columns)
    return Table(str(path), frame, Origins("line", frame.index.to_numpy()), image_directory)


def read_text_files(directory: Path, files: Sequence[Path], encoding: str | None) -> Table:
    """Return a row for each file, with the columns `text` and `folder` (its parent's name)."""
    columns = {
        # The final newline terminates the last line; it is not part of the text.
        "text": [read_text(file, encoding).removesuffix("\n") for file in files],
        "folder": [file.parent.name for file in files],
    }
    origins = Origins("file", make_object_array(files))
    return Table(str(directory), pd.DataFrame(columns, dtype=object), origins)


def convert_frame_to_table(source: str, frame: pd.DataFrame) -> Table:
    """Return a table named `source`. Each named level of the index becomes a column."""
    named_levels = [
        level
        for level, name in enumerate(frame.index.names)
        if name is not None and str(name) not in map(str, frame.columns)
    ]
    frame = frame.reset_index(named_levels, allow_duplicates=True) if named_levels else frame
    frame = frame.rename(columns=str).set_axis(range(1, len(frame) + 1))
    for name in frame.select_dtypes("float32"):  # so that float32(0.1) equals 0.1 in a condition
        frame[name] = frame[name].to_numpy(np.float32).astype(str).astype(float)
    return Table(source, frame, Origins("row", np.arange(len(frame))))


def convert_records_to_table(
    source: str, records: list[dict[Any, Any]], column_names: list[str]
) -> Table:
    """Return a table named `source`, respelling the keys that match one of `column_names`."""
    spellings = {normalize_column_name(name): name for name in column_names}

    def resolve_key(key: Any) -> Any:
        return key if key in column_names else spellings.get(normalize_column_name(str(key)), key)

    rows = [{resolve_key(key): value for key, value in record.items()} for record in records]
    return convert_frame_to_table(source, pd.DataFrame(rows))
