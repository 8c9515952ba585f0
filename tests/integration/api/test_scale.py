"""The code paths for many concepts, classes or examples must give the same results."""

import numpy as np
import pandas as pd
import pytest
import torch
from torch import nn

from cavcore import run_study
from cavcore.extraction import extractor

POOL = np.random.default_rng(0).standard_normal((300, 4), np.float32)
BASE_CONFIG = {
    "layers": "0",
    "random": POOL,
    "cav": {"runs": 3, "n_random": 10, "methods": ["logistic", "dom"]},
    "significance": {"permutations": 9},
    "variability": {"n_random": [5, 20], "draws": 3, "repeats": 2},
}


@pytest.fixture(scope="module")
def model():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(4, 8), nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 12))


def test_results_of_a_class_do_not_depend_on_other_classes(model):
    classes = {str(k): {"index": k, "examples": POOL[k : 3 * k + 1] * 2} for k in range(4)}
    config = BASE_CONFIG | {"model": model, "concepts": {"a": POOL[:20] + 1, "b": POOL[20:50] - 1}}
    together, alone = (run_study(config, classes=c).tables for c in (classes, {"2": classes["2"]}))
    for name in (
        "scores",
        "relative_scores",
        "uncertainty",
        "sensitivity_variance",
        "score_variance",
        "multi_run",
        "curve_fits",
    ):
        actual, expected = (
            tables[name][tables[name]["class"] == "2"]
            .reset_index(drop=True)
            .drop(columns=["p_adjusted", "significant"], errors="ignore")
            for tables in (together, alone)
        )
        assert len(actual) >= 4
        pd.testing.assert_frame_equal(actual, expected, rtol=1e-4, check_dtype=False)


def test_results_of_a_concept_do_not_depend_on_other_concepts(model):
    """Concepts are processed in batches of 32, so c70 is in the third batch."""
    rng = np.random.default_rng(1)
    concepts = {f"c{k:02}": rng.standard_normal((9, 4), np.float32) + 1 for k in range(72)}
    config = BASE_CONFIG | {"model": model, "random": POOL[:40], "classes": {"k": {"index": 0}}}
    together, alone = (
        run_study(config, concepts=c).tables for c in (concepts, {"c70": concepts["c70"]})
    )
    for name, columns in (
        ("effects", ["effect", "effect_low"]),
        ("strongest_examples", ["strength", "row"]),
    ):
        rows = together[name][together[name].concept == "c70"]
        assert rows[columns].to_numpy() == pytest.approx(alone[name][columns].to_numpy(), abs=1e-4)


def test_pairs_reuse_the_pool_gradients_if_there_are_many_classes(model):
    concept = {
        "examples": POOL + np.random.default_rng(1).random((300, 1), np.float32),
        "negatives": POOL,
        "paired": True,
    }
    config = BASE_CONFIG | {"model": model, "concepts": {"c": concept | {"limit": "all"}}}
    few, many = (
        run_study(config, classes={str(k): {"index": k} for k in range(class_count)}).tables[
            "effects"
        ]
        for class_count in (2, 12)
    )
    assert list(many.effect_low[:2]) == pytest.approx(list(few.effect_low), abs=1e-6)


def test_the_interval_of_a_step_uses_the_slope_after_the_shift():
    """The output is the square of one unit, whose gradient before the shift is nearly zero."""

    class Square(nn.Module):
        def forward(self, x):
            return x[:, :1] ** 2

    strengths = np.random.default_rng(1).uniform(1, 5, (40, 1)).astype(np.float32)
    step = (
        run_study(
            BASE_CONFIG,
            model={"module": nn.Sequential(nn.Identity(), Square()), "task": "regression"},
            random=1e-3 * POOL,
            concepts={"c": strengths * np.float32([1, 0, 0, 0])},
            classes={"k": {"index": 0}},
        )
        .tables["effects"]
        .iloc[0]
    )
    standard_error = 2 * strengths.mean() * strengths.std(ddof=1) / 40**0.5
    assert step.effect_high - step.effect == pytest.approx(2.02 * standard_error, rel=0.01)


@pytest.mark.parametrize(("limit", "expected_count"), [(None, 100), ("all", 300), (150, 150)])
def test_a_pool_is_sampled_for_a_wide_layer_unless_it_has_a_limit(
    model, monkeypatch, limit, expected_count
):
    monkeypatch.setattr(extractor, "_MAX_POOL_VALUE_COUNT", 800)
    monkeypatch.setattr(extractor, "_MIN_POOL_SAMPLE_SIZE", 50)
    config = {"concepts": {"c": POOL[:9] + 1}, "classes": {"k": {"index": 0}}}
    tables = run_study(
        BASE_CONFIG, model=model, random={"examples": POOL, "limit": limit}, **config
    ).tables
    assert tuple(tables["examples"].loc[0, ["examples", "available"]]) == (expected_count, 300)


def test_bfloat16_converts_a_copy_of_the_model(model):
    config = BASE_CONFIG | {"concepts": {"c": POOL[:50] + 2}, "classes": {"k": {"index": 0}}}
    exact, rounded = (
        run_study(config, model={"module": model, "precision": precision})
        .tables["effects"]
        .effect.item()
        for precision in (None, "bfloat16")
    )
    assert 1e-5 < abs(rounded - exact) < 0.01
    assert model[0].weight.dtype == torch.float32
