"""Intervals for examples that `group_by` declares as dependent."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image
from scipy import stats

from cavcore import InputError, run_study
from function_models import (
    add_varying_effect,
    approximate_interval,
    average_groups,
    draw_rows,
    get_finding,
    get_first_feature,
    get_interval,
    make_pairs,
    make_table,
    run_function_study,
)


@pytest.fixture(autouse=True)
def enter_temporary_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize("input_form", ["labels", "tensors", "table", "table and labels", "file"])
def test_group_by_counts_groups(input_form):
    rows, labels, pool = draw_rows(200, 1), np.arange(200) // 5, make_table(100)
    concept = pd.DataFrame(rows, columns=list("abcdef")).assign(patient=[f"p{k}" for k in labels])
    concept.to_csv("concept.csv", index=False)
    concept = {
        "labels": {"examples": rows, "group_by": labels},
        "tensors": {"examples": rows, "group_by": list(torch.tensor(labels))},
        "table and labels": {"examples": concept, "group_by": labels},
        "table": {"examples": concept, "group_by": "patient"},
        "file": {"path": "concept.csv", "group_by": "Patient"},
    }[input_form]
    finding = get_finding(
        get_first_feature,
        concept,
        pool.to_numpy("f4") if input_form in ("labels", "tensors") else pool,
    )
    expected = stats.ttest_ind(average_groups(rows[:, 0], 5), pool.a, equal_var=False)
    assert get_interval(finding) == approximate_interval(expected)
    assert (finding.examples, finding.independent_examples) == (200, 40)


@pytest.mark.parametrize("side", ["concept", "negatives"])
def test_the_groups_of_one_side_of_pairs_apply_to_both(side):
    negatives, grouping = draw_rows(60, 1), {"group_by": np.arange(60) // 5}
    pairs = make_pairs(negatives, **grouping if side == "concept" else {})
    if side == "negatives":
        pairs["negatives"] = {"examples": negatives, **grouping}
    tables = run_function_study(add_varying_effect, pairs).tables
    expected = approximate_interval(stats.ttest_1samp(average_groups(negatives[:, 2], 5), 0))
    assert get_interval(tables["findings"].iloc[0]) == expected
    assert get_interval(tables["effects"].iloc[0]) == expected


def test_images_group_by_their_directory():
    rng = np.random.default_rng(0)
    for index in range(24):
        Path(f"crops/{index // 4}").mkdir(parents=True, exist_ok=True)
        pixels = rng.integers(256, size=(4, 4, 3), dtype=np.uint8)
        Image.fromarray(pixels).save(f"crops/{index // 4}/{index}.png")
    concept = {"path": "crops", "group_by": "folder"}
    assert get_finding(lambda x: x.mean((1, 2, 3)), concept, "crops").independent_examples == 6


def test_stored_activations_group_by_an_array_of_their_file():
    np.savez("c.npz", **{"activations/a": draw_rows(60), "patient": np.arange(60) // 6})
    config = {"model": {"source": "activations"}, "layers": "a", "classes": {"y": draw_rows(9, 2)}}
    concept = {"path": "c.npz", "group_by": "patient"}
    results = run_study(config, random=draw_rows(50, 1), concepts={"c": concept})
    assert results.tables["findings"].independent_examples.item() == 10


@pytest.mark.parametrize(
    ("concept", "message"),
    [
        ({"examples": make_table(9), "group_by": "patient"}, "no column 'patient'"),
        ({"examples": make_table(3).assign(g=["a", "", "b"]), "group_by": "g"}, "line 2 of"),
        ({"examples": make_table(9).assign(g="a"), "group_by": "g"}, "all examples are in one"),
        ({"examples": draw_rows(9), "group_by": "patient"}, "not a table"),
        ({"examples": draw_rows(9), "group_by": [1, 2]}, "each of 9 examples"),
    ],
)
def test_invalid_group_by_is_rejected_with_its_cause(concept, message):
    with pytest.raises(InputError, match=f"concepts.c: group_by: .*{message}"):
        get_finding(get_first_feature, concept, make_table(20))
