"""Which jobs rerun after a change."""

import os
import shutil

import h5py
import numpy as np
import pytest

from studies import (
    count_jobs,
    read_scores,
    read_table_texts,
    run_workflow,
    save_set,
    write_stored_study,
    write_user_snakefile,
)

DRAWING_RULES = {"draw_figures", "write_report"}


def get_activation_mtimes(directory):
    return {
        file: file.stat().st_mtime_ns for file in directory.glob("results/s/activations/**/*.h5")
    }


def test_a_copied_study_is_up_to_date(finished_study):
    assert not count_jobs(run_workflow(*finished_study))


@pytest.mark.parametrize("remaining", ["everything", "small files", "tables alone"])
def test_a_figure_option_only_redraws(finished_study, remaining, monkeypatch):
    directory, config = finished_study
    if remaining != "everything":
        for file in directory.rglob("*.h5"):
            file.unlink()
    if remaining == "tables alone":
        shutil.move(directory / "results/s/tables", directory / "tables")
        shutil.rmtree(directory / "results/s")
        shutil.copytree(
            directory / "tables", directory / "results/s/tables", copy_function=shutil.copy
        )
        for file in directory.glob("*.npz"):
            file.unlink()
    config["figures"]["formats"] = ["pdf"]
    targets, expected_rules = [], DRAWING_RULES
    if remaining != "tables alone":  # only that case draws all figures
        assert set(count_jobs(run_workflow(directory, config, "-n"))) == DRAWING_RULES
        targets, expected_rules = ["results/s/figures/scores.pdf"], {"draw_figure"}
    for module in ("torch", "numba", "h5py"):
        (directory / f"{module}.py").write_text("raise ImportError")
    monkeypatch.setenv("PYTHONPATH", str(directory))
    assert set(count_jobs(run_workflow(directory, config, *targets, fork=False))) == expected_rules
    assert (directory / "results/s/figures/scores.pdf").exists()


def test_a_user_rule_reruns_only_when_its_table_changes(finished_study):
    directory, config = finished_study
    options = {"snakefile": write_user_snakefile(directory)}
    assert count_jobs(run_workflow(directory, config, "significant", **options))["significant"] == 1
    config["seed"] = 1
    jobs = count_jobs(run_workflow(directory, config, "significant", **options))
    assert (jobs["extract"], jobs["tabulate_scores"], jobs["significant"]) == (0, 1, 1)
    assert not count_jobs(run_workflow(directory, config, "significant", **options))


def test_a_new_concept_extracts_only_itself(finished_study):
    directory, config = finished_study
    before = get_activation_mtimes(directory)
    save_set(directory / "new.npz", 25)
    config["concepts"]["new"] = "new.npz"
    run_workflow(directory, config, "scores")
    after = get_activation_mtimes(directory)
    assert before.items() < after.items()
    assert {file.parts[-3] for file in after.keys() - before} == {"concept.new"}
    assert not count_jobs(run_workflow(directory, config, "scores", "-n"))


@pytest.mark.parametrize(
    ("change", "expected_rules"),
    [
        ({"seed": 1}, {"fit_scores", "fit_variability"}),
        ({"cav": {"methods": ["hinge"]}}, {"fit_scores", "fit_variability"}),
        ({"variability": {"n_random": [7, 9]}}, {"fit_variability"}),
        ({"significance": {"permutations": 99, "level": 0.1}}, set()),
    ],
)
def test_a_changed_setting_reruns_its_dependent_rules(finished_study, change, expected_rules):
    directory, config = finished_study
    jobs = set(count_jobs(run_workflow(directory, config | change, "-n")))
    assert jobs & {"extract", "gram", "fit_scores", "fit_variability"} == expected_rules
    assert jobs > DRAWING_RULES


def test_a_file_target_is_never_stale(finished_study):
    directory, config = finished_study
    original = read_table_texts(directory)["scores.csv"]
    run_workflow(directory, config | {"seed": 1}, "results/s/tables/scores.csv")
    assert read_table_texts(directory)["scores.csv"] != original
    # Each layer has only the directory of the new key.
    assert len(list(directory.glob("results/s/statistics/scores/*/*"))) == 2
    run_workflow(directory, config, "results/s/tables/scores.csv")
    assert read_table_texts(directory)["scores.csv"] == original


def test_replaced_data_with_an_older_mtime(finished_study):
    directory, config = finished_study
    save_set(directory / "up.npz", 30, -0.8)
    os.utime(directory / "up.npz", (0, 0))
    run_workflow(directory, config, "scores")
    assert (read_scores(directory).direction == -1).all()


def test_effects_are_measured_again_only_if_they_could_change(finished_study):
    directory, config = finished_study
    assert "measure_findings" not in count_jobs(
        run_workflow(directory, config | {"seed": 1, "cav": {"runs": 3}}, "-n")
    )
    jobs = set(count_jobs(run_workflow(directory, config | {"effects": {"negligible": 0.5}}, "-n")))
    assert jobs - DRAWING_RULES == {
        *("measure_findings", "write_examples"),
        *(f"tabulate_{n}" for n in ("findings", "scores", "relative", "example_effects")),
    }


def test_forceall_extracts_every_set_though_only_one_is_new(finished_study):
    directory, config = finished_study
    before = get_activation_mtimes(directory)
    save_set(directory / "new.npz", 25)
    config["concepts"]["new"] = "new.npz"
    run_workflow(directory, config, "cavs", "--forceall")
    after = get_activation_mtimes(directory)
    assert len(after) == 10
    assert all(after[file] > mtime for file, mtime in before.items())


def test_a_new_layer_reruns_no_other_layer(finished_study):
    directory, config = finished_study
    run_workflow(directory, config | {"layers": ["narrow"]}, "scores")
    jobs = count_jobs(run_workflow(directory, config, "scores"))
    assert (jobs["extract"], jobs["gram"], jobs["fit_scores"]) == (1, 1, 1)


def test_arrays_in_another_hdf5_file_are_tracked(tmp_path):
    concepts = {"link": "link.h5", "virtual": "virtual.h5"}
    config = write_stored_study(tmp_path) | {"layers": ["narrow"], "concepts": concepts}
    rows = np.load(tmp_path / "up.npz")["activations/narrow"]
    with h5py.File(tmp_path / "link.h5", "w") as file:
        file["activations"] = h5py.ExternalLink("link_rows.h5", "/")
    with h5py.File(tmp_path / "virtual.h5", "w") as file:
        layout = h5py.VirtualLayout(rows.shape, rows.dtype)
        layout[:] = h5py.VirtualSource("virtual_rows.h5", "narrow", rows.shape)
        file.create_virtual_dataset("activations/narrow", layout)
    for sign in (1, -1):
        for name in concepts:
            with h5py.File(tmp_path / f"{name}_rows.h5", "w") as file:
                file["narrow"] = sign * rows
        run_workflow(tmp_path, config, "scores")
        assert list(read_scores(tmp_path).direction) == [sign] * 4


def get_result_mtimes(directory):
    return {path: path.stat().st_mtime_ns for path in directory.glob("results/**/*")}


def test_a_dry_run_writes_nothing(finished_study, tmp_path):
    directory, config = finished_study
    before = get_result_mtimes(directory)
    save_set(directory / "up.npz", 30, -0.8)
    jobs = count_jobs(run_workflow(directory, config | {"seed": 3, "figures": {"dpi": 50}}, "-n"))
    assert (jobs["extract"], jobs["gram"], jobs["write_report"]) == (1, 2, 1)
    assert get_result_mtimes(directory) == before
    assert count_jobs(run_workflow(directory, config | {"name": "new"}, "-n"))["fit_scores"] == 2
    assert not (directory / "results/new").exists()
