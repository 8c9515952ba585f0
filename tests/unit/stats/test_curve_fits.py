"""The fit of a/N + b to variances."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.optimize import lsq_linear

from cavcore.stats.variance_curves import fit_curve


@given(st.lists(st.floats(0, 1) | st.just(np.nan), min_size=4, max_size=4))
def test_curve_fit_matches_non_negative_least_squares(values):
    sizes, is_known = np.array([5, 20, 50, 300]), ~np.isnan(values)
    a, b, _ = fit_curve(sizes, np.column_stack([values, 1 / sizes]))
    design = np.column_stack([1 / sizes, np.ones(4)])[is_known]
    expected = [np.nan] * 2
    if is_known.sum() > 1:  # `nnls` of SciPy 1.15.0 returns a wrong optimum
        expected = lsq_linear(design, np.array(values)[is_known], (0, np.inf), "bvls", 1e-14).x
    assert [a[0], b[0]] == pytest.approx(expected, abs=1e-8, nan_ok=True)


def test_curve_fit_recovers_its_parameters():
    sizes = np.array([10, 20, 50, 100])
    assert fit_curve(sizes, 3 / sizes[:, None] + 0.2)[1].item() == pytest.approx(0.2)
    assert np.ravel(fit_curve(sizes, 3 / sizes[:, None])) == pytest.approx([3, 0, -1])
