"""Parsing the text files in which the CelebA and CUB datasets list each image's attributes."""

import io
import re
from pathlib import Path

import numpy as np
import pandas as pd

from cavcore.datasets.tables import delimited
from cavcore.datasets.texts import read_text
from cavcore.utils.errors import InputError

_CELEBA_ROW = re.compile(r"\s*\S+\.[A-Za-z]{3,4}(\s+[-+]?[01])+\s*")  # a file name and its flags
_MAX_ERROR_LENGTH = 200


def parse_celeba(path: Path, text: str, file_column: str) -> pd.DataFrame | None:
    """Parse a space-separated header and rows, or return None if `text` has another format.

    Other lines, such as the image count, may precede the header. If the header omits the column of
    file names, it is named `file_column`. The result is indexed by line number.
    """
    start = enumerate(text[: delimited.HEADER_SEARCH_CHARACTER_COUNT].split("\n"), 1)
    lines = [(number, line) for number, line in start if delimited.has_content([line])]
    lines = lines[: delimited.HEADER_SEARCH_ROW_COUNT]
    first_index = next((k for k, (_, line) in enumerate(lines) if _CELEBA_ROW.fullmatch(line)), 0)
    if first_index == 0:  # there is no row, or no header above it
        return None
    header_number, header_line = lines[first_index - 1]
    header, column_count = header_line.split(), len(lines[first_index][1].split())
    names = [file_column, *header] if len(header) == column_count - 1 else header
    if len(names) != column_count:
        return None
    rows = {}
    for line_number, line in enumerate(text.split("\n")[header_number:], header_number + 1):
        cells = line.strip("\0\x1a").split()
        if len(cells) == column_count:
            rows[line_number] = cells
        elif delimited.has_content(cells) and cells != header and not cells[0].startswith("#"):
            raise InputError(
                f"{path}: line {line_number} has {len(cells)} cells, but the first row has "
                f"{column_count}."
            )
    return pd.DataFrame(list(rows.values()), index=list(rows), columns=names, dtype=object)


def _read_names_by_id(path: Path, encoding: str | None) -> pd.Series:
    lines = (line.strip() for line in read_text(path, encoding).split("\n"))
    try:
        names = {int(key): name for key, name in (line.split(None, 1) for line in lines if line)}
    except ValueError as error:
        raise InputError(f"{path}: each line must have an ID and a name ({error}).") from error
    return pd.Series(names, dtype=object)


def read_cub(files: list[Path], encoding: str | None, file_column: str) -> pd.DataFrame:
    """Return a row for each image, indexed by image ID. `files` come from `list_example_files`."""
    label_file, *metadata_files = files
    images, attributes, *split = (_read_names_by_id(file, encoding) for file in metadata_files)
    try:
        text = io.StringIO(read_text(label_file, encoding))
        labels = pd.read_csv(text, sep=r"\s+", header=None, usecols=range(3), dtype=np.int32)
        flags = labels.pivot(index=0, columns=1, values=2).loc[images.index, attributes.index]
        flag_columns = dict(zip(attributes, flags.astype(np.int8).to_numpy().T, strict=True))
    except (ValueError, KeyError) as error:
        raise InputError(
            f"{label_file} must have one line for each image and attribute, which starts with "
            f"their IDs and then 1 or 0: {str(error)[:_MAX_ERROR_LENGTH]}"
        ) from error
    columns = {file_column: images, "class": images.str.partition("/")[0]}
    if split:
        columns["is_training"] = split[0]
    return pd.DataFrame(columns | flag_columns, images.index)
