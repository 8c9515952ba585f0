"""Whole studies: the default one, unusual names, bad input, a module and a cluster."""

import html
import subprocess

import h5py
import pandas as pd
import pytest

from studies import (
    CLUSTER_OPTIONS,
    ROOT,
    count_jobs,
    get_forking_python,
    read_scores,
    read_table_texts,
    run_workflow,
    write_stored_study,
)


def test_the_default_study(tmp_path):
    command = [get_forking_python(), "-m", "cavcore.cli", "run"]
    output = subprocess.check_output(command, cwd=tmp_path, text=True, stderr=subprocess.STDOUT)
    assert len(output.splitlines()) <= 35
    assert "female lowers “high income”" in output
    table = read_scores(tmp_path, "adult").set_index(["layer", "concept", "method"]).sort_index()
    assert len(table) == 2 * 5 * 3
    assert table.uncertified_fits.sum() == 0
    for concept, direction in (("married", 1), ("graduate degree", 1), ("under 25", -1)):
        rows = table.loc["layer2", concept]
        assert rows.significant.all()
        assert (rows.direction == direction).all()
    results = tmp_path / "results" / "adult"
    findings = pd.read_csv(results / "tables" / "findings.csv").set_index("concept")
    assert list(findings.verdict[["female", "male"]]) == ["lowers", "raises"]
    assert list(findings.effect[["female", "male"]]) == pytest.approx([-0.4, 0.4], abs=0.1)
    assert (table.xs("female", level="concept").direction == -1).all()
    assert 0.84 < pd.read_csv(results / "tables" / "examples.csv").model_accuracy[0] < 0.87
    assert len(list(results.glob("figures/*.pdf"))) == 16
    assert (results / "report.html").read_text().count("<img") == 15
    assert (results / "report.html").stat().st_size < 5e6


def test_a_concepts_rows_do_not_depend_on_the_others(finished_study):
    directory, config = finished_study
    before = read_scores(directory).query("concept == 'up'").drop(columns="p_adjusted")
    run_workflow(directory, config | {"concepts": {"up": "up.npz"}}, "scores")
    after = read_scores(directory).drop(columns="p_adjusted")
    pd.testing.assert_frame_equal(after, before.reset_index(drop=True), rtol=1e-6)


def test_names_are_escaped(tmp_path):
    names = ["=1+1", "<script>x</script> $\\frac$", "../../out {x}", "_полосы", "NA"]
    config = write_stored_study(tmp_path) | {"name": "my study 1.0", "layers": ["narrow"]}
    config["concepts"] = dict.fromkeys(names, "up.npz")
    config["classes"] = {"\"k\" & '1'": "class.npz"}
    config["cav"]["methods"] = ["sgd"]
    config["significance"] = {"permutations": 9, "relative": False}
    before = set(tmp_path.iterdir())
    assert "fit_relative" not in count_jobs(run_workflow(tmp_path, config))
    results = tmp_path / "results" / "my study 1.0"
    page = (results / "report.html").read_text()
    assert (results / "figures" / "optimiser.png").exists()
    run_workflow(tmp_path, config, "results/my study 1.0/figures/scores.svg")
    figure = (results / "figures" / "scores.svg").read_text()
    assert {p.name for p in set(tmp_path.iterdir()) - before} == {
        "results",
        ".snakemake",
        "my study 1.0.yaml",
    }
    assert "<script>x" not in page + figure + (results / "examples.html").read_text()
    assert all(
        f"<b>{name}</b>" in html.unescape(page) and name in html.unescape(figure) for name in names
    )
    assert ",'=1+1," in read_table_texts(tmp_path, "my study 1.0")["scores.csv"]
    with h5py.File(results / "cavs" / "narrow.h5") as file:
        assert {cav.attrs["concept"] for cav in file["sgd"].values()} == set(names)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"random": "nowhere"}, "random: nowhere does not exist"),
        ({"random": "empty"}, "empty has no images"),
        ({"cav": {"n_randm": 5}}, "Did you mean 'n_random'"),
        ({"layers": ["narow"]}, "Did you mean 'activations/narrow'"),
    ],
)
def test_bad_input_reports_its_cause_and_keeps_the_results(finished_study, change, message):
    directory, config = finished_study
    (directory / "empty").mkdir()
    before = read_table_texts(directory)
    output = run_workflow(directory, config | change, fails=True)
    assert message in "\n".join(output.strip().splitlines()[-8:])
    assert "Traceback" not in output
    assert read_table_texts(directory) == before
    assert not count_jobs(run_workflow(directory, config, "-n"))


def test_snakemakes_own_report(finished_study):
    directory, config = finished_study
    run_workflow(directory, config, "--report", "snakemake.html")
    assert "cav_variance_unit.png" in (directory / "snakemake.html").read_text()


def test_as_a_module(tmp_path, prefix="audits/first"):
    config = write_stored_study(tmp_path) | {"layers": ["narrow"]}
    (tmp_path / "Snakefile").write_text(
        f'module tcav:\n    snakefile: "{ROOT}/Snakefile"\n    config: config\n'
        f'    prefix: "{prefix}"\n'
        "\nuse rule * from tcav as tcav_*\n"
    )
    run_workflow(tmp_path, config, "tcav_all", snakefile="Snakefile")
    assert len(read_scores(tmp_path / prefix)) == 4
    assert not (tmp_path / "results").exists()
    assert not count_jobs(run_workflow(tmp_path, config, "tcav_all", snakefile="Snakefile"))
    run_workflow(
        tmp_path, config | {"concepts": {"up": "down.npz"}}, "tcav_scores", snakefile="Snakefile"
    )
    assert list(read_scores(tmp_path / prefix).direction) == [-1, -1]
    assert not (tmp_path / prefix / "results/s/report.html").exists()


def test_shards_on_a_cluster_give_the_results_of_one_job(finished_study):
    directory, config = finished_study
    config |= {
        "name": "sharded",
        "layers": ["wide/1"],
        "run": {"shard_examples": 60, "shard_fits": 4000},
    }
    jobs = count_jobs(run_workflow(directory, config, "scores", *CLUSTER_OPTIONS))
    assert jobs["fit_scores"] == 2
    assert jobs["extract"] > 2
    expected = read_scores(directory).query("layer == 'wide/1'").reset_index(drop=True)
    pd.testing.assert_frame_equal(read_scores(directory, "sharded"), expected, rtol=1e-6)
    # The study "s" in the same directory is still up to date.
    assert not count_jobs(run_workflow(directory, write_stored_study(directory), "-n"))
