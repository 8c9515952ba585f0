"""Penalised logistic regression: the summed loss plus λ/2 ‖w‖²."""

from functools import partial

import numpy as np
from scipy.linalg import cho_factor, cho_solve
from scipy.special import expit

from cavcore.cav.fit_config import FitConfig, FittedRows, Method
from cavcore.cav.solver_selection import Solvers, run_primal_kernel
from cavcore.cav.solvers import logistic_dual, logistic_large, logistic_primal
from cavcore.linalg.spaces import FeatureSpace
from cavcore.utils.arrays import Array


def _fit_large(space: FeatureSpace, indices: Array, costs: Array) -> tuple[Array, Array]:
    return logistic_large.fit_cav(space.points, space.centre, indices, costs)


def _compute_influence(rows: FittedRows, config: FitConfig) -> Array:
    """Return the Newton step after omitting one copy of each negative: a sandwich estimator."""
    design = np.column_stack([rows.points, np.ones(len(rows.points))])
    probabilities = expit(rows.margins)
    variances = probabilities * expit(-rows.margins)
    weighted_design = design * np.sqrt(np.abs(rows.costs) * variances)[:, None]
    hessian = weighted_design.T @ weighted_design
    penalised = np.arange(rows.points.shape[1])  # all but the intercept
    hessian[penalised, penalised] += config.penalty
    is_negative = rows.multiplicities < 0
    steps = cho_solve(cho_factor(hessian), design[is_negative].T).T
    weights = (rows.costs / rows.multiplicities)[is_negative]
    leverages = weights * variances[is_negative] * np.einsum("ij,ij->i", steps, design[is_negative])
    return steps[:, :-1] * (weights * probabilities[is_negative] / (1 - leverages))[:, None]


_fit_primal = partial(run_primal_kernel, logistic_primal.fit_batch)
_SOLVERS = Solvers(_fit_primal, logistic_dual.fit_batch, _fit_large)
METHOD = Method(_SOLVERS.make_fitter, _compute_influence)
