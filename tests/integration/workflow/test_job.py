"""The context in which a job's script runs."""

import subprocess
import sys


def test_a_job_ends_on_its_error_and_shows_no_leaks(tmp_path):
    program = (
        "import contextlib, sys\n"
        "from cavcore.workflow.job import run_as_job\n"
        "with run_as_job('logs/job.log'), contextlib.suppress(ImportError): import triton\n"
        "sys.exit('the cause')"
    )
    (tmp_path / "logs").mkdir()
    command = [sys.executable, "-c", program]
    process = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert (process.returncode, process.stderr) == (1, "the cause\n")
