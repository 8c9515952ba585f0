"""An offset of all logits changes no probability, so it must change no finding."""

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import Phase, given, settings
from hypothesis import strategies as st

from cavcore import Tcav, run_study
from function_models import CONCEPT_SHIFT, FunctionModel, draw_rows, make_pairs


def make_classifier(class_count, compute_offset=None):
    """Return a model that adds `compute_offset` to all logits, which changes no probability."""
    weights = torch.from_numpy(
        draw_rows(class_count, 7) + CONCEPT_SHIFT * np.arange(class_count)[:, None] ** 1.5
    )

    def compute_logits(x):
        logits = x.tanh() @ weights.float().T
        return logits + compute_offset(x, logits) if compute_offset else logits

    return FunctionModel(compute_logits)


@settings(max_examples=8, phases=[Phase.generate])
@given(st.integers(2, 12), st.integers(0, 1000), st.floats(-20, 20), st.booleans())
def test_an_offset_of_all_logits_changes_no_finding(class_count, seed, amplitude, is_log_softmax):
    direction = torch.from_numpy(draw_rows(1, seed) + CONCEPT_SHIFT).T

    def compute_offset(x, logits):
        return (
            -logits.logsumexp(1, keepdim=True)
            if is_log_softmax
            else amplitude * (x @ direction).sin()
        )

    concepts = {
        "unpaired": draw_rows(40, seed) + CONCEPT_SHIFT,
        "paired": make_pairs(draw_rows(40, 3)),
    }
    config = {"layers": "layer", "random": draw_rows(60, 2), "concepts": concepts}
    config["classes"] = {str(k): {"index": k} for k in range(class_count)}
    baseline, shifted = (
        run_study(config, model=make_classifier(class_count, offset)).tables
        for offset in (None, compute_offset)
    )
    for name in ("findings", "effects", "top_classes"):
        order = [column for column in ("concept", "class", "index") if column in baseline[name]]
        tables = (
            study[name].sort_values(order, ignore_index=True) for study in (baseline, shifted)
        )
        pd.testing.assert_frame_equal(*tables, rtol=2e-3, atol=1e-4)


@pytest.mark.parametrize("target", ["auto", "logit", "centered_logit"])
def test_scores_use_the_raw_logit_unless_the_target_is_centered(target):
    model = make_classifier(4, lambda x, _: -9 * x[:, [1]])
    negatives, class_examples = draw_rows(60), draw_rows(30, 5)
    changes = (
        model(torch.tensor(negatives + CONCEPT_SHIFT)) - model(torch.tensor(negatives))
    ).mean(0)
    config = {"layers": "layer", "random": negatives, "target": target, "cav": {"methods": "dom"}}
    config["classes"] = {"y": {"index": 3, "examples": class_examples}}
    tables = run_study(config, model=model, concepts={"c": make_pairs(negatives)}).tables
    expected = changes[3] - (target != "logit") * changes.mean()
    assert tables["findings"].effect.item() == pytest.approx(expected.item(), rel=1e-4)
    is_centered = target == "centered_logit"
    score = Tcav(model, "layer", target=target)(class_examples, 3, CONCEPT_SHIFT)
    assert tables["scores"].tcav.item() == score == is_centered
