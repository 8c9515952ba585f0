"""Each method's CAVs against independent reference solutions."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn.linear_model import SGDClassifier

from cavcore import draw_random_sets, fit_cavs
from cavcore.cav.cavs import Cavs
from cavcore.cav.fit_config import make_fit_config
from cavcore.linalg.spaces import FeatureSpace
from cavcore.linalg.stack import RowBlock, RowStack
from cavcore.utils.arrays import make_rng
from oracles import (
    compute_hinge_violation,
    compute_relative_error,
    is_hinge_optimum_zero,
    make_layer,
    solve_hinge,
    solve_logistic,
)

# (width, n, pool_size, n_random, count), chosen to cover every solver.
SHAPES = {
    "narrow": (8, 20, 300, 30, 3),
    "one random row": (8, 20, 300, 1, 3),
    "one row each, wide": (900, 1, 40, 1, 3),
    "narrow, thousands": (16, 30, 5000, 3000, 2),
    "shared Gram": (1500, 20, 100, 40, 8),
    "Gram per draw": (150, 20, 6000, 60, 3),
    "small pool, medium width": (100, 20, 150, 80, 8),
    "large": (250, 30, 4000, 1500, 2),
}


@pytest.fixture(scope="module")
def wide_layer():
    """A layer that is large enough for a float32 Gram matrix."""
    return make_layer(50_000, 15, 200)


def assert_optimal(concept, pool, draws, method, balanced=False, penalty=None):
    cavs = fit_cavs(concept, pool, draws, method, penalty, "balanced" if balanced else None)
    assert cavs.converged.all()
    options = {"balanced": balanced} | ({"penalty": penalty} if penalty else {})
    fits = zip(draws[:3], cavs.vectors(), cavs.intercepts, cavs.degenerate, strict=False)
    for rows, w, intercept, degenerate in fits:
        if method == "logistic":
            expected, expected_intercept = solve_logistic(concept, pool[rows], **options)
            assert compute_relative_error(w, expected) < 1e-4
            assert intercept == pytest.approx(expected_intercept, rel=1e-4, abs=1e-3)
        elif degenerate:
            assert is_hinge_optimum_zero(concept, pool[rows])
        else:
            assert compute_hinge_violation(concept, pool[rows], w, intercept, **options) < 1e-4
    return cavs


@pytest.mark.parametrize("method", ["logistic", "hinge"])
@pytest.mark.parametrize("scale", [1e-2, 1, 1e2])
@pytest.mark.parametrize("shape", SHAPES)
def test_every_solver_reaches_the_optimum(shape, scale, method):
    width, n, pool_size, n_random, count = SHAPES[shape]
    concept, pool = make_layer(width, n, pool_size, shift=1.5)
    concept[:, :2] = pool[:, :2] = 0  # constant features
    pool[1::7] = pool[0]
    draws = draw_random_sets(pool_size, n_random, count)
    assert_optimal(concept * scale, pool * scale, draws, method)


@pytest.mark.parametrize("method", ["logistic", "hinge"])
@pytest.mark.parametrize("shape", SHAPES)
def test_every_solver_reaches_the_optimum_with_balanced_weights(shape, method):
    width, n, pool_size, n_random, count = SHAPES[shape]
    draws = draw_random_sets(pool_size, n_random, count)
    assert_optimal(*make_layer(width, n, pool_size), draws, method, balanced=True)


@pytest.mark.parametrize("shape", ["narrow", "shared Gram", "Gram per draw", "large"])
def test_hinge_agrees_with_libsvm(shape):
    width, n, pool_size, n_random, count = SHAPES[shape]
    concept, pool = make_layer(width, n, pool_size, shift=1.5)
    draws = draw_random_sets(pool_size, n_random, count)
    actual = fit_cavs(concept, pool, draws, "hinge").vectors()[0]
    assert compute_relative_error(actual, solve_hinge(concept, pool[draws[0]])) < 1e-4


@pytest.mark.parametrize("method", ["logistic", "hinge"])
@pytest.mark.parametrize(
    ("variant", "scale"),
    [("none", 1e2), ("low rank", 1e2), ("concept in pool", 1), ("near copy", 1), ("offset", 1)],
)
def test_float32_gram_reaches_the_optimum(wide_layer, variant, scale, method):
    concept, pool = (rows.copy() for rows in wide_layer)
    if variant == "low rank":
        mixing = np.random.default_rng(0).standard_normal((4, 50_000)) / 100
        concept, pool = (concept[:, :4] + 1) @ mixing, pool[:, :4] @ mixing
    elif variant == "concept in pool":
        pool[::40] = concept[:5]
    elif variant == "near copy":
        pool[::10] = concept[0] + 1e-3 * pool[::10]
    elif variant == "offset":
        concept, pool = concept + 100, pool + 100
    assert_optimal(concept * scale, pool * scale, draw_random_sets(200, 40, 30), method)


@given(
    width=st.sampled_from([1, 2, 5, 70, 300]),
    n=st.integers(1, 30),
    n_random=st.integers(1, 90),
    log_penalty=st.floats(-3, 2),
    method=st.sampled_from(["logistic", "hinge"]),
    balanced=st.booleans(),
    seed=st.integers(0, 10**6),
)
def test_random_small_problems_reach_the_optimum(
    width, n, n_random, log_penalty, method, balanced, seed
):
    concept, pool = make_layer(width, n, 60, seed=seed, dtype=np.float64)
    concept += np.random.default_rng(seed).normal(0, 0.01, concept.shape)
    draws = draw_random_sets(60, n_random, 2, seed)
    assert_optimal(concept, pool, draws, method, balanced, 10**log_penalty)


@given(st.integers(0, 999), st.sampled_from(["logistic", "hinge"]), st.booleans(), st.booleans())
def test_fits_that_share_rows_reach_their_optima(seed, method, restricted, resampled):
    rng, (concept, pool) = np.random.default_rng(seed), make_layer(90, 12, 5000)
    pool[:6] = concept[:6]  # so that a row can be in both classes
    stack = RowStack([RowBlock("pool", pool), RowBlock("concept", concept)])
    space, concept_indices = FeatureSpace(stack), stack.get_block_indices(1)
    pool_indices = np.r_[:8, 4000:4012]
    positives = (
        rng.choice(concept_indices, (24, 12)) if resampled else np.tile(concept_indices, (24, 1))
    )
    negatives = rng.choice(pool_indices, (24, 9))
    fit_config = make_fit_config(method, None, None, 0)
    fit_space = (
        space.restrict_to_rows(np.r_[pool_indices, concept_indices]) if restricted else space
    )
    cavs = Cavs(fit_space, positives, negatives, fit_config)
    assert cavs.converged.all()
    for k in (1, 23):
        classes, w = (space.points[positives[k]], space.points[negatives[k]]), cavs.vectors()[k]
        if method == "logistic":
            assert compute_relative_error(w, solve_logistic(*classes)[0]) < 1e-4
        else:
            assert compute_hinge_violation(*classes, w, cavs.intercepts[k]) < 1e-4


@pytest.mark.parametrize("width", [8, 1500])
def test_dom_is_the_mean_difference_with_a_midpoint_intercept(width):
    concept, pool = make_layer(width, dtype=np.float64)
    draws = draw_random_sets(len(pool), 30, 20)
    cavs, means = fit_cavs(concept, pool, draws, "dom"), pool[draws].mean(axis=1)
    expected = concept.mean(axis=0) - means
    np.testing.assert_allclose(cavs.vectors(), expected, atol=1e-12)
    midpoints = (concept.mean(axis=0) + means) / 2
    np.testing.assert_allclose(cavs.intercepts, -(expected * midpoints).sum(axis=1), atol=1e-9)


@pytest.mark.parametrize("width", [8, 1500])
def test_sgd_matches_scikit_learn_on_uncentred_activations(width):
    concept, pool = make_layer(width, dtype=np.float64)
    draws = draw_random_sets(len(pool), 30, 10)
    cavs = fit_cavs(concept, pool, draws, "sgd", seed=4)
    random_state = int(make_rng(4, "sgd", 9).integers(2**31))
    model = SGDClassifier(alpha=0.01, max_iter=1000, tol=1e-3, random_state=random_state)
    model.fit(np.concatenate([concept, pool[draws[9]]]), np.arange(50) < 20)
    assert compute_relative_error(cavs.vectors()[9], model.coef_[0]) < 1e-8
    assert cavs.intercepts[9] == pytest.approx(model.intercept_[0])
    assert not cavs.converged.any()


def test_hinge_does_not_cycle_on_small_problems():
    for seed in range(400):
        rng = np.random.default_rng(seed)
        width, n, n_random = rng.integers(1, 7, 3)
        rows = rng.standard_normal((200, width)) * 10.0 ** rng.integers(3)
        draws = draw_random_sets(190, n_random, 200)
        assert fit_cavs(rows[-n:], rows[:190], draws, "hinge").converged.all()
