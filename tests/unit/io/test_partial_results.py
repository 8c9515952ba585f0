"""Partial results: their records, their HDF5 files and their tables."""

import math
from dataclasses import asdict, dataclass

import numpy as np
import pytest

from cavcore.config.options import Options
from cavcore.io.provenance import DamagedFileError, Provenance
from cavcore.io.statistics import read_statistics, write_statistics
from cavcore.io.tables import write_table
from cavcore.stats.records import FitCounts
from cavcore.utils.tables import PartialResult, Record

PROVENANCE = Provenance.from_settings(Options())


@dataclass(frozen=True)
class Cell(Record):
    table = "cells"
    value: object


@dataclass(frozen=True)
class ClassScores(Record):
    table = "class_scores"
    counts: FitCounts
    class_names: list[str]
    score: np.ndarray


def write_and_read(path, records):
    write_statistics(path, PartialResult(records), PROVENANCE)
    result, provenance = read_statistics(path)
    assert provenance == PROVENANCE
    return result


@pytest.mark.parametrize(
    "values",
    [
        [True, False],
        [1, -(2**40)],
        [0.1, math.nan, math.inf],
        [3, math.nan, None, 1.0, True],
        ["", "a\0b", "ü\udcff", ""],
        [b"", b"\0\xff"],
        [b""],
        [[], [[1, 2]], ["a"], {"z": "1", "a": "2"}],
        [np.empty(0), np.array([1.5, np.nan])],
        [np.ones((2, 3), np.float32), np.zeros((1, 3), np.float32)],
        [str(k) for k in range(300)],
    ],
)
def test_a_file_preserves_the_values_and_types_of_a_column(tmp_path, values):
    result = write_and_read(tmp_path / "0.h5", map(Cell, values))
    assert [repr(cell.value) for cell in result.get_records(Cell)] == list(map(repr, values))


def test_a_file_preserves_labels_and_nested_records(tmp_path):
    record = ClassScores(FitCounts(5, np.int64(1)), ["a", "b"], np.array([0.5, 1]), layer="")
    (loaded,) = write_and_read(tmp_path / "0.h5", [record]).get_records(ClassScores)
    np.testing.assert_equal(asdict(loaded), asdict(record))
    assert write_and_read(tmp_path / "1.h5", []).get_records(ClassScores) == []


def test_a_modified_file_is_reported_as_damaged(tmp_path):
    write_and_read(path := tmp_path / "0.h5", [Cell("original")])
    path.write_bytes(path.read_bytes().replace(b"original", b"modified"))
    with pytest.raises(DamagedFileError, match="checksum"):
        read_statistics(path)


def test_a_column_of_arrays_and_numbers_is_rejected(tmp_path):
    with pytest.raises(TypeError, match="holds a ndarray"):
        write_and_read(tmp_path / "0.h5", [Cell(np.ones(2)), Cell(1.0)])


def test_records_of_one_table_must_have_the_same_labels():
    result = PartialResult([Cell(1, concept="c")])
    with pytest.raises(ValueError, match="'cells' has the columns"):
        result.add_records([Cell(1)])


def test_a_table_has_one_row_per_class_in_the_given_order(tmp_path):
    records = [
        ClassScores(FitCounts(5, 0), ["a", "b"], np.array([1 / 3, np.nan]), concept="=c", method=m)
        for m in ("dom", "hinge")
    ]
    result = PartialResult.from_models({"new": [write_and_read(tmp_path / "0.h5", records)]})
    orders = {"concept": ["=c"], "class": ["b", "a"], "method": ["hinge", "dom"]}
    write_table(tmp_path / "table.csv", result.build_table("class_scores", orders))
    assert (tmp_path / "table.csv").read_text().splitlines() == [
        "model,concept,class,method,fits,degenerate_fits,score",
        "new,'=c,b,hinge,5,0,",
        "new,'=c,b,dom,5,0,",
        "new,'=c,a,hinge,5,0,0.33333333",
        "new,'=c,a,dom,5,0,0.33333333",
    ]
