"""Digests of settings and files, and file names derived from the user's names."""

import hashlib
import json
import re
from pathlib import Path
from typing import NamedTuple

_DIGEST_LENGTH = 12
KEY_PATTERN = "[0-9a-f]{12}"  # matches a result of `compute_digest`


class Fingerprint(NamedTuple):
    """The digest of an input's content, and the number of files that it consists of."""

    digest: str
    files: int


def compute_digest(*settings: object) -> str:
    """Return a short hexadecimal digest of JSON values and pydantic models."""
    text = json.dumps(
        settings, sort_keys=True, default=lambda model: model.model_dump(exclude_none=True)
    )
    return hashlib.sha256(text.encode()).hexdigest()[:_DIGEST_LENGTH]


def compute_file_digest(path: str | Path) -> bytes:
    """Return the SHA-256 of a file's content."""
    with open(path, "rb") as file:
        return hashlib.file_digest(file, "sha256").digest()


def make_slug(name: str) -> str:
    """Return a portable file name that is unique to `name`, also on case-insensitive systems."""
    if re.fullmatch(r"[a-z0-9][a-z0-9_.-]{0,59}", name):
        return name
    prefix = re.sub(r"[^a-z0-9]+", "_", name.lower()).strip("_")[:40]
    return f"{prefix}+{compute_digest(name)[:6]}"
