"""Every use of numba's private API. tests/unit/linalg/test_compat.py fails if one changes."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import numba
from filelock import BaseFileLock
from numba.core import cgutils, codegen
from numba.core.compiler_lock import global_compiler_lock

# Only `cgutils` generates the LLVM code that addresses an array element or unpacks a tuple.
get_item_pointer, unpack_tuple = cgutils.get_item_pointer, cgutils.unpack_tuple
VOID_POINTER = cgutils.voidptr_t


def get_cpu_features() -> str:
    """Return the LLVM features that numba compiles for, which no public function reports."""
    return numba.config.CPU_FEATURES or codegen.get_host_cpu_features()


def jit_with_cache(function: Callable[..., Any], directory: Path, options: dict[str, Any]) -> Any:
    """Return a dispatcher that caches in `directory`.

    numba has only a global setting for the directory, which it reads when it decorates a function.
    """
    previous_directory, numba.config.CACHE_DIR = numba.config.CACHE_DIR, str(directory)
    try:
        return numba.njit(cache=True, **options)(function)
    finally:
        numba.config.CACHE_DIR = previous_directory


def lock_compilation(dispatcher: Any, lock: BaseFileLock) -> None:
    """Make `dispatcher` hold `lock` while it compiles a signature or loads it from the cache.

    numba's cache index has no lock, so two processes can store code under the wrong signature.
    """
    compile_signature = dispatcher.compile

    def compile_with_lock(signature: Any) -> Any:
        # A nested compilation already holds numba's lock, so this order prevents a deadlock.
        with global_compiler_lock, lock:
            return compile_signature(signature)

    dispatcher.compile = compile_with_lock
