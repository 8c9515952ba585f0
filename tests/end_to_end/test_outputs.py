"""Results with fixed names are current or withdrawn, and users' files are not modified."""

import re
import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from studies import count_jobs, list_result_files, read_table_texts, run_workflow, save_set


def test_cleanup_deletes_unused_files_and_keeps_user_files(finished_study):
    directory, config = finished_study
    results = directory / "results/s"
    user_files = ["cavs/user.npy", "figures/edited.svg", "figures/scores_2.png", "tables/user.csv"]
    user_files += ["activations/narrow/concept.up/notes.txt", "gram/user.h5"]
    for name in user_files:
        (results / name).write_text("user")
    shutil.copy(results / "cavs/narrow.h5", results / "cavs/backup.h5")
    (results / "figures/uncertainty.png").write_text("edited")
    run_workflow(directory, config | {"layers": ["narrow"], "concepts": {"a": "up.npz"}})
    assert [(results / name).read_text() for name in user_files] == ["user"] * len(user_files)
    assert {file.name for file in results.glob("cavs/*.h5")} == {"narrow.h5", "backup.h5"}
    assert not (results / "figures/relative_scores.png").exists()
    assert Image.open(results / "figures/uncertainty.png").format == "PNG"
    outdated_files = filter(Path.is_file, results.glob("outdated/**/*"))
    assert [file.read_text() for file in outdated_files] == ["edited"]
    unused = {path for path in results.rglob("*") if "wide" in path.name or ".up" in path.name}
    assert {path for path in unused if path.parent.name not in ("logs", "benchmarks")} == {
        results / "activations/narrow/concept.up"
    }
    assert len(list(results.glob("logs/gram.*"))) == 1
    links = re.findall(r'href="([^"]+)" download', (results / "report.html").read_text())
    assert "tables/findings.csv" in links
    assert all((results / link).is_file() for link in links)
    assert (results / "tables/example_effects.csv").is_file()


def test_new_scores_withdraw_the_old_results(finished_study):
    directory, config = finished_study
    before, old_tables = list_result_files(directory), read_table_texts(directory)
    save_set(directory / "up.npz", 30, -0.8)
    run_workflow(directory, config, "scores")
    assert list_result_files(directory) == {
        f"tables/{name}"
        for name in ("scores.json", "scores.csv", "uncertainty.csv", "examples.csv", "layers.csv")
    }
    withdrawn = directory / "results/s/outdated"
    assert (withdrawn / "tables/relative_scores.csv").read_text() == old_tables[
        "relative_scores.csv"
    ]
    assert (withdrawn / "report.html").exists()
    run_workflow(directory, config)
    assert list_result_files(directory) == before
    assert not withdrawn.exists()


def test_a_setting_withdraws_only_the_results_that_depend_on_it(finished_study):
    directory, config = finished_study
    before = list_result_files(directory)
    run_workflow(directory, config | {"significance": {"permutations": 99, "level": 0.2}}, "scores")
    assert before - list_result_files(directory) == {
        *("tables/overlap.csv", "tables/model_differences.csv"),
        *("report.html", "tables/relative.json", "tables/relative_scores.csv"),
        *(
            f"tables/{name}"
            for name in ("findings.json", "findings.csv", "effects.csv", "top_classes.csv")
        ),
        *(
            f"figures/{name}.png"
            for name in ("findings", "effects", "scores", "relative_scores", "uncertainty")
        ),
        "figures/figures.json",
    }


@pytest.mark.parametrize("failing_rule", ["check", "extract"])
def test_a_failed_run_on_new_data_leaves_no_old_result(finished_study, failing_rule):
    directory, config = finished_study
    valid_content, before = (
        (directory / "up.npz").read_bytes(),
        read_table_texts(directory)["scores.csv"],
    )
    if failing_rule == "check":
        (directory / "up.npz").write_text("truncated")
    else:
        save_set(directory / "up.npz", 30, np.nan)
    assert f"Error in rule {failing_rule}" in run_workflow(directory, config, fails=True)
    assert not list_result_files(directory)
    (directory / "up.npz").write_bytes(valid_content)
    assert set(count_jobs(run_workflow(directory, config, "scores"))) == {
        "check",
        "tabulate_scores",
    }
    assert read_table_texts(directory)["scores.csv"] == before


def test_one_figure_by_its_path(finished_study):
    directory, config = finished_study
    results = directory / "results/s"
    assert not count_jobs(run_workflow(directory, config, "results/s/figures/scores.png"))
    assert set(count_jobs(run_workflow(directory, config, "results/s/figures/borderline.svg"))) == {
        "draw_figure"
    }
    width = Image.open(results / "figures/scores.png").width
    config["figures"]["dpi"] = 80
    assert set(count_jobs(run_workflow(directory, config, "results/s/figures/scores.png"))) == {
        "draw_figure"
    }
    assert Image.open(results / "figures/scores.png").width == 2 * width
    jobs = count_jobs(run_workflow(directory, config | {"seed": 1}, "results/s/figures/scores.png"))
    assert set(jobs) == {"fit_scores", "tabulate_scores", "draw_figure"}
    assert not (results / "figures/borderline.svg").exists()
    output = run_workflow(
        directory, config | {"seed": 1}, "results/s/figures/scores_2.png", fails=True
    )
    assert "has pages 1 to 1" in output


def test_an_edited_result_is_backed_up_in_a_forced_rerun(finished_study):
    directory, config = finished_study
    results = directory / "results/s"
    for name in ("report.html", "cavs/narrow.h5"):
        (results / name).write_text("edited")
    run_workflow(directory, config, "--forcerun", "export_cavs", "write_report")
    assert [file.read_text() for file in results.glob("outdated/**/*.kept-*")] == ["edited"] * 2
    assert "<html" in (results / "report.html").read_text()


def test_deleted_results_are_scheduled(finished_study):
    """test_integrity.py rebuilds them, in a run that draws the figures in any case."""
    directory, config = finished_study
    for name in ("figures/surround.png", "cavs/narrow.h5"):
        (directory / "results/s" / name).unlink()
    jobs = count_jobs(run_workflow(directory, config, "-n"))
    assert set(jobs) == {"export_cavs", "draw_figures", "write_report"}


def test_tables_are_kept_if_their_data_are_missing_and_the_config_changes(finished_study):
    directory, config = finished_study
    before = list_result_files(directory)
    shutil.rmtree(directory / "results/s/activations")
    (directory / "pool.npz").unlink()
    assert "pool.npz does not exist" in run_workflow(directory, config | {"seed": 1}, fails=True)
    assert "pool.npz does not exist" in run_workflow(directory, config, "--forceall", fails=True)
    assert list_result_files(directory) == before
