"""Scores, their tests and their intervals on synthetic activations."""

from dataclasses import replace

import numpy as np
import pytest
from hypothesis import example, given
from hypothesis import strategies as st
from scipy.optimize import linprog

import cavcore
from cavcore.stats.score_estimate import SOURCES, Uncertainty
from planted import SMALL_SETTINGS, make_planted_sample


@pytest.mark.parametrize("method", ["logistic", "hinge", "dom"])
@pytest.mark.parametrize("width", [10, 700])
def test_a_planted_concept_is_found_with_its_direction(width, method):
    concept, pool, gradients = make_planted_sample(width, shift=2.5)
    result = cavcore.significance(concept, pool, gradients, method, **SMALL_SETTINGS)
    assert (result.random_p, result.direction) == (0.01, 1)
    assert result.p_value < 0.01
    assert 0.5 < result.tcav_low < result.tcav <= result.tcav_high
    assert result.tcav == 1 or sum(result.shares.values()) == pytest.approx(1)
    cavs = cavcore.fit_cavs(concept, pool, cavcore.draw_random_sets(600, 20, 5), method)
    assert result.tcav == pytest.approx(cavs.tcav(gradients).mean())
    assert cavcore.significance(concept, pool, -gradients, method, **SMALL_SETTINGS).direction == -1


@pytest.mark.parametrize(
    "setting", ["independent", "in the pool", "small pool", "duplicates", "discrete"]
)
def test_random_concepts_get_uniform_p_values(setting):
    results = []
    for seed in range(120):
        concept, pool, gradients = make_planted_sample(
            5, 20, 30 if setting == "small pool" else 200, 0, seed
        )
        if setting == "in the pool":
            concept = pool[:20]
        elif setting == "duplicates":
            concept = concept[:5].repeat(4, axis=0)
        elif setting == "discrete":
            concept, pool = (np.random.default_rng([seed, n]).choice(pool[:6], n) for n in (20, 40))
        results.append(cavcore.significance(concept, pool, gradients, "dom", 20, 15, 39, seed))
    for column in ("random_p", "p_value"):
        p_values = np.array([getattr(result, column) for result in results])
        assert np.sum(p_values <= 0.05) <= 14  # a valid test exceeds this once in 1,000
        assert 0.35 < np.mean(p_values <= 0.5) < 0.65
    assert np.mean([result.t_test_p <= 0.05 for result in results]) > 0.2


def test_intervals_cover_the_expected_score():
    samples = (make_planted_sample(shift=0.6, seed=seed) for seed in range(100))
    results = [cavcore.significance(*sample, "dom", 20, 10, 1) for sample in samples]
    scores = np.array([result.tcav for result in results])
    assert np.mean([r.tcav_low <= scores.mean() <= r.tcav_high for r in results]) >= 0.9
    assert np.mean([r.tcav_high - r.tcav_low for r in results]) < 1.5 * 3.92 * scores.std()


@given(
    st.floats(0, 1),
    st.booleans(),
    st.lists(st.floats(0, 2), min_size=4, max_size=4),
    st.floats(0.02, 0.3),
)
@example(score=1, resamples_agree=True, variances=[0.1, 0, 0, 0], margin=0.05)
@example(score=0, resamples_agree=True, variances=[0, 0.1, 0, 0], margin=0.05)
def test_a_plan_reaches_its_margin(score, resamples_agree, variances, margin):
    resampled = score if resamples_agree else 0.5
    # A second score, which needs other counts, must not affect the first.
    fields = [score, 0.4], [resampled, 0.4], [[20, 500, 40, 100]] * 2, [variances, [0, 0, 3, 0]]
    uncertainty = Uncertainty(*map(np.array, fields), unit_sizes=np.array([[1, 1, 2, 1]] * 2))
    low, high = (end[0] for end in uncertainty.compute_interval())
    assert 0 <= low <= score <= high <= 1
    assert high > low
    plan = uncertainty.plan_counts(margin)
    counts = np.column_stack([getattr(plan, f"{source}_needed") for source in SOURCES]).astype(int)
    assert (replace(uncertainty, counts=counts).margin <= margin).all()
    assert (plan.advice[0] == "precise enough") == (uncertainty.margin[0] <= margin)
    assert uncertainty[[0]].plan_counts(margin).runs_needed == counts[0, 0]


def test_duplicates_do_not_inflate_the_auc():
    concept, pool, gradients = make_planted_sample(3000, n=25, pool_size=200, shift=0)
    duplicates = np.tile(concept, (4, 1)) * (1 + 1e-7 * np.arange(4).repeat(25)[:, None])
    assert cavcore.significance(duplicates, pool, gradients, **SMALL_SETTINGS).auc < 0.7
    assert cavcore.significance(concept + 0.3, pool, gradients, **SMALL_SETTINGS).auc > 0.95


@pytest.mark.parametrize("method", ["logistic", "hinge", "dom"])
def test_a_concept_of_a_few_discrete_values_is_separable(method):
    rng, values = np.random.default_rng(0), np.eye(8)
    concept, pool = values[rng.integers(2, size=60)], values[rng.integers(2, 8, size=300)]
    gradients = rng.standard_normal((20, 8))
    assert cavcore.significance(concept, pool, gradients, method, **SMALL_SETTINGS).auc == 1
    assert (
        cavcore.significance(pool[:60], pool[60:], gradients, method, **SMALL_SETTINGS).auc < 0.65
    )


@pytest.mark.parametrize("scale", [1e6, 1e9])
def test_hinge_on_large_values_matches_the_linear_program(scale):
    concept, pool, _ = make_planted_sample(n=200)
    draws = cavcore.draw_random_sets(600, 50, 8)
    cavs = cavcore.fit_cavs(scale * concept, scale * pool, draws, "hinge")
    assert not cavs.degenerate.any()
    for drawn, vector in zip(draws, cavs.vectors(), strict=True):
        signs = np.r_[np.ones(200), -np.ones(50)][:, None]
        rows = signs * np.c_[np.r_[concept, pool[drawn]], np.ones(250)]
        bounds = [(None, None)] * 11 + [(0, None)] * 250
        best = linprog(
            np.r_[[0] * 11, [1] * 250], -np.c_[rows, np.eye(250)], [-1] * 250, bounds=bounds
        )
        np.testing.assert_allclose(scale * vector, best.x[:10], atol=2e-3)


@pytest.mark.parametrize("width", [10, 700])
@pytest.mark.parametrize("method", ["logistic", "hinge", "dom"])
def test_a_common_offset_changes_no_score(method, width):
    concept, pool, gradients = make_planted_sample(width)
    original = cavcore.significance(concept, pool, gradients, method, **SMALL_SETTINGS)
    shifted = cavcore.significance(concept + 1e6, pool + 1e6, gradients, method, **SMALL_SETTINGS)
    assert shifted.degenerate_fits == original.degenerate_fits
    assert (shifted.tcav, shifted.auc) == pytest.approx((original.tcav, original.auc), abs=0.01)


def test_mostly_zero_cavs_are_not_testable():
    concept, pool, gradients = make_planted_sample(3, n=10, shift=0)
    result = cavcore.significance(
        concept, pool, gradients, "hinge", 300, permutations=9, class_weight="none"
    )
    assert result.degenerate_fits == result.fits
    assert np.isnan([result.random_p, result.tcav, result.tcav_low]).all()
    assert result.plan()["advice"] == "no score"


def test_the_default_balances_a_hinge_that_would_be_zero():
    concept, pool, gradients = make_planted_sample(3, n=10, shift=0.5)
    draws = cavcore.draw_random_sets(600, 300, 20)
    assert cavcore.fit_cavs(concept, pool, draws, "hinge").degenerate.any()
    balanced = cavcore.fit_cavs(concept, pool, draws, "hinge", class_weight="balanced")
    result = cavcore.significance(concept, pool, gradients, "hinge", 300, permutations=9)
    assert result.degenerate_fits == 0
    assert result.tcav == pytest.approx(balanced.tcav(gradients).mean())


def test_relative_significance_gives_opposite_effects_for_two_concepts():
    up, pool, gradients = make_planted_sample(shift=2)
    results = cavcore.relative_significance(
        {"up": up, "plain": pool[:50]}, gradients, **SMALL_SETTINGS
    )
    assert [(r.random_p, r.direction) for r in results.values()] == [(0.01, 1), (0.01, -1)]
    expected = gradients.mean(axis=0) @ (up.mean(axis=0) - pool[:50].mean(axis=0))
    assert [r.effect for r in results.values()] == pytest.approx([expected, -expected])


def test_a_large_pool_adds_little_variance():
    for seed in range(10):
        sample = make_planted_sample(pool_size=20_000, shift=1.2, seed=seed)
        result = cavcore.significance(*sample, "dom", 20, 20, 1, seed)
        assert result.shares["pool_examples"] <= 0.021 * result.shares["runs"]  # runs · N / M
        assert result.plan(0.05)["pool_examples_needed"] == 20_000
