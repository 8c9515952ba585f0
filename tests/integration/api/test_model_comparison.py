"""Several models in one study."""

import pandas as pd
import pytest
import torch
from scipy import stats
from torch import nn
from torch.testing import assert_close

import cavcore
from cavcore.config.study import load_study
from in_memory_studies import draw_normal

POOL, UNPAIRED = draw_normal(80, 4), draw_normal(30, 4, seed=1) + 1
STUDY_KEYS = {"layers": ["0"], "random": POOL, "classes": {"k": {"index": 1}}}


def build_model(seed):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 2))


def test_each_difference_is_a_t_test_on_the_shared_examples():
    nets = {"old": build_model(1), "new": build_model(2), "copy": build_model(1)}
    concepts = {"pairs": {"examples": POOL + 1, "negatives": POOL, "paired": True}, "set": UNPAIRED}
    tables = cavcore.run_study(models=nets, concepts=concepts, **STUDY_KEYS).tables
    rows = tables["model_differences"].set_index(["model", "against", "concept"])
    original, edited, unpaired = (
        (nets["new"](x) - nets["old"](x)).diff().detach().double().ravel()
        for x in (POOL, POOL + 1, UNPAIRED)
    )
    tests = {
        "pairs": stats.ttest_rel(edited, original),
        "set": stats.ttest_ind(unpaired, original, equal_var=False),
    }
    assert len(rows) == 3 * 2
    for concept, test in tests.items():
        row = rows.loc["new", "old", concept]
        assert row.p_value == pytest.approx(test.pvalue, rel=1e-3)
        assert [row.difference_low, row.difference_high] == pytest.approx(
            test.confidence_interval(), abs=1e-5
        )
        assert row.difference == pytest.approx(row.effect - row.effect_against, abs=1e-6)
        assert rows.verdict["copy", "old", concept] == "negligible"
    assert list(tables["findings"].model[:3]) == list(nets)


def test_rows_of_each_model_equal_those_of_a_single_model_study():
    keys = STUDY_KEYS | {
        "concepts": {"c": UNPAIRED},
        "classes": {"k": {"index": 1, "examples": POOL}},
    }
    keys |= {"cav": {"methods": "dom"}, "variability": {"n_random": 5, "draws": 2, "repeats": 1}}
    combined = cavcore.run_study(
        models={"a": build_model(1), "b": {"module": build_model(2), "layers": "1"}}, **keys
    )
    single = cavcore.run_study(model=build_model(2), **keys | {"layers": "1"})
    for name, table in single.tables.items():
        if not table.empty:
            rows = combined.tables[name].query("model == 'b'").reset_index(drop=True)
            columns = table.columns.drop("p_adjusted", errors="ignore")
            pd.testing.assert_frame_equal(
                rows[columns], table[columns], check_dtype=False, obj=name
            )
    assert combined.plot("effects").axes
    with pytest.raises(cavcore.InputError, match="Select one with model="):
        combined.steer(build_model(1), "c", "0")


@pytest.mark.parametrize(
    ("make_keys", "message"),
    [
        (lambda net: {"model": net, "models": {"a": net}}, "not both"),
        (lambda net: {"models": {"a": net, "b": net[:2]}}, "target: log_odds"),
        (lambda net: {}, "model: this key is missing"),
        (lambda net: {"models": {"a": net}, "layers": None}, "layers: this key is missing"),
        (lambda net: {"models": {"a": {"source": "activations"}}}, "models.a: models share"),
        (lambda net: {"models": {"a": net, "b": net[1:]}}, "models.b: The model fails"),
    ],
)
def test_invalid_models_raise_input_error(make_keys, message):
    with pytest.raises(cavcore.InputError, match=message):
        cavcore.run_study(concepts={"c": UNPAIRED}, **STUDY_KEYS | make_keys(build_model(1))).plot()


def test_trained_models_share_a_table_and_a_target():
    model = {"source": "train", "name": "mlp", "target": "y", "table": "train.csv"}
    config = {"name": "s", "layers": 0, "random": "pool.csv", "classes": {"k": {}}}
    config["concepts"] = {"c": {"where": {"x": 1}}}
    for other, path in (({"epochs": 2}, "train.csv"), ({"table": "fixed.csv"}, "pool.csv")):
        study = load_study(config | {"models": {"a": model, "b": model | other}})
        assert {named.examples.path for named in study.sets[1:]} == {path}
    with pytest.raises(cavcore.InputError, match="predict different columns"):
        load_study(config | {"models": {"a": model, "b": model | {"target": "z"}}})


def test_integer_model_name_selects_that_model():
    net = build_model(1)
    results = cavcore.run_study(
        models={1: build_model(2), 0: net}, concepts={"c": UNPAIRED}, **STUDY_KEYS
    )
    expected = net[0](POOL) + net[0](UNPAIRED).mean(0) - net[0](POOL).mean(0)
    with results.steer(net, "c", "0", model=0):
        assert_close(net[0](POOL), expected)
