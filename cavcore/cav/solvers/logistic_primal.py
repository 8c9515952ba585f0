"""Logistic regression with few features: Newton's method with a line search."""

import numpy as np

from cavcore.cav.solvers import problem
from cavcore.cav.solvers.design import (
    Design,
    Hessian,
    allocate_hessian,
    compute_margins,
    factor_hessian,
    gather_design,
    solve_newton_system,
    sum_weighted_rows,
)
from cavcore.cav.solvers.logistic_loss import compute_derivatives, has_converged, run_line_search
from cavcore.linalg.jit import jit_helper, jit_kernel
from cavcore.linalg.kernels import add_scaled, dot
from cavcore.utils.arrays import Array

_MAX_NEWTON_ITERATIONS = 200
# Until a margin has changed by this much, every curvature is within 30% and the Hessian is reused.
_MAX_MARGIN_DRIFT = 0.25


@jit_helper
def _solve_primal(design: Design, hessian: Hessian, w: Array, record: Array) -> None:
    costs, size = design.costs, len(design.costs)
    gradient, step = np.zeros(len(w)), np.zeros(len(w))
    margins, margin_step = np.zeros(size), np.zeros(size)
    slopes, curvatures = np.zeros(size), np.zeros(size)
    positive_cost, negative_cost = problem.sum_by_class(costs)
    intercept = np.log(positive_cost / negative_cost)
    for i in range(size):
        margins[i] = intercept
    compute_derivatives(costs, margins, margin_step, 0.0, slopes, curvatures)
    alpha_sum = 2.0 * positive_cost * negative_cost / (positive_cost + negative_cost)  # at w = 0
    margin_drift, decrement, status = np.inf, np.inf, problem.FAILED
    for iteration in range(_MAX_NEWTON_ITERATIONS):
        intercept_gradient = sum_weighted_rows(design, slopes, gradient)
        add_scaled(gradient, 1.0, w)
        if iteration == 0 and problem.is_zero_vector(
            dot(gradient, gradient), alpha_sum, design.squared_radius
        ):
            status = problem.DEGENERATE
            break
        if margin_drift > _MAX_MARGIN_DRIFT:
            factor_hessian(design, curvatures, hessian)
            margin_drift = 0.0
        for j in range(len(w)):
            step[j] = -gradient[j]
        intercept_step = solve_newton_system(hessian, step, -intercept_gradient)
        decrement = -dot(gradient, step) - intercept_gradient * intercept_step
        if has_converged(0.5 * decrement, dot(w, w), 1e-26 * alpha_sum):
            add_scaled(w, 1.0, step)
            intercept += intercept_step
            status = problem.CONVERGED
            break
        compute_margins(design, step, intercept_step, margin_step)
        penalty_terms = (dot(w, step), dot(step, step))
        step_size = run_line_search(
            costs, margins, margin_step, penalty_terms, decrement, slopes, curvatures
        )
        add_scaled(w, step_size, step)
        intercept += step_size * intercept_step
        max_margin_step = 0.0
        for i in range(size):
            max_margin_step = max(max_margin_step, abs(margin_step[i]))
        margin_drift += step_size * max_margin_step
    problem.write_record(record, status, intercept, dot(w, w), 0.5 * decrement)


@jit_kernel
def fit_batch(
    points: Array,
    centre: Array,
    indices: Array,
    costs: Array,
    row_counts: Array,
    vectors: Array,
    records: Array,
) -> None:
    """Write each fit's CAV to `vectors`, (fits, width), and its record."""
    hessian = allocate_hessian(centre)
    for k in range(len(row_counts)):
        design = gather_design(points, centre, indices[k, : row_counts[k]], costs[k])
        w = np.zeros(design.rows.shape[1])
        _solve_primal(design, hessian, w, records[k])
        add_scaled(vectors[k], 1.0, w)
