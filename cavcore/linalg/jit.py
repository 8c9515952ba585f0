"""numba decorators, with a disk cache that many processes can share."""

import fcntl
import hashlib
import os
import tempfile
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any, TypeVar, cast

import numba
from filelock import FileLock

from cavcore.linalg._compat import jit_with_cache, lock_compilation

Function = TypeVar("Function", bound=Callable[..., Any])

# Reassociation lets sums vectorise. NaN and infinity keep their meaning, so failures stay visible.
_OPTIONS: dict[str, Any] = {
    "nogil": True,
    "fastmath": {"reassoc", "contract", "nsz"},
    "error_model": "numpy",
    "no_cfunc_wrapper": True,
}
_KERNEL_SOURCE_PATTERNS = (
    "linalg/_compat.py",
    "linalg/jit.py",
    "linalg/kernels.py",
    "linalg/simd.py",
    "cav/batch.py",
    "cav/solvers/*.py",
)


def list_kernel_sources() -> list[Path]:
    """Return the files that define compiled functions or anything that those use."""
    package = Path(__file__).parents[1]
    return sorted(file for pattern in _KERNEL_SOURCE_PATTERNS for file in package.glob(pattern))


@cache
def _create_cache_directory() -> tuple[Path, bool]:
    """Return the cache directory and whether other processes share it.

    Its name is a digest of all kernel sources, because numba checks only a kernel's own file.
    """
    sources = b"".join(file.read_bytes() for file in list_kernel_sources())
    user_cache = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    root = Path(os.environ.get("NUMBA_CACHE_DIR") or user_cache)
    directory = root / "cavcore" / hashlib.sha256(sources).hexdigest()[:12]
    try:
        directory.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryFile(dir=directory) as test_file:
            fcntl.flock(test_file, fcntl.LOCK_EX)
    except OSError:  # the directory is read-only, or its file system has no locks
        return Path(tempfile.mkdtemp(prefix="cavcore-")), False
    return directory, True


def jit_helper(function: Function) -> Function:
    """Compile a function that only compiled code calls."""
    return cast(Function, numba.njit(no_cpython_wrapper=True, **_OPTIONS)(function))


def jit_kernel(function: Function) -> Function:
    """Compile a function that Python calls, and cache it on disk."""
    directory, is_shared = _create_cache_directory()
    dispatcher = jit_with_cache(function, directory, _OPTIONS)
    if is_shared:
        lock = FileLock(directory / f"{function.__module__}.{function.__name__}.lock")
        lock_compilation(dispatcher, lock)
    return cast(Function, dispatcher)
