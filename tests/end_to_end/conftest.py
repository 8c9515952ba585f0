import copy
import os
import shutil

import pytest
import yaml
from filelock import FileLock

from studies import copy_project, run_workflow, write_stored_study


@pytest.fixture(scope="session")
def shared_study(tmp_path_factory):
    """A finished study that no test may change. The first worker that needs it runs it."""
    root = tmp_path_factory.getbasetemp()
    directory = (root.parent if "PYTEST_XDIST_WORKER" in os.environ else root) / "shared_study"
    with FileLock(directory.with_suffix(".lock")):
        if not (directory / "results/s/report.html").exists():
            directory.mkdir(exist_ok=True)
            run_workflow(directory, write_stored_study(directory))
    return directory, yaml.safe_load((directory / "s.yaml").read_text())


@pytest.fixture
def finished_study(shared_study, tmp_path):
    """The directory and config of that study, copied as to another machine: without .snakemake/."""
    directory, config = shared_study
    shutil.copytree(directory, tmp_path / "copy", ignore=shutil.ignore_patterns(".snakemake"))
    return tmp_path / "copy", copy.deepcopy(config)


@pytest.fixture
def copied_snakefile(tmp_path):
    """The Snakefile of a copy of the project, which a test may edit."""
    return copy_project(tmp_path / "new")
