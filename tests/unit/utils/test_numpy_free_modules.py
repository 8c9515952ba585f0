"""The modules that the workflow imports without NumPy, or without SciPy."""

import subprocess
import sys

MODULES = [
    "config.loading",
    "config.study",
    *(f"utils.{name}" for name in ("digests", "errors", "files", "system", "threads", "versions")),
    *(f"io.{name}" for name in ("checksums", "integrity", "provenance", "records")),
    "visualization.figures.registry",
    "visualization.report.summary",
]


def test_shared_modules_load_without_numpy():
    imports = ", ".join(f"cavcore.{module}" for module in MODULES)
    code = f"import sys; sys.modules['numpy'] = None; import {imports}"
    subprocess.run([sys.executable, "-c", code], check=True)


def test_the_pages_load_without_the_libraries_that_their_conda_environment_lacks():
    pages = "cavcore.visualization.report.examples_page, cavcore.visualization.report.report_page"
    code = f"import sys; sys.modules.update(scipy=None, numba=None, tqdm=None); import {pages}"
    subprocess.run([sys.executable, "-c", code], check=True)
