"""Logistic regression from a Gram matrix: Newton's method on the dual, by conjugate gradients.

alpha_i is cost_i · sigmoid(logit_i), and at the optimum logit_i is minus the signed margin. There
is no line search, because a fit that does not converge is repeated by the primal solver.
"""

import numpy as np

from cavcore.cav.solvers import problem, symmetric
from cavcore.cav.solvers.logistic_loss import MAX_LOGIT, TOLERANCE, compute_sigmoid, has_converged
from cavcore.linalg.jit import jit_helper, jit_kernel
from cavcore.linalg.kernels import add_scaled, allocate_aligned, dot, pad_length
from cavcore.utils.arrays import Array

_MAX_NEWTON_ITERATIONS = 40
_MAX_CG_REDUCTION = 0.1  # each Newton step multiplies the residual by at most this


@jit_helper
def _solve_dual(
    gram: Array, gram_float32: Array, squared_radius: float, costs: Array, record: Array
) -> Array:
    """Return the dual coefficients. Newton steps use `gram_float32`; the gap uses `gram`."""
    size = len(costs)
    work = allocate_aligned(5, pad_length(size), costs)
    alpha, logits, margins, ridge, residual = work[0], work[1], work[2], work[3], work[4]
    positive_cost, negative_cost = problem.sum_by_class(costs)
    for i in range(size):
        alpha[i] = costs[i] / (positive_cost if costs[i] > 0 else negative_cost)
    symmetric.multiply_symmetric(gram, size, alpha, margins)
    squared_distance = dot(alpha, margins)  # between the class means
    if problem.is_zero_vector(squared_distance, 2.0, squared_radius):
        log_odds = np.log(positive_cost / negative_cost)
        problem.write_record(record, problem.DEGENERATE, log_odds, 0.0, 0.0)
        return alpha
    # Start from the mean difference, scaled so that the means are a few logits apart.
    scale = 1.0 / (1.0 / positive_cost + 1.0 / negative_cost)
    scale = min(scale, 3.0 * np.log(1.0 + scale * squared_distance) / squared_distance)
    positive_logit = np.log(scale / (positive_cost - scale))
    negative_logit = np.log(scale / (negative_cost - scale))
    for i in range(size):
        logits[i] = positive_logit if costs[i] > 0 else negative_logit
    intercept, status, gap, squared_norm = 0.0, problem.FAILED, np.inf, 0.0
    for _ in range(_MAX_NEWTON_ITERATIONS):
        for i in range(size):
            probability, variance = compute_sigmoid(logits[i])
            alpha[i], ridge[i] = costs[i] * probability, 1.0 / (abs(costs[i]) * variance)
        symmetric.multiply_symmetric(gram, size, alpha, margins)
        gap = imbalance = 0.0
        for i in range(size):
            sign = 1.0 if costs[i] > 0 else -1.0
            primal_logit = -sign * (margins[i] + intercept)
            residual[i] = sign * (primal_logit - logits[i])
            # The gap is a sum of divergences, each bounded by the largest slope between two logits.
            has_same_sign = primal_logit * logits[i] > 0
            steepest_logit = min(abs(primal_logit), abs(logits[i])) if has_same_sign else 0.0
            max_slope = compute_sigmoid(steepest_logit)[1]
            gap += 0.5 * abs(costs[i]) * max_slope * residual[i] ** 2
            imbalance -= alpha[i]
        gap += imbalance * imbalance * squared_radius
        squared_norm = dot(alpha, margins)
        if has_converged(gap, squared_norm, 0.0):
            status = problem.CONVERGED
            break
        error = np.sqrt(2.0 * gap / abs(squared_norm))
        reduction = min(_MAX_CG_REDUCTION, max(error, 0.3 * TOLERANCE / error))
        step, intercept_step = symmetric.solve_dual_step(
            gram_float32, size, ridge, residual, imbalance, reduction
        )
        intercept += intercept_step
        for i in range(size):
            logit_step = step[i] * ridge[i] * (1.0 if costs[i] > 0 else -1.0)
            # The step is linear in the logit towards a bound of alpha, which it so cannot cross,
            # and linear in alpha away from the bound.
            if logit_step * logits[i] < 0:
                logit_step = np.copysign(np.log1p(abs(logit_step)), logit_step)
            logits[i] = max(-MAX_LOGIT, min(logits[i] + logit_step, MAX_LOGIT))
    problem.write_record(record, status, intercept, squared_norm, gap)
    return alpha


@jit_kernel
def fit_batch(
    gram: Array, indices: Array, costs: Array, row_counts: Array, alphas: Array, records: Array
) -> None:
    """Write each fit's dual coefficients to `alphas`, (fits, max rows), and its record."""
    fit_gram = symmetric.allocate_gram(indices.shape[1], gram)
    gram_float32 = symmetric.allocate_gram(indices.shape[1], np.empty(0, np.float32))
    for k in range(len(row_counts)):
        size = row_counts[k]
        rows, row_costs, alpha = indices[k, :size], costs[k, :size], alphas[k, :size]
        previous_rows = indices[k - 1, : row_counts[k - 1] if k else 0]
        start = symmetric.find_first_changed_row(rows, previous_rows)
        squared_radius = symmetric.gather_triangle(gram, rows, start, fit_gram)
        symmetric.round_triangle(fit_gram, start, len(rows), gram_float32)
        solution = _solve_dual(fit_gram, gram_float32, squared_radius, row_costs, records[k])
        add_scaled(alpha, 1.0, solution)
        symmetric.finalize_coefficients(fit_gram, rows, row_costs, alpha, records[k])
