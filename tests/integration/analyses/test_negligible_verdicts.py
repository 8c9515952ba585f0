"""The evidence that a finding needs for the verdict "negligible"."""

import numpy as np
import pytest

from cavcore import run_study
from function_models import (
    BASE_CONFIG,
    CONCEPT_SHIFT,
    FunctionModel,
    add_rare_effect,
    add_varying_effect,
    draw_rows,
    get_finding,
    get_first_feature,
    get_interval,
    make_pairs,
    make_table,
    run_function_study,
)


def test_a_rare_effect_outside_the_sample_is_not_negligible():
    pool = draw_rows(3000)
    common_rows = pool[pool[:, 2] < 2][:200]
    finding = get_finding(add_rare_effect, make_pairs(common_rows), pool)
    assert (finding.verdict, finding.effect, finding.largest_change) == ("unclear", 0, 0)
    assert finding.effect_high > 0.1


def test_additional_pairs_are_evaluated_before_a_negligible_verdict():
    pool = draw_rows(1000)
    concept = {"edit": lambda row: row + CONCEPT_SHIFT, "limit": 10}
    finding = get_finding(add_rare_effect, concept, pool)
    assert finding.effect == pytest.approx(20 * np.mean(pool[:, 2] > 2.576))
    assert (finding.independent_examples, round(finding.largest_change)) == (1000, 20)
    assert finding.verdict in ("raises", "mixed")


def test_a_rare_difference_between_models_is_not_negligible():
    pool = draw_rows(1000)
    models = {"old": FunctionModel(get_first_feature), "new": FunctionModel(add_rare_effect)}
    config = BASE_CONFIG | {"random": pool}
    concepts = {"c": {"edit": lambda row: row + CONCEPT_SHIFT, "limit": 10}}
    row = run_study(config, models=models, concepts=concepts).tables["model_differences"].iloc[0]
    assert row.difference == pytest.approx(20 * np.mean(pool[:, 2] > 2.576))
    assert row.verdict != "negligible"


def test_an_effect_on_a_large_output_is_not_treated_as_rounding_error():
    finding = get_finding(lambda x: 1e6 + x[:, 0] + 3 * x[:, 1], make_pairs(draw_rows(50)))
    assert (finding.verdict, finding.effect) == ("raises", pytest.approx(3, abs=0.1))


@pytest.mark.parametrize(("pair_count", "verdict"), [(200, "unclear"), (1000, "negligible")])
def test_a_small_effect_is_negligible_with_enough_pairs(pair_count, verdict):
    results = run_function_study(
        lambda x: x[:, 0] + 0.01 * x[:, 1], make_pairs(draw_rows(pair_count))
    )
    assert results.tables["findings"].verdict.item() == verdict
    assert ("but rare ones may" in repr(results)) == (verdict == "unclear")


@pytest.mark.parametrize("input_form", ["pairs", "where"])
def test_an_unused_column_is_negligible_with_few_examples(input_form):
    table = make_table(40).assign(b=[0, 1] * 20)
    sets = (make_pairs(draw_rows(20)),) if input_form == "pairs" else ({"where": {"b": 1}}, table)
    finding = get_finding(lambda x: x[:, 0].tanh() * x[:, 2], *sets)
    assert (finding.verdict, *get_interval(finding)) == ("negligible", 0, 0)


@pytest.mark.parametrize("effect_size", [0.3, 3])
def test_effects_that_cancel_are_mixed(effect_size):
    negatives = np.concatenate([draw_rows(100), -draw_rows(100)])
    results = run_function_study(
        lambda x: 3 * x[:, 0] + effect_size * x[:, 1] * x[:, 2].sign(), make_pairs(negatives)
    )
    finding = results.tables["findings"].iloc[0]
    assert (finding.verdict, finding.spread) == ("mixed", pytest.approx(effect_size, rel=1e-4))
    assert f"single examples move by up to {effect_size:.2f}" in repr(results)
    assert results.plot().axes


def test_an_unpaired_effect_is_never_negligible():
    finding = get_finding(get_first_feature, draw_rows(200), effects={"negligible": 1})
    assert max(map(abs, get_interval(finding))) < 1
    assert finding.verdict == "unclear"


def test_an_edit_that_changes_no_row_is_not_negligible():
    concept = {"edit": lambda row: row | {"b": row["b"] + (row["c"] > 9)}}
    assert get_finding(add_varying_effect, concept, make_table(30)).verdict == "unclear"


def test_an_effect_on_a_category_without_pairs_is_not_negligible():
    def make_inputs(rows, category_count):
        return {"values": rows, "category": np.arange(len(rows)) % category_count}

    class CategoryModel(FunctionModel):
        def forward(self, values, category):
            return self.function(self.layer(values)) + values[:, 1] * (category == 7)

    pairs = make_pairs(draw_rows(30))
    pairs |= {side: make_inputs(pairs[side], 5) for side in ("examples", "negatives")}
    config = BASE_CONFIG | {"concepts": {"c": pairs}}
    results = run_study(
        config, model=CategoryModel(get_first_feature), random=make_inputs(draw_rows(90), 9)
    )
    assert results.tables["findings"].verdict.item() == "unclear"


@pytest.mark.parametrize(("pair_count", "verdict"), [(3, "unclear"), (6, "raises")])
def test_equal_changes_are_significant_from_six_pairs(pair_count, verdict):
    pairs = make_pairs(draw_rows(pair_count))
    assert get_finding(lambda x: x[:, 0] + x[:, 1], pairs).verdict == verdict
