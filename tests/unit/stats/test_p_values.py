"""P-values, the AUC and verdicts, against reference implementations."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats
from sklearn.metrics import roc_auc_score

from cavcore.stats.scoring import compute_auc, compute_welch_p_value
from cavcore.stats.verdicts import adjust_p_values, is_mixed


@given(st.lists(st.floats(1e-6, 1), min_size=1, max_size=30))
def test_adjusted_p_values_match_the_benjamini_hochberg_definition(p_values):
    ranked = [(p, sum(other <= p for other in p_values)) for p in p_values]
    expected = [min(q * len(p_values) / rank for q, rank in ranked if q >= p) for p in p_values]
    np.testing.assert_allclose(adjust_p_values(np.array(p_values)), expected)


def test_a_nan_p_value_still_counts_as_a_test():
    np.testing.assert_allclose(adjust_p_values(np.array([0.01, np.nan])), [0.02, np.nan])


@given(st.integers(0, 1000))
def test_welch_p_value_and_auc_match_scipy_and_sklearn(seed):
    rng = np.random.default_rng(seed)
    first, second = rng.integers(0, 9, 12).astype(float), rng.integers(1, 12, 7).astype(float)
    expected = stats.ttest_ind(first, second, equal_var=False).pvalue
    assert compute_welch_p_value(
        np.r_[first, np.nan][:, None], second[:, None]
    ).item() == pytest.approx(expected)
    assert compute_auc(first[None], second[None]).item() == pytest.approx(
        roc_auc_score(np.arange(19) < 12, np.r_[first, second])
    )


@pytest.mark.parametrize(
    ("verdict", "is_mean_small", "expected"),
    [
        ("negligible", False, True),
        ("unclear", False, False),
        ("unclear", True, True),
        ("raises", True, False),
    ],
)
def test_mixed_requires_a_flat_mean_and_a_change_above_the_bound(verdict, is_mean_small, expected):
    assert is_mixed(verdict, 2.0, 1.0, is_mean_small) == expected
    assert not is_mixed(verdict, 1.0, 1.0, is_mean_small)
