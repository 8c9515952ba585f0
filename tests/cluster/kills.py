"""Kill the workflow at random times, and check that it always ends with the same tables.

Usage: python tests/cluster/kills.py [KILL_COUNT]
"""

import os
import random
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))
from cavcore.io.hdf5 import open_hdf5
from cavcore.io.statistics import read_statistics
from studies import make_command, read_table_texts, run_workflow, write_stored_study

KILL_TARGETS = ("job", "snakemake", "group", "group")


def kill_after_delay(directory, config, delay, target):
    """Send SIGKILL to `target` after `delay` seconds. Return whether that stopped the run."""
    streams = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    process = subprocess.Popen(
        make_command(directory, config, fork=False),
        cwd=directory,
        start_new_session=True,
        **streams,
    )
    try:
        process.wait(delay)
        assert process.returncode == 0, "the run after a kill failed"
        return False
    except subprocess.TimeoutExpired:
        pass
    if target == "job":
        for job in psutil.Process(process.pid).children(recursive=True):
            try:
                job.kill()
            except psutil.NoSuchProcess:
                continue
        return process.wait() != 0
    (os.kill if target == "snakemake" else os.killpg)(process.pid, signal.SIGKILL)
    process.wait()
    return True


def assert_files_complete(directory, expected):
    for path in directory.glob("results/**/[!.]*.h5"):
        if ".partial" not in str(path):
            with open_hdf5(path) as file:
                assert len(file)
    for path in directory.glob("results/s/statistics/**/[!.]*.h5"):
        read_statistics(path)
    assert read_table_texts(directory).items() <= expected.items()


def main(min_kill_count):
    directory, rng = Path(tempfile.mkdtemp()), random.Random(0)
    config = write_stored_study(directory)
    run_workflow(directory, config, fork=False)  # compiles the solvers
    expected = read_table_texts(directory)
    shutil.rmtree(directory / "results")
    start = time.monotonic()
    run_workflow(directory, config, fork=False)
    duration, kill_count, study_count = time.monotonic() - start, 0, 0
    while kill_count < min_kill_count:
        shutil.rmtree(directory / "results")
        while kill_after_delay(
            directory, config, rng.uniform(0.5, 0.6 * duration), rng.choice(KILL_TARGETS)
        ):
            kill_count += 1
            assert_files_complete(directory, expected)
        assert read_table_texts(directory) == expected
        assert (directory / "results/s/report.html").read_text().rstrip().endswith("</html>")
        assert not list(directory.glob("results/**/*.partial"))
        study_count += 1
    print(f"{kill_count} kills; all {study_count} studies gave the expected tables")
    shutil.rmtree(directory)


if __name__ == "__main__":
    main(int(sys.argv[1]) if sys.argv[1:] else 30)
