"""Modules that short jobs import must not load large libraries."""

import subprocess
import sys

import pytest


@pytest.mark.parametrize(
    ("modules", "libraries"),
    [
        ("cavcore.datasets.paths, cavcore.datasets.design", {"numpy"}),
        ("cavcore.datasets.loading", {"pandas", "h5py", "PIL", "torch", "unittest.mock"}),
    ],
)
def test_importing_does_not_load_the_libraries(modules, libraries):
    command = [sys.executable, "-c", f"import sys, {modules}; print(*sys.modules)"]
    assert libraries.isdisjoint(subprocess.check_output(command, text=True).split())
