"""The behaviour of Snakemake that `cavcore/workflow/_compat.py` works around."""

import os

import pytest

from studies import count_jobs, run_workflow

SNAKEFILE = """
from cavcore.workflow._compat import clear_checkpoint_reasons

def wait_for_check(wildcards):
    checkpoints.check.get()
    if config["clear_reasons"]:
        clear_checkpoint_reasons(workflow)
    return []

rule downstream:
    input: "table"
    output: touch("summary")

rule tabulate:
    input: wait_for_check
    output: touch("table")

checkpoint check:
    input: "run_id"
    output: touch("inspection")
"""


@pytest.mark.parametrize(
    ("clear_reasons", "expected"), [(False, {"check", "downstream"}), (True, {"check"})]
)
def test_a_checkpoint_reruns_downstream_rules_unless_cleared(tmp_path, clear_reasons, expected):
    """If the case without `clear_checkpoint_reasons` fails, that function can be removed."""
    (tmp_path / "Snakefile").write_text(SNAKEFILE)
    for mtime, name in enumerate(["inspection", "table", "summary", "run_id"], 1):
        (tmp_path / name).touch()
        os.utime(tmp_path / name, (mtime, mtime))
    config = {"name": "s", "clear_reasons": clear_reasons}
    assert set(count_jobs(run_workflow(tmp_path, config, snakefile="Snakefile"))) == expected
