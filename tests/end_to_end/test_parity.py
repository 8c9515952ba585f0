"""The workflow, `run_study` and the calls on arrays give the same numbers."""

import runpy

import h5py
import numpy as np
import pandas as pd
import pytest
import torch
from torch.utils.data import DataLoader, TensorDataset

import cavcore
from studies import LAYERS, assert_same_tables, read_scores, run_workflow

QUICK_OPTIONS = {"n_random": 20, "runs": 4, "permutations": 99}
MODEL = """
import torch
from torch import nn

def build():
    torch.manual_seed(1)
    return nn.Sequential(nn.Linear(5, 90), nn.Tanh(), nn.Linear(90, 4), nn.Tanh(), nn.Linear(4, 3))
"""


def load_arrays(directory, layer):
    sets = {
        n: np.load(directory / f"{n}.npz")[f"activations/{layer}"] for n in ("up", "down", "pool")
    }
    return (
        sets["up"],
        sets["down"],
        sets["pool"],
        np.load(directory / "class.npz")[f"gradients/{layer}"],
    )


def test_a_config_file_gives_the_workflows_tables(shared_study, monkeypatch):
    monkeypatch.chdir(shared_study[0])
    in_memory, stored = cavcore.run_study("s.yaml"), cavcore.load_results("results/s")
    for name, table in stored.tables.items():
        pd.testing.assert_frame_equal(in_memory.tables[name], table, rtol=1e-7, obj=name)


def test_an_in_memory_model_and_loaders_give_the_workflows_tables(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "model.py").write_text(MODEL)
    rng = np.random.default_rng(0)
    sizes = {"pool": 80, "b": 21, "a": 25, "c": 18, "k": 30}
    sets = {n: rng.normal(k % 3 - 1, 1, (size, 5)) for k, (n, size) in enumerate(sizes.items(), 1)}
    for name, inputs in sets.items():
        np.save(name, inputs)
    shared = {
        "layers": ["0", "2"],
        "seed": 5,
        "cav": {"methods": ["logistic"], "n_random": 20, "runs": 4},
        "significance": {"permutations": 60},
        "variability": {"n_random": [5, 20], "draws": 4, "repeats": 2},
    }
    config = {
        "name": "s",
        "model": {"source": "python", "name": "model.py:build"},
        "random": "pool.npy",
        "concepts": {name: {"path": f"{name}.npy", "limit": 20} for name in "bac"},
        "classes": {"k": {"index": 2, "path": "k.npy"}},
    }
    run_workflow(
        tmp_path,
        config | shared,
        "findings",
        "scores",
        "relative",
        "variability",
        "strongest",
        "example_effects",
    )

    def make_loader(name):
        inputs = torch.from_numpy(sets[name])
        return DataLoader(TensorDataset(inputs, torch.zeros(len(inputs))), 7, shuffle=True)

    in_memory = cavcore.run_study(
        model=runpy.run_path("model.py")["build"](),
        random=make_loader("pool"),
        concepts={name: {"examples": make_loader(name), "limit": 20} for name in "cab"},
        classes={"k": {"index": 2, "examples": sets["k"]}},
        **shared,
    )
    assert_same_tables(in_memory, cavcore.load_results("results/s"))
    assert list(in_memory.tables["scores"].concept[:3]) == list("cab")


@pytest.mark.parametrize("layer", LAYERS)
def test_calls_on_arrays_give_the_workflows_rows(shared_study, layer):
    up, down, pool, gradients = load_arrays(shared_study[0], layer)
    stored = cavcore.load_results(shared_study[0] / "results/s").tables

    def select_rows(name):
        table = stored[name].query(f"layer == {layer!r} and concept == 'up'")
        return table.query("method == 'logistic'") if "method" in table else table

    results = {
        "scores": cavcore.significance(up, pool, gradients, **QUICK_OPTIONS),
        "relative_scores": cavcore.relative_significance(
            {"up": up, "down": down}, gradients, **QUICK_OPTIONS
        )["up"],
    }
    for name, result in results.items():
        for column in vars(result).keys() - {"uncertainty", "effect_low", "effect_high"}:
            assert select_rows(name)[column].item() == pytest.approx(
                getattr(result, column), rel=1e-5
            )
    assert results["scores"].plan()["advice"] == select_rows("uncertainty").advice.item()
    curves = cavcore.variability(up, pool, gradients, n_random=[5, 20], draws=4, repeats=2)
    for name in curves.keys() - {"direction_plan"}:
        expected = select_rows(name)[curves[name].columns].reset_index(drop=True)
        pd.testing.assert_frame_equal(
            curves[name], expected, check_dtype=False, rtol=1e-4, atol=1e-6, obj=name
        )
    plan = cavcore.plan_direction(up, pool, n_random=20)
    assert plan == pytest.approx(select_rows("direction_plan")[list(plan)].iloc[0].to_dict())


def test_exported_cavs_are_those_of_fit_cavs(shared_study):
    assert list(read_scores(shared_study[0]).direction) == [1, 1, -1, -1] * 2
    assert read_scores(shared_study[0]).significant.all()
    for layer, file in (("narrow", "narrow.h5"), ("wide/1", "wide*.h5")):
        up, _, pool, _ = load_arrays(shared_study[0], layer)
        expected = cavcore.fit_cavs(up, pool, cavcore.draw_random_sets(150, 20, 4)).mean_direction()
        with h5py.File(next(shared_study[0].glob(f"results/s/cavs/{file}"))) as exported:
            np.testing.assert_allclose(exported["logistic/up"][:], expected, atol=1e-5)
