"""What a run shows in the terminal."""

import subprocess

import pytest
import yaml

from studies import get_forking_python, run_workflow


def run_cli(directory, config, *arguments, fails=False):
    (directory / "s.yaml").write_text(yaml.safe_dump(config, sort_keys=False))
    process = subprocess.run(
        [get_forking_python(), "-m", "cavcore.cli", "run", "s.yaml", *arguments],
        cwd=directory,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )
    assert (process.returncode != 0) == fails, process.stdout
    return process.stdout.strip().splitlines()


def test_every_run_ends_on_the_findings_and_the_report(finished_study):
    (finished_study[0] / "results/s/report.html").unlink()
    brief, full = run_cli(*finished_study), run_cli(*finished_study, "--full-output")
    assert any("Writing the report" in line for line in brief)
    assert len(brief) < 15
    assert any("Nothing to be done" in line for line in full)
    for lines in (brief, full, run_workflow(*finished_study).splitlines()):
        assert lines[-1] == "Report: results/s/report.html"
        assert any(
            line.startswith("  up is associated with a shift at the layer") for line in lines[-6:]
        )


def test_a_dry_run_shows_snakemakes_own_output(finished_study):
    directory, config = finished_study
    lines = run_cli(directory, config | {"seed": 1}, "-n")
    assert "rule fit_scores:" in lines
    assert not any("Findings" in line for line in lines)


@pytest.mark.parametrize("change", [{"seeed": 1}, {"random": "gone.npz"}, {"layers": ["narow"]}])
def test_an_error_is_one_message(finished_study, change):
    directory, config = finished_study
    quiet = ["--quiet", "all"] * ("random" in change)
    lines = run_cli(directory, config | change, *quiet, fails=True)
    assert sum("cavcore stopped" in line for line in lines) == 1
    assert len(lines) <= 5
    assert not any(word in line for line in lines for word in (".smk", ".py", "Findings"))


def test_a_snakemake_error_is_shown(finished_study):
    assert "nonsense" in "".join(run_cli(*finished_study, "nonsense", fails=True))
