"""`load_results` on studies that the workflow has run."""

import runpy

import numpy as np
import pandas as pd
import pytest
import torch

import cavcore
from cavcore import InputError, load_results
from studies import count_jobs, run_workflow

MODELS = """
import torch
from torch import nn

def build(seed):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 2))

def first(): return build(1)
def second(): return build(2)
"""
GENERATOR = torch.Generator().manual_seed(0)
POOL, CONCEPT = torch.randn(80, 4, generator=GENERATOR), torch.randn(30, 4, generator=GENERATOR) + 1
BASE_CONFIG = {"layers": ["0"], "random": POOL, "classes": {"k": {"index": 1}}}


@pytest.fixture
def build_model(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "models.py").write_text(MODELS)
    return runpy.run_path("models.py")["build"]


def test_adding_a_model_computes_only_that_one(build_model, tmp_path):
    np.save("pool", POOL), np.save("others", CONCEPT)
    first, second = ({"source": "python", "name": f"models.py:{n}"} for n in ("first", "second"))
    config = BASE_CONFIG | {"name": "s", "random": "pool.npy", "concepts": {"c": "others.npy"}}
    run_workflow(tmp_path, config | {"model": first}, "findings")
    config["models"] = {"Old one": first, "new": second}
    jobs = count_jobs(run_workflow(tmp_path, config, "findings", "cavs"))
    # A run that only checks the models still prints the findings.
    assert "[new] c " in run_workflow(tmp_path, config, "findings")
    assert (jobs["extract"], jobs["measure_findings"]) == (1, 1)
    stored, in_memory = cavcore.load_results("results/s"), cavcore.run_study(config)
    for name in stored.tables:
        pd.testing.assert_frame_equal(
            stored.tables[name], in_memory.tables[name], rtol=1e-5, obj=name
        )
    net, outputs = build_model(1), []
    for results in (stored, in_memory):
        with results.steer(net, "c", "0", model="Old one"), results.erase(net, "c", 0, model="new"):
            outputs.append(net(POOL))
    torch.testing.assert_close(*outputs)
    assert not torch.allclose(outputs[0], net(POOL), atol=0.01)


def test_missing_results_raise_input_errors(finished_study, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for file in finished_study[0].glob("results/s/tables/variability.json"):
        file.unlink()
    results = load_results(finished_study[0] / "results/s")
    assert results.tables.get("multi_run") is None
    assert results.report("report.html").read_text().count("<img") == 4
    for call, message in [
        (lambda: results.plot("borderline"), "Run its target 'variability'"),
        (lambda: results.plot("score"), "Did you mean 'scores'"),
        (lambda: results.plot("scores", 2), "pages 1 to 1"),
        (lambda: results.tables["score"], "Did you mean 'scores'"),
        (lambda: results.report("report.html/inside"), "cannot be written"),
        (lambda: load_results(finished_study[0]), "no current tables"),
    ]:
        with pytest.raises(InputError, match=message):
            call()
