"""Atomic writes, errors of the file system, and small JSON files."""

import errno
import glob
import json
import os
import re
import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryFile
from typing import Any, TypeVar

from pydantic import BaseModel

from cavcore.utils.errors import InputError

ModelT = TypeVar("ModelT", bound=BaseModel)
_FULL_DISK_ADVICE = "Free some disk space and run again; finished work is kept."
_PERMISSION_ADVICE = "Change the permissions, or work in a directory that is writable."
_ADVICE_BY_ERRNO = dict.fromkeys((errno.ENOSPC, errno.EDQUOT, errno.EFBIG), _FULL_DISK_ADVICE)
_ADVICE_BY_ERRNO |= dict.fromkeys((errno.EACCES, errno.EPERM, errno.EROFS), _PERMISSION_ADVICE)


class StorageError(InputError):
    """A full disk, or a path without the necessary permissions."""


def _get_errno(error: OSError | RuntimeError) -> int | None:
    # h5py raises some failed writes as RuntimeError, with the errno only in the message.
    match = re.search(r"\berrno = (\d+)", str(error))
    return int(match[1]) if match else getattr(error, "errno", None)


@contextmanager
def wrap_write_errors(path: str | Path) -> Iterator[None]:
    """Raise `StorageError` for a full disk or a denied access while the block writes `path`."""
    try:
        yield
    except (OSError, RuntimeError) as error:
        if (code := _get_errno(error)) is None or code not in _ADVICE_BY_ERRNO:
            raise
        filename = str(getattr(error, "filename", None) or path)
        failed_path = path if ".partial" in filename else filename
        failed, target = Path(failed_path).absolute(), Path(path).absolute()
        if not (failed.is_relative_to(target) or target.is_relative_to(failed)):
            raise  # the block may also read other files
        raise StorageError(
            f"{failed_path} cannot be written: {os.strerror(code)}. {_ADVICE_BY_ERRNO[code]}"
        ) from error


@contextmanager
def wrap_os_errors() -> Iterator[None]:
    """Raise `InputError`, with the file's name, for an `OSError` in the block."""
    try:
        yield
    except OSError as error:
        raise InputError(f"{error.filename} cannot be read: {error.strerror}.") from error


def remove_path(path: Path) -> None:
    """Remove a file, a symbolic link or a directory tree, if it exists."""
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path, ignore_errors=True)
    else:
        path.unlink(missing_ok=True)


@contextmanager
def write_atomically(path: str | Path) -> Iterator[Path]:
    """Yield a temporary path for a file or directory, and rename it to `path` on success.

    Parent directories are created. Raises `StorageError` for a full disk or a denied access.
    """
    path = Path(path)
    temporary_path = path.with_name(f".{path.name}.{uuid.uuid4().hex[:8]}.partial")
    with wrap_write_errors(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        # A killed job leaves its temporary file behind.
        for stale_path in path.parent.glob(f".{glob.escape(path.name)}.*.partial"):
            remove_path(stale_path)
        try:
            yield temporary_path
            if temporary_path.is_dir():
                remove_path(path)
            os.replace(temporary_path, path)
        finally:
            remove_path(temporary_path)


def check_writable(directory: Path, byte_count: int = 0) -> None:
    """Raise `StorageError` unless a new file of `byte_count` bytes can be written there."""
    with wrap_write_errors(directory), TemporaryFile(dir=directory, suffix=".partial") as file:
        file.write(os.urandom(byte_count))


def write_text(path: str | Path, text: str) -> None:
    """Write `text` atomically, in UTF-8."""
    with write_atomically(path) as temporary_path:
        temporary_path.write_text(text, encoding="utf-8")


def write_json(path: str | Path, content: object, **options: Any) -> None:
    """Write `content` atomically. `options` are passed to `json.dumps`."""
    write_text(path, json.dumps(content, **options) + "\n")


def read_json(path: Path) -> dict[str, Any]:
    """Read a JSON object that serves as a cache. Return {} if the file is missing or invalid."""
    try:
        content = json.loads(path.read_bytes())
    except (OSError, ValueError):
        return {}
    return content if isinstance(content, dict) else {}


def read_json_model(path: Path, model_class: type[ModelT]) -> ModelT | None:
    """Read a pydantic model. Return None if the file is missing or does not validate."""
    try:
        return model_class.model_validate_json(path.read_bytes())
    except (OSError, ValueError):
        return None


def write_json_model(path: str | Path, content: BaseModel) -> None:
    """Write a pydantic model atomically as JSON."""
    write_text(path, content.model_dump_json())
