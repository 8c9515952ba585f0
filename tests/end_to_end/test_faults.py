"""Killed and interrupted runs, killed jobs, and wrong clocks."""

import os
import resource
import signal
import subprocess
import time

import numpy as np
import psutil
import pytest
from PIL import Image

from studies import (
    CLUSTER_OPTIONS,
    count_jobs,
    make_command,
    read_table_texts,
    run_workflow,
    save_set,
    write_stored_study,
)


def start_run(directory, config, *arguments, wait_for, output=subprocess.DEVNULL):
    """Start Snakemake in a new process group, and return it once a file matches `wait_for`."""
    streams = {"stdout": output, "stderr": output}
    process = psutil.Popen(
        make_command(directory, config, *arguments, fork=False),
        cwd=directory,
        start_new_session=True,
        # A shell's background job would pass on that it ignores SIGINT.
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
        **streams,
    )
    while not list(directory.glob(wait_for)):
        assert process.poll() is None, "Snakemake exited before a file matched `wait_for`"
        time.sleep(0.02)
    return process


def wait_for_exit(processes):
    deadline = time.monotonic() + 60
    for process in processes:
        while process.is_running() and process.status() != psutil.STATUS_ZOMBIE:
            assert time.monotonic() < deadline
            time.sleep(0.05)


@pytest.mark.parametrize("kill", [os.killpg, os.kill])
def test_a_run_resumes_after_sigkill(finished_study, kill):
    directory, config = finished_study
    config |= {"name": "again", "layers": ["narrow"]}
    process = start_run(directory, config, "scores", wait_for="results/again/logs/fit_scores*")
    processes = [process, *process.children(recursive=True)]
    for child in processes[1:]:
        child.suspend()  # so that the job cannot finish before the signal
    kill(process.pid, signal.SIGKILL)
    process.wait()
    if kill is os.kill:
        for child in processes[1:]:
            if child.is_running():
                child.resume()
    wait_for_exit(processes)
    # The job exited with Snakemake, before it wrote its output.
    assert not list(directory.glob("results/again/statistics/scores/**/*.h5"))
    run_workflow(directory, config, "scores")
    lines = [
        read_table_texts(directory, name)["scores.csv"].splitlines()[:5] for name in ("again", "s")
    ]
    assert [line.split(",")[:9] for line in lines[0]] == [line.split(",")[:9] for line in lines[1]]


def test_a_concurrent_run_is_rejected(tmp_path):
    config = write_stored_study(tmp_path) | {"layers": ["narrow"]}
    config["cav"]["methods"] = ["dom"]
    process = start_run(tmp_path, config, "scores", wait_for="results/s/logs/extract*")
    process.suspend()
    assert "Another run is writing" in run_workflow(
        tmp_path, config | {"seed": 1}, "scores", fails=True
    )
    run_workflow(tmp_path, config | {"concepts": {"other": "down.npz"}}, "-n")
    process.resume()
    assert process.wait() == 0
    assert ",up," in read_table_texts(tmp_path)["scores.csv"]


def test_a_lock_of_another_host_needs_unlock(finished_study):
    directory, config = finished_study
    (directory / "results/s/state/lock").write_text("node7")
    assert "on node7 did not finish" in run_workflow(directory, config, fails=True)
    run_workflow(directory, config, "--unlock")
    assert not count_jobs(run_workflow(directory, config))


def test_drawing_processes_exit_when_snakemake_is_killed(finished_study):
    directory, config = finished_study
    config["figures"]["dpi"] = 150
    pattern = "results/s/state/.staging*/*.png"
    process = start_run(directory, config, wait_for=pattern)
    processes = process.children(recursive=True)
    process.kill()
    process.wait()
    wait_for_exit(processes)
    assert len(list(directory.glob(pattern))) < len(list(directory.glob("results/s/figures/*.png")))


def test_two_sigints_while_drawing_keep_the_old_figures(finished_study):
    directory, config = finished_study
    figures = directory / "results/s/figures"
    before = {file.name: file.read_bytes() for file in figures.iterdir()}
    config["figures"]["dpi"] = 150
    process = start_run(directory, config, wait_for="results/s/state/.staging*/*.png")
    processes = [process, *process.children(recursive=True)]
    for _ in range(2):
        os.killpg(process.pid, signal.SIGINT)
        time.sleep(0.05)
    wait_for_exit(processes)
    process.wait()
    assert {file.name: file.read_bytes() for file in figures.iterdir()} == before
    config["figures"]["dpi"] = 50
    run_workflow(directory, config, "results/s/figures/scores.png")
    assert Image.open(figures / "scores.png").info["dpi"][0] == pytest.approx(50, abs=0.1)
    assert not list(directory.glob("results/**/*.partial"))


@pytest.mark.parametrize("signal_name", ["TERM", "KILL"])
def test_a_job_that_the_scheduler_kills_is_retried_with_more_memory(
    tmp_path, monkeypatch, signal_name
):
    monkeypatch.setenv("SIGNAL", signal_name)
    monkeypatch.setenv("CAVCORE_SILENT_SECONDS", "8" if signal_name == "KILL" else "3600")
    run_workflow(
        tmp_path,
        write_stored_study(tmp_path) | {"layers": ["narrow"], "cav": {"methods": "dom"}},
        "cavs",
        *CLUSTER_OPTIONS,
        fork=False,
    )
    first_megabytes, retry_megabytes = map(
        int, (tmp_path / "extract_memory.log").read_text().split()
    )
    assert retry_megabytes == pytest.approx(2 * first_megabytes, abs=2)
    assert (tmp_path / "results/s/cavs/narrow.h5").exists()


def test_a_study_over_the_memory_limit_fails_before_extraction(tmp_path):
    output = run_workflow(
        tmp_path, write_stored_study(tmp_path) | {"run": {"memory_gb": 0.1}}, fails=True
    )
    assert "GB of memory" in "\n".join(output.strip().splitlines()[-8:])
    assert "Traceback" not in output
    assert set(count_jobs(output)) == {"check"}


def test_a_failed_write_of_the_last_chunk_leaves_no_shard(tmp_path):
    config, rows = (
        write_stored_study(tmp_path) | {"layers": ["x"]},
        np.ones((32, 20_480), np.float32),
    )
    for name in ("pool", "up", "down"):
        np.savez(tmp_path / name, **{"activations/x": rows})
    np.savez(tmp_path / "class", **{"gradients/x": rows})
    process = subprocess.run(
        make_command(tmp_path, config, "scores", fork=False),
        cwd=tmp_path,
        capture_output=True,
        text=True,
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (rows.nbytes, rows.nbytes)),
    )
    assert "File too large" in next(tmp_path.glob("results/s/logs/extract*.error")).read_text()
    assert "SIGSEGV" not in process.stderr
    assert not [path for path in tmp_path.glob("results/s/activations/x/**/*") if path.is_file()]


def test_an_interrupt_of_snakemake_alone_is_reported(tmp_path):
    config = write_stored_study(tmp_path) | {"layers": ["narrow"]}
    with open(tmp_path / "output", "w") as output:
        process = start_run(tmp_path, config, wait_for="results/s/logs/check.log", output=output)
        process.send_signal(signal.SIGINT)
        assert process.wait() != 0
    assert "The run was interrupted" in (tmp_path / "output").read_text().splitlines()[-1]


def test_outdated_results_with_a_future_date_are_redone(finished_study):
    directory, config = finished_study
    results, future = directory / "results/s", time.time() + 3600
    for pattern in ("state/checked.json", "figures/scores.png", "benchmarks/*"):
        for path in results.glob(pattern):
            os.utime(path, (future, future))
    width = Image.open(results / "figures/scores.png").width
    config["figures"]["dpi"] *= 2
    run_workflow(directory, config, "results/s/figures/scores.png")
    assert Image.open(results / "figures/scores.png").width == 2 * width
    output = run_workflow(directory, config | {"concepts": {"up": "up.npz"}}, "findings")
    assert count_jobs(output)["check"] == 1


def test_too_many_fits_are_refused_before_any_result_is_withdrawn(finished_study):
    directory, config = finished_study
    before = read_table_texts(directory)
    save_set(directory / "up.npz", 30, -0.8)
    config |= {"cav": {"runs": 100_000}, "significance": {"permutations": 1_000_000}}
    assert "fits per layer" in run_workflow(directory, config, fails=True)
    assert read_table_texts(directory) == before
