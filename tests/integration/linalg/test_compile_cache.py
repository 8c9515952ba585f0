"""The disk cache of compiled kernels, as concurrent processes use it."""

import os
import subprocess
import sys

# The mean difference needs the kernel that compiles fastest, once for each dtype.
FIT_SCRIPT = """
import sys, numpy as np, cavcore
from cavcore.linalg.kernels import combine_rows_batch
rows = np.arange(8, dtype=sys.argv[1]).reshape(4, 2)
assert cavcore.fit_cavs(rows[2:], rows[:2], [[0, 1]], "dom").vectors().min() > 0
print(sum(combine_rows_batch.stats.cache_misses.values()))
"""


def count_compilations(cache_directory, dtypes):
    """Fit in one concurrent process for each dtype, and return the total of their cache misses."""
    environment = os.environ | {"NUMBA_CACHE_DIR": str(cache_directory)}
    processes = [
        subprocess.Popen(
            [sys.executable, "-c", FIT_SCRIPT, dtype], env=environment, stdout=subprocess.PIPE
        )
        for dtype in dtypes
    ]
    return sum(int(process.communicate()[0]) for process in processes)


def test_concurrent_processes_compile_each_signature_once(tmp_path):
    assert count_compilations(tmp_path, ["float32", "float64"] * 2) == 2
    assert count_compilations(tmp_path, ["float32", "float64"]) == 0
    assert list(tmp_path.rglob("*.nbi"))  # not next to the source, which may be read-only


def test_unwritable_cache_directory_falls_back_to_a_temporary_one(tmp_path):
    (tmp_path / "file").touch()
    assert count_compilations(tmp_path / "file", ["float32"]) == 1
