"""The tables and the report of `Results`: lazy evaluation, escaping and stale inputs."""

import io

import numpy as np
import pytest
import torch
from torch import nn

from cavcore import InputError, run_study
from cavcore.analyses.variability import VariabilityCurves
from in_memory_studies import (
    POOL,
    QUICK_OPTIONS,
    build_mlp,
    draw_normal,
    run_mlp_study,
    run_paired_study,
)


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_expensive_tables_are_computed_lazily(monkeypatch):
    calls, compute_shard = [], VariabilityCurves.compute_shard

    def record_call(*arguments, **keywords):
        calls.append(arguments)
        return compute_shard(*arguments, **keywords)

    monkeypatch.setattr(VariabilityCurves, "compute_shard", record_call)
    results = run_mlp_study()
    results.plot(), repr(results), results._repr_html_(), list(results.tables)
    assert not calls
    assert len(results.tables["cav_variance"]) == 4
    assert len(results.tables["multi_run"])
    assert len(calls) == 1


def test_concept_names_are_escaped():
    name = "<b>$\\frac$"
    results = run_study(
        model=build_mlp(),
        layers=["1"],
        random=POOL,
        concepts={name: POOL[:9] + 1},
        classes={"k": {"index": 1, "examples": POOL}},
        **QUICK_OPTIONS,
    )
    assert name in repr(results)
    for page in (results._repr_html_(), results.report("deep/report.html").read_text()):
        assert "&lt;b&gt;$\\frac$" in page
    figure = results.plot()
    figure.savefig(svg := io.StringIO(), format="svg")
    assert "&lt;b&gt;$\\frac$" in svg.getvalue()
    assert figure._repr_png_().startswith(b"\x89PNG")


def test_low_cav_accuracy_is_attributed_to_the_method_if_another_succeeds():
    rng = np.random.default_rng(0)
    # One high-variance unit hides the concept from the mean difference, but not from a classifier.
    scales, shift = np.array([300, 1, 1]), np.array([0, 4, 0])
    results = run_study(
        model={"source": "activations"},
        layers=["l"],
        random=scales * rng.standard_normal((400, 3)),
        concepts={"c": scales * rng.standard_normal((100, 3)) + shift},
        classes={"k": rng.standard_normal((20, 3))},
        **QUICK_OPTIONS | {"cav": {"methods": ["dom", "logistic"]}},
    )
    assert "The dom CAVs barely tell this concept" in results.report(examples=False).read_text()


def test_strongest_and_weakest_examples_are_ranked_first():
    net = nn.Sequential(nn.Identity(), nn.Linear(400, 2))
    pool, concept, class_examples = draw_normal(380, 400).split([300, 60, 20])
    for rows in (concept[1:], pool[17:18], class_examples[3:4]):
        rows[:, :20] += 3
    results = run_study(
        model=net,
        layers=["0"],
        random=pool,
        concepts={"c": concept},
        classes={"k": {"index": 1, "examples": class_examples}},
    )
    first = results.tables["strongest_examples"].query("rank == 1").set_index(["among", "end"])
    selected = first.loc[[("concept", "weakest"), ("random", "strongest"), ("class", "strongest")]]
    assert list(selected.row) == [0, 17, 3]
    assert list(selected.strength) == pytest.approx([0, 1, 1], abs=0.25)


def test_report_is_refused_after_the_model_changes(tmp_path):
    net = build_mlp()
    results = run_mlp_study(model=net)
    net[-1].weight.data *= 2
    with pytest.raises(InputError, match="changed since the study ran"):
        results.report(tmp_path / "report.html")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("change", ["weight", "permutation", "examples"])
def test_only_tables_that_need_the_model_are_refused_after_a_change(change):
    torch.manual_seed(0)
    net = nn.Sequential(nn.Linear(4, 6), nn.Tanh(), nn.Flatten(), nn.Linear(30, 2))
    pool = draw_normal(40, 5, 4)
    keys = {"classes": {"k": {"index": 1, "examples": pool}}, "cav": {"methods": "dom", "runs": 3}}
    changed, expected = (
        run_paired_study(net, "0", "mean", pool + 1, pool, **keys) for _ in range(2)
    )
    expected_scores = expected.tables["scores"]
    net(pool).sum().backward()  # which changes no weight
    assert len(expected.tables["strongest_examples"])
    weight = net[-1].weight.data
    if change == "weight":
        weight[0, 0] = weight[0, 0].nextafter(torch.tensor(9.0))
    elif change == "permutation":
        weight.copy_(weight.flip(0))
    else:
        pool[-1] = 0
    with pytest.raises(InputError, match="changed since the study ran"):
        changed.tables["strongest_examples"]
    assert changed.tables["scores"].equals(expected_scores)
