"""The paper's measurements on synthetic activations, against its theory."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.optimize import linprog

import cavcore
from cavcore.concepts.reduced_layer import ReducedLayer
from cavcore.config.options import FitSettings, Options
from cavcore.extraction.metadata import SetMetadata
from cavcore.stats.surround import assess_surround
from oracles import make_layer
from planted import make_planted_sample


def test_the_direction_plan_reaches_its_cosine():
    concept, pool, _ = make_planted_sample(30, shift=1)
    plan = cavcore.plan_direction(concept, pool, 0.98, n_random=20)
    assert plan["cosine_now"] < 0.8
    draws = (
        cavcore.draw_random_sets(600, plan["n_random_needed"], plan["runs_needed"], s)
        for s in range(20)
    )
    directions = np.array([cavcore.fit_cavs(concept, pool, d).mean_direction() for d in draws])
    assert 0.975 < (directions[:10] @ directions[10:].T).mean() < 0.995


def test_difference_of_means_follows_theorem_2():
    concept, pool, gradients = make_planted_sample(pool_size=4000)
    tables = cavcore.variability(concept, pool, gradients, "dom", draws=20)
    fit = tables["curve_fits"].set_index("quantity").loc["raw_cav_variance"]
    assert fit.a == pytest.approx(pool.var(axis=0).sum(), rel=0.1)
    assert fit.slope == pytest.approx(-1, abs=0.05)
    sensitivities = tables["sensitivity_variance"]
    np.testing.assert_allclose(sensitivities.predicted, sensitivities.variance, rtol=0.25)
    multi_run = tables["multi_run"]
    assert (multi_run.sets * multi_run.n_random == 1000).all()
    assert multi_run.bias.abs().max() < 0.05
    assert tables["normality"][["normal", "sample"]].corr().iloc[0, 1] > 0.98


def test_the_scaled_intercept_converges_to_owens_limit():
    """Against a normal pool, N·exp(intercept) tends to n·exp(‖mean‖²/2) for many close examples."""
    rng = np.random.default_rng(0)
    concept, pool = rng.normal(0, 0.1, (50, 2)) + np.array([1, 0]), rng.standard_normal((40_000, 2))
    tables = cavcore.variability(concept, pool, n_random=[10_000], repeats=1, penalty=1e-3)
    assert tables["intercept"].scaled_intercept[0] == pytest.approx(50 * np.exp(0.5), rel=0.08)


def get_surround_verdict(concept, pool):
    sets = [
        (SetMetadata(role=role, name=role, examples=len(rows), shape=rows.shape[1:]), rows)
        for role, rows in (("concept", concept), ("random", pool))
    ]
    settings = FitSettings.from_config(Options(cav={"methods": ["dom"]}))
    contrast = ReducedLayer.from_sets(sets).make_contrast("concept", "dom", settings)
    return next(assess_surround(contrast)).surrounded


@given(st.integers(0, 10**6), st.floats(0, 3))
def test_surround_verdict_matches_a_linear_program(seed, shift):
    concept, pool, _ = make_planted_sample(4, 3, 25, shift, seed)
    offsets = pool - concept.mean(axis=0)
    is_inside = (
        linprog(np.zeros(25), A_eq=offsets.T, b_eq=np.zeros(4), bounds=(1, None)).status == 0
    )
    assert get_surround_verdict(concept, pool) == ("yes" if is_inside else "no")


def test_surround_verdict_on_a_face_and_in_a_subspace():
    concept, pool = make_layer(4, pool_size=500, shift=0.2)
    concept[:, 0] = -0.5  # the rectifier's minimum
    assert get_surround_verdict(concept, pool) == "no"
    pool[:, 0] = -0.5
    assert get_surround_verdict(concept, pool) == "within the pool's span"
    tables = cavcore.variability(*make_layer(200), method="dom", n_random=[2], draws=2, repeats=1)
    assert tables["surround"].surrounded[0] == "impossible"
