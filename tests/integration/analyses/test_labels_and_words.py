"""Findings of concepts with `adjust_for` or `words`, in studies in memory."""

import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image
from torch import nn

from cavcore import run_study

RNG = np.random.default_rng(0)
AGES = RNG.normal(size=1500)
HAS_MARK = RNG.random(1500) < np.where(AGES > 0, 0.75, 0.25)
TABLE = pd.DataFrame({"mark": HAS_MARK * 1, "age": AGES, "noise": RNG.normal(size=1500)})
STUDY_KEYS = {"layers": ["0"], "classes": {"k": {"index": 1}}}


def make_linear_model(*weights):
    model = nn.Sequential(nn.Flatten(), nn.Linear(len(weights), 1, bias=False))
    model[1].weight.data = torch.tensor([weights]).float()
    return model


def test_adjusted_findings_shifts_and_model_differences():
    weights = {"blind": (0, 2, 0.1), "biased": (0.05, 3, 0.1), "noisy": (1, 2, 1)}
    models = {
        n: {"module": make_linear_model(*w), "columns": list(TABLE)} for n, w in weights.items()
    }
    concepts = {"mark": {"where": {"mark": 1}, "adjust_for": "age"}}
    effects = {"negligible": 0.25}
    tables = run_study(
        models=models, random=TABLE, concepts=concepts, effects=effects, **STUDY_KEYS
    ).tables
    findings = tables["findings"].set_index("model")
    assert findings.verdict.to_dict() == {
        "blind": "negligible",
        "biased": "negligible",
        "noisy": "raises",
    }
    for name, finding in findings.iterrows():
        outputs = TABLE @ np.array(weights[name])
        gap = outputs[HAS_MARK].mean() - outputs[~HAS_MARK].mean()
        assert finding.gap == pytest.approx(gap, rel=1e-5)
        assert finding.effect_low < weights[name][0] < finding.effect_high < gap
        assert (finding.evidence, finding.adjusted_for) == ("adjusted", "age")
        assert finding.overlap_share > 0.98 and finding.examples > 700
    steps = tables["effects"].set_index("model").effect
    assert steps["blind"] == pytest.approx(0, abs=0.03)  # the shift does not change `age`
    # These two models share their noise, so their difference is known exactly.
    difference = tables["model_differences"].set_index(["model", "against"]).loc["biased", "blind"]
    assert [difference.difference_low, difference.difference_high] == pytest.approx(
        [0.05] * 2, abs=1e-4
    )


def test_groups_widen_the_interval_of_adjusted_images(tmp_path):
    rng, patients = np.random.default_rng(0), np.arange(24).repeat(6)
    table = pd.DataFrame({"patient": patients, "ruler": patients % 2, "site": patients % 8 < 3})
    levels = 50 + 20 * table.ruler + 60 * table.site + rng.integers(30, size=24)[patients]
    table["file"] = [f"{k}.png" for k in table.index]
    for file, level in zip(table.file, levels, strict=True):
        Image.new("RGB", (1, 1), (level, *rng.integers(255, size=2))).save(tmp_path / file)
    pool = {"examples": table, "image_column": "file", "root": tmp_path}
    concept = {"where": {"ruler": 1}, "adjust_for": ["site"]}
    concepts = {"rows": concept, "patients": concept | {"group_by": "patient"}}
    results = run_study(
        model=make_linear_model(255, 0, 0), random=pool, concepts=concepts, **STUDY_KEYS
    )
    findings = results.tables["findings"].set_index("concept")
    # The oracle is least squares on one row for each patient.
    design = np.column_stack([table.ruler, table.site, np.ones(len(table))])[::6]
    coefficients, (squared_error,), *_ = np.linalg.lstsq(design, levels[::6])
    error = np.sqrt(squared_error / 21 * np.linalg.inv(design.T @ design)[0, 0])
    widths = findings.effect_high - findings.effect_low
    assert findings.effect["patients"] == pytest.approx(coefficients[0], abs=error / 2)
    assert widths["patients"] == pytest.approx(2 * 2.08 * error, rel=0.2)
    assert widths["rows"] < widths["patients"] / 2
    assert findings.independent_examples["patients"] == 12


def encode_text(text):
    words = text.split()
    return torch.tensor([words.count("award"), words.count("he"), *map(float, words[:3])])


def test_words_give_exact_effects_and_name_their_examples():
    rng = np.random.default_rng(0)
    endings = ["award", "award award he", "he", "film"] * 400
    texts = [f"{rng.normal()} {rng.normal()} {rng.normal()} {ending}" for ending in endings]
    model = {"module": make_linear_model(2, 0, 1, 0, 0), "preprocess": encode_text}
    concepts = {"award": {"words": "Award", "limit": "all"}, "male": {"words": {"he": "she"}}}
    tables = run_study(model=model, random=texts, concepts=concepts, **STUDY_KEYS).tables
    findings = tables["findings"].set_index("concept")
    assert findings.effect.to_dict() == pytest.approx({"award": 3, "male": 0}, abs=1e-5)
    assert findings.verdict.to_dict() == {"award": "raises", "male": "negligible"}
    assert set(findings.evidence) == {"paired"}
    changes = tables["example_effects"].query("concept == 'award'")
    expected = [2 * texts[index].count("award") for index in changes.example_index]
    assert len(changes) and changes.effect.tolist() == pytest.approx(expected, abs=1e-5)


def test_a_model_input_named_words_is_no_option():
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.layers = make_linear_model(1, 1)

        def forward(self, words):
            return self.layers(words)

    rows = torch.randn(30, 2, generator=torch.Generator().manual_seed(0))
    keys = STUDY_KEYS | {"layers": ["layers.0"], "random": {"words": rows}}
    results = run_study(model=Model(), concepts={"c": {"words": rows + 1}}, **keys)
    assert results.tables["findings"].gap.item() == pytest.approx(2)
