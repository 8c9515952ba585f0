"""A file is used only if it is what cavcore wrote, and a user's version is never lost."""

import json
import re
import shutil

import h5py
import numpy as np
import pytest

from cavcore import InputError, load_results
from cavcore.io import integrity
from cavcore.io.cavs import load_shifts
from cavcore.io.records import read_record
from cavcore.workflow.publishing import Publisher
from studies import count_jobs, list_result_files, read_table_texts, run_workflow


def delete_last_line(path):
    path.write_bytes(b"".join(path.read_bytes().splitlines(keepends=True)[:-1]))


def truncate_file(path):
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])


def change_one_digit(path):
    path.write_text(path.read_text().replace('"format_version": 1', '"format_version": 0'))


def remove_checksum(path):
    content = json.loads(path.read_text())
    del content["checksum"]
    path.write_text(json.dumps(content))


def negate_shift(path):
    with h5py.File(path, "r+") as file:
        file["shift/up"][...] *= -1


def replace_with_other_layer(path):
    shutil.copy(next(path.parent.glob("wide*.h5")), path)


def read_shifts(directory):
    shifts = load_shifts(directory, read_record(directory / "tables/findings.json"))
    return {layer.layer: layer.get_shift("up").vector for layer in shifts}


def test_a_rerun_rebuilds_deleted_files_and_backs_up_modified_ones(finished_study):
    directory, config = finished_study
    results, expected = directory / "results/s", read_table_texts(directory)
    expected_shifts, expected_files = read_shifts(results), list_result_files(directory)
    for path in (results / "figures/surround.png", next(results.glob("cavs/wide*.h5"))):
        path.unlink()
    edits = {
        results / "tables/findings.csv": delete_last_line,
        results / "tables/variability.json": truncate_file,
        results / "cavs/narrow.h5": negate_shift,
        results / "figures/scores.png": truncate_file,
        results / "examples.html": delete_last_line,
        next(results.glob("statistics/findings/*/*/0.h5")): truncate_file,
    }
    for path, edit in edits.items():
        edit(path)
    edited = {path: path.read_bytes() for path in edits}
    output = run_workflow(directory, config)
    kept = dict(re.findall(r"^  (\S+) -> (\S+)$", output, re.M))
    assert len(kept) == len(edited)
    for path, content in edited.items():
        assert (directory / kept[str(path.relative_to(directory))]).read_bytes() == content
        assert path.read_bytes() != content
    assert read_table_texts(directory) == expected
    assert list_result_files(directory) == expected_files
    np.testing.assert_equal(read_shifts(results), expected_shifts)
    assert not {"extract", "gram", "fit_scores"} & set(count_jobs(output))


def test_an_edit_without_the_data_or_state_is_an_error_that_changes_nothing(finished_study):
    directory, config = finished_study
    shutil.rmtree(directory / "results/s/state")
    (directory / "pool.npz").unlink()
    delete_last_line(directory / "results/s/tables/findings.csv")
    expected = read_table_texts(directory)
    output = run_workflow(directory, config, "report", fails=True)
    assert re.search(r"findings\.csv is not the file.*pool\.npz does not exist", output)
    assert read_table_texts(directory) == expected
    assert not (directory / "results/s/outdated").exists()


@pytest.mark.parametrize(
    ("file", "edit"),
    [
        ("tables/findings.csv", delete_last_line),
        ("tables/scores.json", change_one_digit),
        ("tables/scores.json", remove_checksum),
        ("tables/scores.json", lambda path: path.write_text("[]")),
        ("cavs/narrow.h5", negate_shift),
        ("cavs/narrow.h5", replace_with_other_layer),
        ("cavs/narrow.h5", lambda path: path.write_text("")),
    ],
)
def test_load_results_refuses_a_modified_file_without_state(finished_study, file, edit):
    results = finished_study[0] / "results/s"
    shutil.rmtree(results / "state")
    edit(results / file)
    with pytest.raises(InputError, match=f"{file} is not the file that cavcore wrote"):
        load_results(results)._load_shifts()


def test_an_edited_copy_of_a_cav_file_is_ignored(finished_study):
    results = finished_study[0] / "results/s"
    expected = read_shifts(results)
    negate_shift(shutil.copy(results / "cavs/narrow.h5", results / "cavs/zz_copy.h5"))
    np.testing.assert_equal(read_shifts(results), expected)


@pytest.mark.parametrize("options", [{}, {"mode": "r+"}, {"locking": False}])
def test_a_cav_file_opens_while_the_user_has_it_open(finished_study, options):
    results = finished_study[0] / "results/s"
    with h5py.File(results / "cavs/narrow.h5", **options) as file:
        np.testing.assert_array_equal(read_shifts(results)["narrow"], file["shift/up"])


def test_an_edit_under_outdated_is_not_discarded(finished_study):
    results = finished_study[0] / "results/s"
    publisher, files = Publisher(results), ["tables/relative.json", "tables/relative_scores.csv"]
    publisher.withdraw(files)
    (results / "outdated/tables/relative_scores.csv").write_text("edited")
    publisher.discard_withdrawn(files)
    assert [path.read_text() for path in results.glob("outdated/tables/*")] == ["edited"]


def test_an_edited_copy_for_the_report_outdates_the_figures(finished_study):
    results = finished_study[0] / "results/s"
    publisher = Publisher(results)
    key = integrity.read_stamp(results, "figures/figures.json").key
    assert publisher.are_figures_current(key)
    truncate_file(results / "state/drawn/scores.png")
    assert not publisher.are_figures_current(key)


def test_every_stored_file_has_provenance(shared_study):
    files = list(shared_study[0].glob("results/**/*.h5"))
    assert len(files) == 2 * (4 + 1 + 1 + 3) + 2  # for each layer, and for the model's two analyses
    for path in files:
        with h5py.File(path) as file:
            assert file.attrs["format_version"] == 1
            assert json.loads(file.attrs["provenance"])["versions"]["cavcore"]


@pytest.mark.parametrize("damage", ["truncation", "bit flip"])
def test_a_damaged_file_is_kept_and_rebuilt(finished_study, damage):
    directory, config = finished_study
    expected, path = (
        read_table_texts(directory),
        next(directory.glob("results/s/activations/wide*/random/*/0.h5")),
    )
    content = bytearray(path.read_bytes())
    content[len(content) // 2] ^= 1
    path.write_bytes(content[: 3000 if damage == "truncation" else None])
    for stage in ("gram", "statistics", "tables"):
        shutil.rmtree(directory / "results/s" / stage)
    assert f"{path.relative_to(directory)} -> results/s/outdated/" in run_workflow(
        directory, config, "scores"
    )
    assert read_table_texts(directory)["scores.csv"] == expected["scores.csv"]
    assert path.exists()
