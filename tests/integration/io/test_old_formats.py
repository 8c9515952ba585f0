"""Reading the files of earlier releases, and rejecting those of later ones."""

import json
import runpy
import shutil

import h5py
import numpy as np
import pytest
import torch

from cavcore import InputError, load_results
from cavcore.config.inputs import Model
from cavcore.config.loading import read_config
from cavcore.io.activations import read_set, read_set_metadata
from cavcore.io.gram import read_layer
from cavcore.io.hdf5 import open_hdf5
from cavcore.io.records import read_record
from cavcore.io.trained_model import read_trained_model
from cavcore.models.reference.training import rebuild_model
from studies import VERSION_1, read_table_texts


@pytest.fixture
def old_study(tmp_path):
    """A config, its data and its whole results directory, as cavcore 0.1 wrote them."""
    shutil.unpack_archive(VERSION_1 / "study.tar.xz", tmp_path, filter="data")
    return tmp_path, read_config(tmp_path / "s.yaml")


def test_version_1_files_open():
    metadata, rows = read_set([str(VERSION_1 / "activations.h5")])
    assert metadata.shape == (2,)
    np.testing.assert_array_equal(rows[:, :], [[0, 1], [2, 3], [4, 5], [6, 7]])
    layer = read_layer(VERSION_1 / "gram.h5", "")
    np.testing.assert_array_equal(layer.space.points[layer.spans["concept", "a"]], [[5, 3], [7, 5]])
    with open_hdf5(VERSION_1 / "cavs.h5") as file:
        assert np.linalg.norm(file["dom/a"]) == pytest.approx(1)
    assert read_record(VERSION_1 / "scores.json").provenance.settings["seed"] == 0
    trained = read_trained_model(VERSION_1 / "model.safetensors")
    assert rebuild_model(Model(source="train", name="mlp", target="y"), trained).labels == [
        ["no"],
        ["yes"],
    ]


def test_a_version_1_study_loads_completely(old_study):
    directory = old_study[0] / "results/s"
    results = load_results(directory)
    assert {f"{name}.csv" for name in results.tables} == set(read_table_texts(old_study[0]))
    assert list(results.tables["scores"].direction) == [1, -1]
    assert results.plot("cav_variance_unit").axes
    assert "<td>up<td>narrow" in results.report(directory / "new.html").read_text()
    roles = [
        read_set_metadata(str(path)).role
        for path in sorted(directory.glob("activations/*/*/*/*.h5"))
    ]
    assert roles == ["class", "concept", "concept", "random"]


def test_a_study_of_cavcore_0_2_loads_completely(tmp_path):
    shutil.unpack_archive(VERSION_1 / "study_0_2.tar.xz", tmp_path, filter="data")
    results = load_results(tmp_path / "results/s")
    assert {f"{name}.csv" for name in results.tables} == set(read_table_texts(tmp_path))
    assert list(results.tables["findings"].verdict) == ["raises", "lowers"]
    assert "<td>up<td>1" in results.report(tmp_path / "new.html").read_text()
    assert (tmp_path / "new.examples.html").exists()
    net, inputs = runpy.run_path(tmp_path / "m.py")["build"](), torch.eye(3)
    cav_path = tmp_path / "results/s/cavs/1.h5"
    with h5py.File(cav_path) as file, torch.no_grad():
        expected = net[2](net[:2](inputs) + torch.tensor(file["shift/up"][:]))
    with results.steer(net, "up", "1"):
        torch.testing.assert_close(net(inputs), expected)
    with results.erase(net, "up", "1"):
        erased = net(inputs)
    assert not torch.allclose(erased, net(inputs))
    cav_path.write_bytes(cav_path.read_bytes() + b"0")
    with pytest.raises(InputError, match=r"1\.h5 is not the file that cavcore wrote"):
        results.steer(net, "up", "1")


def test_old_tables_of_other_data_are_excluded(old_study):
    record = old_study[0] / "results/s/tables/scores.json"
    content = json.loads(record.read_text())
    content["inputs"]["up.npz"][0], content["provenance"]["created"] = "other", "2100"
    record.write_text(json.dumps(content))
    results = load_results(old_study[0] / "results/s")
    assert set(results.tables) == {"scores", "uncertainty", "examples", "layers"}


def test_a_newer_format_is_refused(tmp_path):
    path = shutil.copy(VERSION_1 / "activations.h5", tmp_path)
    with h5py.File(path, "r+") as file:
        file.attrs["format_version"] = 2
    with pytest.raises(InputError, match=r"format version 2.*Upgrade"):
        read_set_metadata(path)
