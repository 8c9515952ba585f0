"""The statistics and variance forecasts of a batch of CAVs."""

import numpy as np
import pytest

import cavcore
from cavcore import draw_random_sets, fit_cavs
from cavcore.cav.forecast import forecast_variance
from oracles import make_layer

METHODS = ["logistic", "hinge", "dom"]


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("width", [12, 100, 1200])
def test_statistics_match_those_of_explicit_vectors(width, method):
    concept, pool = make_layer(width, shift=2)
    gradients = np.random.default_rng(1).standard_normal((25, width))
    gradients[0] = 0
    cavs = fit_cavs(concept, pool, draw_random_sets(len(pool), 25, 30), method)
    vectors = cavs.vectors()
    units = vectors / np.linalg.norm(vectors, axis=1, keepdims=True)
    np.testing.assert_allclose(cavs.vectors(unit=True), units, atol=1e-12)
    assert cavs.variance() == pytest.approx(vectors.var(axis=0, ddof=1).sum(), rel=1e-6)
    assert cavs.variance(unit=True) == pytest.approx(units.var(axis=0, ddof=1).sum(), rel=1e-6)
    np.testing.assert_allclose(cavs.sensitivities(gradients), vectors @ gradients.T, atol=1e-8)
    np.testing.assert_array_equal(cavs.tcav(gradients), (vectors @ gradients.T > 0).mean(axis=1))
    cosines = units @ gradients[1:].T / np.linalg.norm(gradients[1:], axis=1)
    np.testing.assert_allclose(cavs.alignment(gradients), cosines.sum(axis=1) / 25, atol=1e-8)
    mean = units.mean(axis=0)
    np.testing.assert_allclose(cavs.mean_direction(), mean / np.linalg.norm(mean), atol=1e-8)


@pytest.mark.parametrize("class_weight", ["none", "balanced"])
@pytest.mark.parametrize(("method", "tolerance"), [("logistic", 0.2), ("dom", 0.1), ("hinge", 1.2)])
@pytest.mark.parametrize(("width", "n_random"), [(10, 40), (10, 200), (1500, 40)])
def test_single_fit_predicts_the_variance(width, n_random, method, tolerance, class_weight):
    concept, pool = make_layer(width, 30, 1000, shift=2)
    draws = draw_random_sets(1000, n_random, 400)
    cavs = fit_cavs(concept, pool, draws, method, class_weight=class_weight)
    gradients = cavs.space.project_vectors(pool[:8] - pool[8:16])
    forecast = forecast_variance(cavs, range(60), gradients.coordinates)
    assert cavs.predicted_variance().mean() == pytest.approx(cavs.variance(), rel=tolerance)
    assert forecast.raw.mean() > 0.75 * cavs.variance()  # the hinge's jackknife overestimates
    assert forecast.unit.mean() == pytest.approx(cavs.variance(unit=True), rel=tolerance + 0.15)
    measured = cavs.sensitivities(gradients).var(axis=0, ddof=1).sum()
    assert forecast.sensitivities.mean(axis=0).sum() == pytest.approx(
        measured, rel=tolerance + 0.15
    )


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("width", [12, 1200])
def test_fit_is_independent_of_its_batch(width, method):
    concept, pool = make_layer(width, shift=2)
    draws = draw_random_sets(len(pool), 25, 40, seed=3)
    expected = fit_cavs(concept, pool, draws, method).vectors()
    cavcore.set_threads(1)
    try:
        reversed_subset = fit_cavs(concept, pool, draws[:30:-1], method).vectors()
    finally:
        cavcore.set_threads(None)
    np.testing.assert_allclose(
        reversed_subset, expected[:30:-1], atol=1e-6 * np.abs(expected).max()
    )
