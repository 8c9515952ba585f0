"""Running the workflow on the results of cavcore 0.1."""

import io
import shutil

import pandas as pd
import pytest

from cavcore.config.loading import read_config
from studies import VERSION_1, read_table_texts, run_workflow


@pytest.fixture
def old_study(tmp_path):
    """A config, its data and its whole results directory, as cavcore 0.1 wrote them."""
    shutil.unpack_archive(VERSION_1 / "study.tar.xz", tmp_path, filter="data")
    return tmp_path, read_config(tmp_path / "s.yaml")


def test_a_version_1_study_is_rerun_and_its_results_are_withdrawn(old_study):
    directory, config = old_study
    results, before = directory / "results/s", read_table_texts(directory)
    old_files = {*results.glob("activations/**/*.h5"), *results.glob("gram/**/*.h5")}
    old_files.update(results.glob("statistics/**/*.json"))
    old_report = (results / "report.html").read_text()
    run_workflow(directory, config, "scores")
    old, new = (
        pd.read_csv(io.StringIO(tables["scores.csv"]))
        for tables in (before, read_table_texts(directory))
    )
    stable_columns = ["tcav", "tcav_low", "tcav_high", "alignment", "t_test_p", "auc", "direction"]
    pd.testing.assert_frame_equal(new[stable_columns], old[stable_columns])
    assert not any(path.exists() for path in old_files)
    assert not [*results.glob("figures/*"), *results.glob("cavs/*"), *results.glob("*.html")]
    assert next(results.glob("outdated/report*.html")).read_text() == old_report
    # These tables have no digests, so any of them may have been edited.
    kept_tables = results.glob("outdated/tables/*.kept-*.csv")
    replaced = set(before.values()) - set(read_table_texts(directory).values())
    assert {path.read_text() for path in kept_tables} == replaced


def test_version_1_tables_are_kept_if_their_data_are_missing(old_study):
    directory, config = old_study
    before = read_table_texts(directory)
    for data in directory.glob("*.npz"):
        data.unlink()
    assert "pool.npz does not exist" in run_workflow(directory, config, fails=True)
    assert read_table_texts(directory) == before
