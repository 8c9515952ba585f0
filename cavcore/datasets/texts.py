"""Decoding text files, and cleaning the texts that are examples."""

import gzip
import re
import zlib
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np

from cavcore.datasets.example_set import Contents, Origins, make_object_array
from cavcore.utils.errors import InputError

_MAX_TEXT_BYTES = 1 << 30
_BYTE_ORDER_MARK = "\ufeff"
_DOS_END_OF_FILE = "\x1a"


def _decode_text(content: bytes, encoding: str | None) -> str | None:
    """Return None if `content` is not valid in `encoding`, or by default in UTF-8 or UTF-16."""
    if encoding:
        try:
            return content.decode(encoding)
        except UnicodeError:
            return None
    from charset_normalizer import from_bytes  # slow to load, and only text files need it

    match = from_bytes(
        content, cp_isolation=["utf_8", "utf_16"], threshold=10, preemptive_behaviour=False
    ).best()
    return None if match is None else str(match)


def read_text(path: Path, encoding: str | None) -> str:
    """Return the text of a plain or gzipped file, with normalized line endings.

    Without `encoding`, only UTF-8 and UTF-16 are accepted, because legacy code pages cannot be
    distinguished reliably. Raises InputError if the file cannot be read or decoded.
    """
    try:
        with gzip.open(path) if path.suffix.lower() == ".gz" else open(path, "rb") as file:
            content = file.read(_MAX_TEXT_BYTES + 1)
        if len(content) > _MAX_TEXT_BYTES:
            raise InputError(f"{path} has over 1 GiB of text. Use a subset, or save it as Parquet.")
        text = _decode_text(content, encoding)
    except (OSError, EOFError, zlib.error, LookupError) as error:
        raise InputError(f"{path} cannot be read: {error}.") from error
    if text is None:
        raise InputError(
            f"{path} is not {encoding or 'UTF-8'} text. Save it as UTF-8, or set the encoding "
            "next to its path, as in `encoding: cp1252`."
        )
    return re.sub(r"\r\n?", "\n", text.removeprefix(_BYTE_ORDER_MARK))


def is_text_pair(item: Any) -> bool:
    """Return whether `item` is a tuple or list of two strings."""
    is_pair = isinstance(item, tuple | list) and len(item) == 2
    return is_pair and all(isinstance(part, str) for part in item)


def clean_text(text: str) -> str:
    """Return `text` without the NULs of fixed-width exports, or "" if it is only whitespace."""
    text = text.strip("\0")
    return text if text.strip() else ""


def select_nonblank_texts(texts: Iterable[str], origins: Origins) -> Contents:
    """Apply `clean_text`, and return the texts that are not blank with their origins."""
    items = make_object_array(map(clean_text, texts))
    return Contents("texts", items[items != ""], origins.select_items(items != ""))


def _is_unevenly_padded_word_list(lines: list[str]) -> bool:
    """Return whether every line is one word, and the whitespace around the words varies."""
    if any(len(line.split(maxsplit=1)) > 1 for line in lines):
        return False
    paddings = {line.partition(line.strip())[::2] for line in lines if line.strip()}
    return len(paddings) > 1


def read_lines(path: Path, encoding: str | None) -> Contents:
    """Return each line that is not blank, with its whitespace but without its line terminator."""
    lines = read_text(path, encoding).removesuffix(_DOS_END_OF_FILE).split("\n")
    if _is_unevenly_padded_word_list(lines):
        lines = [line.strip() for line in lines]
    return select_nonblank_texts(lines, Origins("line", np.arange(len(lines)) + 1))
