"""The workflow with a saved Keras model."""

import numpy as np
import pandas as pd
import pytest

from studies import count_jobs, run_workflow

ROWS = np.random.default_rng(0).standard_normal((200, 4)).astype(np.float32)


def build_linear_model(keras):
    """Return a model whose log-odds of class 1 are 2 x0 - x1."""
    hidden, head = keras.layers.Dense(4, name="hidden"), keras.layers.Dense(1, "sigmoid")
    model = keras.Sequential([keras.Input((4,)), hidden, keras.layers.Identity(name="same"), head])
    hidden.kernel.assign(np.eye(4))
    head.kernel.assign([[2], [-1], [0], [0]])
    return model


def test_keras_study_reruns_only_after_a_weight_change(tmp_path):
    keras = pytest.importorskip("keras")
    model = build_linear_model(keras)
    model.save(tmp_path / "net.keras")
    pd.DataFrame(ROWS, columns=list("abcd")).to_csv(tmp_path / "rows.csv", index=False)
    config = {
        "name": "s",
        "model": {"source": "keras", "name": "net.keras", "columns": list("abcd")},
        "layers": ["hid*", "same"],
        "random": "rows.csv",
        "concepts": {"high": {"where": {"b": {"min": 0}}}},
        "classes": {"yes": {"index": 1}},
    }
    run_workflow(tmp_path, config, "findings")
    effects = pd.read_csv(tmp_path / "results/s/tables/effects.csv")
    assert list(effects.layer) == ["hidden", "same"]
    expected_effect = ROWS[ROWS[:, 1] < 0, 1].mean() - ROWS[ROWS[:, 1] >= 0, 1].mean()
    assert list(effects.effect) == pytest.approx([expected_effect, expected_effect], abs=0.1)
    assert "extract" not in count_jobs(run_workflow(tmp_path, config, "findings", "-n"))
    model.layers[0].kernel.assign(-np.eye(4))
    model.save(tmp_path / "net.keras")
    assert "extract" in count_jobs(run_workflow(tmp_path, config, "findings", "-n"))
