"""Findings when the random pool contains outliers."""

import pytest
from scipy import stats

from function_models import (
    approximate_interval,
    draw_rows,
    get_finding,
    get_first_feature,
    get_interval,
    make_pairs,
    run_function_study,
)


@pytest.mark.parametrize("outlier_count", [1, 30, 100])
def test_outliers_do_not_change_the_negligibility_bound(outlier_count):
    pool = draw_rows(300)
    pool[:outlier_count, 0] = 9999
    finding = get_finding(lambda x: x[:, 0] + 3 * x[:, 1], make_pairs(draw_rows(50)), pool)
    assert finding.bound == pytest.approx(pool[outlier_count:, 0].std(ddof=1) / 20, rel=1e-4)
    assert finding.verdict == "raises"


def test_an_outlier_in_a_constant_pool_does_not_make_an_effect_negligible():
    pool = draw_rows(300)
    pool[0, 0] = 9999
    finding = get_finding(lambda x: (x[:, 0] - 9).relu() + 3 * x[:, 1], make_pairs(pool), pool)
    assert finding.verdict == "raises"


def test_an_outlier_does_not_hide_an_unpaired_effect():
    pool, concept = draw_rows(300), draw_rows(100, 1) + 1
    pool[0, 0] = 9999
    results = run_function_study(get_first_feature, concept, pool)
    finding = results.tables["findings"].iloc[0]
    expected = stats.ttest_ind(concept[:, 0], pool[1:, 0], equal_var=False)
    assert get_interval(finding) == approximate_interval(expected)
    assert (finding.verdict, finding.outliers) == ("associated", 1)
    assert finding.gap == pytest.approx(concept[:, 0].mean() - pool[:, 0].mean(), rel=1e-4)
    assert "leaves out negatives with an extreme output: 1." in repr(results)
