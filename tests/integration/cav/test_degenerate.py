"""Problems whose optimal CAV is zero."""

import numpy as np
import pytest

from cavcore import draw_random_sets, fit_cavs
from oracles import (
    is_hinge_optimum_zero,
    make_layer,
)


@pytest.mark.parametrize("scale", [1e-2, 1, 1e2])
@pytest.mark.parametrize(("n", "n_random"), [(20, 60), (60, 20)])
def test_degenerate_hinge_cavs_match_a_linear_program(n, n_random, scale):
    concept, pool = make_layer(6, n, 2000, shift=0.4 if n > n_random else 0.8)
    draws = draw_random_sets(2000, n_random, 60)
    cavs = fit_cavs(concept * scale, pool * scale, draws, "hinge")
    expected = np.array([is_hinge_optimum_zero(concept, pool[rows]) for rows in draws])
    assert 0 < expected.sum() < 60
    assert cavs.converged.all()
    np.testing.assert_array_equal(cavs.degenerate, expected)
    np.testing.assert_array_equal(np.isnan(cavs.tcav(pool[:10])), expected)
    assert not cavs.vectors()[expected].any()
    assert not fit_cavs(concept, pool, draws, "hinge", class_weight="balanced").degenerate.any()


@pytest.mark.parametrize("method", ["logistic", "hinge", "dom"])
@pytest.mark.parametrize(("width", "n"), [(5, 12), (600, 12), (220, 450)])
def test_identical_classes_are_degenerate(width, n, method):
    concept, _ = make_layer(width, n)
    cavs = fit_cavs(concept, concept, np.arange(n)[None, ::-1], method)
    assert cavs.degenerate.all()
    assert np.isnan(cavs.tcav(concept)).all()


@pytest.mark.parametrize("method", ["logistic", "hinge", "dom"])
@pytest.mark.parametrize("width", [5, 600])
def test_constant_layer_is_degenerate(width, method):
    draws = draw_random_sets(30, 9, 4)
    concept, pool = np.full((5, width), 0.1), np.full((30, width), 0.1)
    assert fit_cavs(concept, pool, draws, method).degenerate.all()


@pytest.mark.parametrize("scale", [0.01, 0.1, 1, 10])
def test_borderline_zero_hinge_cav_is_degenerate(scale):
    # Only the concept row's duplicate cancels it, with its coefficient exactly at the bound.
    concept, pool = np.array([[scale]]), np.array([[scale], [0.0], [-scale]])
    assert is_hinge_optimum_zero(concept, pool)
    assert fit_cavs(concept, pool, [[0, 1, 2]], "hinge").degenerate.all()
