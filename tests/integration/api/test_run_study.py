"""`run_study`: its side effects, its errors and some special studies."""

import random
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image
from torch import nn
from torch.utils.data import DataLoader, WeightedRandomSampler

from cavcore import InputError, run_study
from in_memory_studies import POOL, assert_same_scores, build_mlp, run_mlp_study


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_model_and_process_state_are_restored():
    model = build_mlp().train()

    def get_state():
        generators = (
            torch.get_rng_state().tolist(),
            np.random.get_state()[1].tolist(),
            random.getstate(),
        )
        modules = [
            (m.training, len(m._forward_hooks), "forward" in vars(m)) for m in model.modules()
        ]
        weights = [(p.requires_grad, p.grad, p.tolist()) for p in model.parameters()]
        return generators, modules, weights, torch.get_num_threads(), list(sys.path)

    before = get_state()
    run_mlp_study(DataLoader(POOL, 4, shuffle=True), model=model)
    with pytest.raises(InputError, match="no layer"):
        run_mlp_study(model=model, layers="9")
    assert get_state() == before


def test_modified_model_code_is_reloaded_in_the_same_process():
    Path("model.py").write_text(
        "import sizes\nfrom torch import nn\n"
        "def build(): return nn.Sequential(nn.Linear(3, sizes.WIDTH), nn.Linear(sizes.WIDTH, 3))"
    )
    for width in (4, 5):
        Path("sizes.py").write_text(f"WIDTH = {width}")
        results = run_mlp_study(model={"source": "python", "name": "model.py:build"}, layers="0")
        assert results.tables["layers"].width.item() == width


def test_wide_layer_is_stored_in_a_temporary_file(monkeypatch):
    expected = run_mlp_study()
    monkeypatch.setattr("cavcore.pipeline.memory_store._MAX_LAYER_BYTES", 0)
    assert_same_scores(run_mlp_study(), expected)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"pool": 3}, "random: int holds no examples"),
        ({"pool": []}, "random: it holds no examples"),
        ({"pool": "nowhere"}, "random: nowhere does not exist"),
        ({"pool": ["a", None]}, "random: example 2 is None"),
        ({"pool": ["a", "b"]}, "Give model.preprocess"),
        ({"pool": {"a": POOL, "b": POOL[:3]}}, "equally many"),
        ({"pool": DataLoader(POOL, None)}, "no batch size"),
        ({"pool": DataLoader(POOL, 2, collate_fn=lambda rows: torch.stack(rows, 1))}, "first axis"),
        ({"concept": {"examples": POOL, "limt": 3}}, "concepts.c: unknown key 'limt'"),
        ({"concept": POOL[:, :2]}, "fails on example 1 of concepts.c"),
        ({"pool": [(1, "a text"), (0, "another")]}, "input before its label"),
        (
            {"pool": DataLoader(POOL, 2, sampler=WeightedRandomSampler([1] * 40, 40))},
            "more than once",
        ),
        ({"concept": [Image.new("L", (1, 1))] * 2}, "preprocessed differently"),
        ({"model": "resnet50"}, "a dict with its source"),
        ({"model": 3}, "not a torch.nn.Module"),
        ({"model": {"module": build_mlp(), "weights": "w.pt"}}, "would change your model"),
        ({"seeed": 1}, "Did you mean 'seed'"),
    ],
)
def test_invalid_arguments_raise_input_error(arguments, message):
    with pytest.raises(InputError, match=message):
        run_mlp_study(**arguments)


def test_linear_model_on_binary_columns():
    torch.manual_seed(0)
    frame = pd.DataFrame(
        np.random.default_rng(0).integers(2, size=(600, 6)), columns=list("abcdef")
    )
    results = run_study(
        model={"module": nn.Sequential(nn.Linear(6, 8), nn.Linear(8, 2)), "columns": list(frame)},
        layers=[0],
        random=frame,
        concepts={column: {"where": {column: 1}} for column in frame},
        classes={"k": {"index": 1, "where": {"a": [0, 1]}}},
        significance={"permutations": 9},
    )
    assert results.tables["layers"].constant_gradient.all()
    assert results.tables["uncertainty"].runs_needed.max() < 1e6


def test_overlap_flags_two_samples_of_one_concept_but_not_correlated_concepts():
    rng, axes = np.random.default_rng(0), np.eye(300)
    shifts = {"a": 4 * axes[0], "again": 4 * axes[0], "near": 3 * (axes[0] + axes[1]), "noise": 0}
    concepts = {name: rng.standard_normal((50, 300)) + shift for name, shift in shifts.items()}
    pool = rng.standard_normal((1000, 300))
    results = run_study(
        model={"source": "activations"},
        layers=["l"],
        random=pool,
        concepts=concepts,
        classes={"k": pool[:9]},
    )
    rows = results.tables["overlap"].set_index(["concept", "other"])
    a, near = (concepts[name].mean(0) - pool.mean(0) for name in ("a", "near"))
    assert rows.cosine["a", "near"] == pytest.approx(
        a @ near / np.linalg.norm(a) / np.linalg.norm(near), rel=1e-4
    )
    assert rows.cosine["a", "again"] < 0.8  # sampling error lowers the cosine
    assert list(rows.index[rows.alike]) == [("a", "again"), ("again", "a")]
