"""The checksum that a JSON, HDF5 or safetensors file carries in its first bytes.

A writer includes `PLACEHOLDER` near the start of the file, and `write_checksummed` fills it in.
The checksum covers the file's name, so a valid file that is copied over another does not match.
"""

import json
import os
import re
import zlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from enum import StrEnum
from pathlib import Path
from typing import Any, BinaryIO

from cavcore.utils.digests import KEY_PATTERN
from cavcore.utils.files import write_atomically

PLACEHOLDER = "cavcore-crc32:00000000"
USER_BLOCK_BYTES = 512  # the start of an HDF5 file that the library leaves to the application

_CHECKSUM = re.compile(rb"cavcore-crc32:([0-9a-f]{8})")
_DIGIT_COUNT = 8
_HEADER_BYTES, _BLOCK_BYTES = 4096, 1 << 20
# While a file is open for writing, HDF5 changes the superblock's status flags and its checksum.
_HDF5_SIGNATURE, _HDF5_VOLATILE_OFFSETS = b"\x89HDF", (11, 44, 45, 46, 47)


class Integrity(StrEnum):
    """The result of comparing a file with its checksum or digest."""

    INTACT = "intact"
    MODIFIED = "modified"
    UNKNOWN = "unknown"  # there is no checksum to compare with


def _compute_checksum(file: BinaryIO, header: bytes, field: slice, path: Path) -> bytes:
    """Return the CRC-32 of `header` without `field`, of the rest of `file`, and of its name."""
    masked = bytearray(header)
    masked[field] = b"0" * _DIGIT_COUNT
    if header.startswith(_HDF5_SIGNATURE, USER_BLOCK_BYTES):
        for offset in _HDF5_VOLATILE_OFFSETS:
            masked[USER_BLOCK_BYTES + offset : USER_BLOCK_BYTES + offset + 1] = b"0"
    # Intermediate files have names such as 0.h5, and differ in their directory's key.
    key = path.parent.name if re.fullmatch(KEY_PATTERN, path.parent.name) else ""
    checksum = zlib.crc32(os.fsencode(key + path.name) + masked)
    while block := file.read(_BLOCK_BYTES):
        checksum = zlib.crc32(block, checksum)
    return b"%08x" % checksum


def verify_checksum(path: Path) -> Integrity:
    """Compare a file with the checksum that it embeds."""
    with open(path, "rb") as file:
        header = file.read(_HEADER_BYTES)
        if not (match := _CHECKSUM.search(header)):
            return Integrity.UNKNOWN
        is_equal = match[1] == _compute_checksum(file, header, slice(*match.span(1)), path)
    return Integrity.INTACT if is_equal else Integrity.MODIFIED


@contextmanager
def write_checksummed(path: str | Path) -> Iterator[Path]:
    """Like `write_atomically`, for a file that the block writes with `PLACEHOLDER` in it."""
    with write_atomically(path) as temporary_path:
        yield temporary_path
        with open(temporary_path, "r+b") as file:
            header = file.read(_HEADER_BYTES)
            end = header.index(PLACEHOLDER.encode()) + len(PLACEHOLDER)
            checksum = _compute_checksum(file, header, slice(end - _DIGIT_COUNT, end), Path(path))
            file.seek(end - _DIGIT_COUNT)
            file.write(checksum)


def write_checksummed_json(path: str | Path, content: Mapping[str, Any], **options: Any) -> None:
    """Write a JSON object with a checksum as its first key. `options` go to `json.dumps`."""
    with write_checksummed(path) as temporary_path:
        text = json.dumps({"checksum": PLACEHOLDER, **content}, **options)
        temporary_path.write_text(text + "\n", encoding="utf-8")
