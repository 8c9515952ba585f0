"""Intervals for duplicated examples, compared with t-tests on the independent units."""

import numpy as np
import pandas as pd
import pytest
from scipy import stats
from torch import nn

from cavcore import run_study, significance
from function_models import (
    BASE_CONFIG,
    FunctionModel,
    add_varying_effect,
    approximate_interval,
    average_groups,
    draw_near_duplicates,
    draw_rows,
    get_finding,
    get_first_feature,
    get_interval,
    make_pairs,
    make_table,
    run_function_study,
)


@pytest.mark.parametrize("side", ["concept", "pool"])
def test_near_duplicates_give_the_interval_of_their_group_means(side):
    sets = {"concept": draw_rows(100, 2), "pool": draw_rows(100, 3)}
    values = {name: rows[:, 0] for name, rows in sets.items()}
    sets[side] = draw_near_duplicates(40, 5)
    values[side] = average_groups(sets[side][:, 0], 5)
    expected = approximate_interval(stats.ttest_ind(*values.values(), equal_var=False))
    results = run_function_study(get_first_feature, *sets.values())
    for table in ("findings", "effects"):
        assert get_interval(results.tables[table].iloc[0]) == expected
    assert ("200 examples count as 40" in repr(results)) == (side == "concept")


def test_a_repeated_pool_counts_once():
    once, twice = (
        get_finding(get_first_feature, draw_rows(80), draw_rows(90, 3).repeat(k, 0)) for k in (1, 2)
    )
    assert get_interval(twice) == pytest.approx(get_interval(once), rel=1e-4)


def test_equal_rows_of_discrete_columns_are_independent():
    concept, pool = np.sign(draw_rows(200, 1)), np.sign(draw_rows(300, 2))
    expected = stats.ttest_ind(concept[:, 0], pool[:, 0], equal_var=False)
    assert get_interval(get_finding(get_first_feature, concept, pool)) == approximate_interval(
        expected
    )


@pytest.mark.parametrize(("copy_count", "unit_count"), [(1, 200), (10, 20)])
@pytest.mark.parametrize("noise", [0, 0.002])
def test_categorical_columns_do_not_merge_rows_with_a_continuous_column(
    copy_count, unit_count, noise
):
    concept, pool = draw_rows(unit_count, 1).repeat(copy_count, axis=0), draw_rows(1000)
    for rows in (concept, pool):
        rows[:, 1:] = rows[:, 1:] > 0
    concept[:, 0] += noise * draw_rows(200, 2)[:, 0]
    assert get_finding(get_first_feature, concept, pool).independent_examples == unit_count


def test_equal_activations_of_a_quantized_layer_are_not_duplicates():
    class Rounding(nn.Module):
        def forward(self, x):
            return x[:, :2] + (x[:, :2].sign() - x[:, :2]).detach()

    model = nn.Sequential(Rounding(), FunctionModel(get_first_feature))
    config = {"layers": "0", "classes": {"y": {"index": 1}}, "random": draw_rows(300)}
    results = run_study(config, model=model, concepts={"c": draw_rows(200, 1)})
    assert results.tables["findings"].independent_examples.item() == 200


def test_near_duplicate_pairs_and_their_model_difference_count_groups():
    negatives = draw_near_duplicates(40, 5)
    expected = approximate_interval(stats.ttest_1samp(average_groups(negatives[:, 2], 5), 0))
    models = {"old": FunctionModel(get_first_feature), "new": FunctionModel(add_varying_effect)}
    config = BASE_CONFIG | {"random": draw_rows(100)}
    tables = run_study(config, models=models, concepts={"c": make_pairs(negatives)}).tables
    assert get_interval(tables["findings"].set_index("model").loc["new"]) == expected
    assert get_interval(tables["model_differences"].iloc[0], "difference") == expected


@pytest.mark.parametrize("copy_count", [1, 5])
def test_reused_donors_count_once(copy_count):
    table, donors = make_table(500), np.linspace(1, 5, 20)
    table.loc[:19, "b"] = donors
    table = pd.concat([table[:20]] * copy_count + [table[20:]])
    results = run_function_study(
        lambda x: x[:, 0] + x[:, 1] ** 2, {"where": {"b": {"min": 1}}}, table
    )
    finding = results.tables["findings"].iloc[0]
    assert get_interval(finding) == approximate_interval(stats.ttest_1samp(donors**2, 0))
    assert (finding.examples, finding.independent_examples) == (20 * copy_count, 20)
    step = results.tables["effects"].iloc[0]  # the slope of b² at the mean donor is 6
    half_width = 6 * stats.sem(donors) * stats.t.ppf(0.975, 19)
    assert step.effect_high - step.effect == pytest.approx(half_width, rel=0.04)


def test_donors_with_a_constant_value_add_no_sampling_error():
    table = make_table(500)
    table.loc[:3, "b"] = 1.0
    finding = get_finding(add_varying_effect, {"where": {"b": 1}}, table)
    assert (finding.examples, finding.independent_examples) == (4, 200)


@pytest.mark.parametrize("duplicated_set", ["concept", "pool", "gradients"])
def test_near_duplicates_give_the_score_interval_of_one_row_per_group(duplicated_set):
    direction = np.float32([1, 0, 0, 0, 0, 0])

    def compute_width(rows):
        sets = {
            "concept": draw_rows(600, 4),
            "pool": draw_rows(600, 5),
            "gradients": draw_rows(600),
        }
        concept, pool, gradients = (sets | {duplicated_set: rows}).values()
        result = significance(
            concept + direction / 2, pool, gradients + direction, "dom", 200, 100, 1
        )
        return result.tcav_high - result.tcav_low, result.effect_high - result.effect_low

    rows = draw_near_duplicates(15, 20)
    assert compute_width(rows) == pytest.approx(compute_width(rows[::20]), rel=0.25)


def test_a_constant_negative_is_a_fixed_baseline():
    rows = draw_rows(100)
    finding = get_finding(
        get_first_feature, {"examples": rows, "negatives": 0 * rows, "paired": True}
    )
    assert get_interval(finding) == approximate_interval(stats.ttest_1samp(rows[:, 0], 0))
