"""The adjusted estimator, compared with stratified means, least squares and simulation."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.special import expit
from sklearn.tree import DecisionTreeClassifier, DecisionTreeRegressor

from cavcore.datasets.adjustment import OverlapSample
from cavcore.datasets.covariates import Covariate, encode_main_effects, encode_nonlinear_terms
from cavcore.datasets.overlap import estimate_propensity
from cavcore.stats.adjustment import adjust_effect
from cavcore.stats.records import ClassEffect
from cavcore.stats.verdicts import add_test_results


def make_sample(covariates, has_concept, units, propensity=None, multiplicities=None):
    """Return the sample of these rows, with the concept's first."""
    order, count = np.argsort(~has_concept, kind="stable"), len(has_concept)
    blocks = encode_main_effects(covariates, count), encode_nonlinear_terms(covariates, units)
    if propensity is None:
        propensity = estimate_propensity(np.hstack(blocks), has_concept, units).clip(0.05, 0.95)
    multiplicities = np.ones(count) if multiplicities is None else multiplicities
    arrays = has_concept, *blocks, propensity, multiplicities
    return OverlapSample(order, *(array[order] for array in arrays))


def adjust(sample, values, units):
    return adjust_effect(sample, values[sample.indices], units[sample.indices])


@given(st.integers(0, 2**32), st.integers(30, 90), st.floats(-5, 5))
def test_additive_confounding_is_removed_exactly_with_any_propensity(seed, count, effect):
    rng, units = np.random.default_rng(seed), np.arange(count)
    codes, numbers, has_concept = units // 2 % 3, rng.lognormal(size=count), units % 2 == 0
    numbers[:4] = np.nan
    outputs = rng.normal(size=3)[codes] + np.nan_to_num(numbers, nan=7) + effect * has_concept + 1e4
    covariates = [Covariate("a", codes), Covariate("b", numbers, True)]
    sample = make_sample(covariates, has_concept, units, rng.uniform(0.05, 0.95, count))
    assert adjust(sample, outputs[:, None], units).influence.effects == pytest.approx(
        effect, abs=1e-3
    )


def test_the_effect_is_the_mean_over_the_strata_of_the_table():
    rng, units = np.random.default_rng(0), np.arange(3000)
    codes = rng.integers(3, size=3000)
    has_concept = rng.random(3000) < np.array([0.15, 0.5, 0.8])[codes]
    outputs = 3 * codes + np.array([-2, 0, 4])[codes] * has_concept + rng.normal(size=3000)
    multiplicities = np.where(has_concept, 1.0, 6.0)  # a sixth of the negatives was sampled
    sample = make_sample([Covariate("a", codes)], has_concept, units, None, multiplicities)
    shares = np.bincount(codes, multiplicities) / multiplicities.sum()
    means = [[outputs[(codes == k) & (has_concept == s)].mean() for k in range(3)] for s in (0, 1)]
    effects = adjust(sample, outputs[:, None], units).influence.effects
    assert effects == pytest.approx(shares @ np.subtract(means[1], means[0]), abs=0.01)


def test_a_confounder_as_strong_as_the_robustness_value_removes_the_effect():
    rng, units = np.random.default_rng(0), np.arange(4000)
    codes, hidden = rng.integers(2, size=4000), rng.normal(size=4000)
    has_concept = hidden + 0.2 * codes + rng.normal(size=4000) > 0

    def regress_out(values, *columns):
        design = np.column_stack([np.ones(4000), *columns])
        return values - design @ np.linalg.lstsq(design, values)[0]

    # The output has no effect of the concept, and `hidden` explains the same share of both.
    share = (
        1
        - regress_out(has_concept * 1.0, codes, hidden).var()
        / regress_out(has_concept * 1.0, codes).var()
    )
    noise = regress_out(rng.normal(size=4000), codes, has_concept, hidden)
    noise *= regress_out(hidden, codes, has_concept).std() / noise.std() * np.sqrt(1 / share - 1)
    sample = make_sample([Covariate("a", codes)], has_concept, units)
    result = adjust(sample, (codes + hidden + noise)[:, None], units)
    assert result.robustness_values == pytest.approx(share, abs=0.005)


@pytest.mark.parametrize("kind", ["confounded", "grouped", "skewed"])
def test_intervals_cover_the_effect(kind):
    rng, tests = np.random.default_rng(0), []
    for _ in range(5):
        sizes = rng.geometric(0.15, 60) if kind == "grouped" else np.ones(300, int)
        units, (a, b) = np.arange(len(sizes)).repeat(sizes), rng.normal(size=(2, len(sizes)))
        score = a + 0.5 * np.abs(b) - (2.5 if kind == "skewed" else 0.4)
        has_concept = (rng.random(len(sizes)) < expit(score))[units]
        noise = (rng.lognormal if kind == "skewed" else rng.normal)(size=(len(sizes), 300))
        covariates = [Covariate("a", a[units], True), Covariate("b", b[units], True)]
        sample = make_sample(covariates, has_concept, units)
        influence = adjust(sample, (2 * score[:, None] + noise)[units], units).influence
        records = [
            ClassEffect("", row, 0.0) for row in influence.estimate_effect().split_by_class()
        ]
        tests += [test for _, test in add_test_results(records, 0.05)]
    assert 0.93 <= np.mean([test.effect_low <= 0 <= test.effect_high for test in tests]) <= 0.995


def test_the_effect_its_error_and_its_robustness_value_match_doubleml():
    import doubleml  # slow to load

    rng, units = np.random.default_rng(0), np.arange(3000)
    codes = rng.integers(2, size=(3000, 2))
    cells = codes @ [2, 1]
    has_concept = rng.random(3000) < np.array([0.2, 0.6, 0.75, 0.35])[cells]
    effects = np.array([1.5, 0.2, -0.5, 1.0])[cells] * has_concept
    outputs = np.array([0, 3, 1, -2])[cells] + effects + rng.normal(size=3000)
    covariates = [Covariate("a", codes[:, 0]), Covariate("b", codes[:, 1])]
    result = adjust(make_sample(covariates, has_concept, units), outputs[:, None], units)
    (estimate,) = result.influence.estimate_effect().split_by_class()

    np.random.seed(0)  # DoubleML draws its folds from the global generator
    data = doubleml.DoubleMLData.from_arrays(codes, outputs, has_concept * 1)
    reference = doubleml.DoubleMLIRM(data, DecisionTreeRegressor(), DecisionTreeClassifier())
    reference.fit().sensitivity_analysis()
    assert estimate.effect == pytest.approx(reference.coef.item(), abs=0.2 * reference.se.item())
    assert estimate.variance**0.5 == pytest.approx(reference.se.item(), rel=0.03)
    assert result.robustness_values == pytest.approx(reference.sensitivity_params["rv"], abs=0.005)
