"""Parsing a table from JSON Lines, in which each line is a JSON object."""

import json
from collections.abc import Iterator
from functools import cache
from pathlib import Path
from typing import Any

import pandas as pd

from cavcore.datasets.tables.columns import normalize_column_name
from cavcore.utils.errors import InputError


def _flatten_record(record: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Yield column names and values. A nested object gives names such as `meta.source`."""
    for key, value in record.items():
        if isinstance(value, dict):
            yield from _flatten_record(value, f"{prefix}{key}.")
        else:
            yield prefix + key, tuple(map(json.dumps, value)) if isinstance(value, list) else value


def _parse_record(path: Path, line_number: int, line: str) -> dict[str, Any]:
    try:
        record = json.loads(line, strict=False)
    except (ValueError, RecursionError) as error:
        reason = getattr(error, "msg", "nested too deeply")
        raise InputError(
            f"{path}: line {line_number} is not JSON ({reason}). Each line must be one complete "
            "object."
        ) from error
    if not isinstance(record, dict):
        raise InputError(
            f'{path}: line {line_number} must be an object, such as {{"text": "..."}}.'
        )
    return dict(_flatten_record(record))


def parse_json_lines(path: Path, text: str) -> pd.DataFrame:
    """Return a row for each line of `text`, indexed by line number. `path` is for error messages.

    Keys with the same normalized name share a column, unless they occur in the same record.
    """
    rows = {}
    first_spellings: dict[str, str] = {}
    normalize_name = cache(normalize_column_name)
    for line_number, line in enumerate(text.split("\n"), 1):
        if line := line.strip("\ufeff\0\x1a \t"):
            record = _parse_record(path, line_number, line)
            row = {first_spellings.setdefault(normalize_name(k), k): v for k, v in record.items()}
            rows[line_number] = row if len(row) == len(record) else record
    if not rows:
        raise InputError(f"{path} is empty.")
    return pd.DataFrame(list(rows.values()), index=list(rows), dtype=object)
