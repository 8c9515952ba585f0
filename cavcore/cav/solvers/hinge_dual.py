"""The hinge loss from a Gram matrix.

Sequential minimal optimisation (SMO) identifies the rows on the margin. Conjugate gradients then
solve for their coefficients, which would take SMO many times longer. A row's residual is its label
minus w·x.
"""

import numpy as np

from cavcore.cav.solvers import hinge_loss, problem, symmetric
from cavcore.linalg.jit import jit_helper, jit_kernel
from cavcore.linalg.kernels import add_scaled, combine_rows, dot, pad_length
from cavcore.utils.arrays import Array

_MAX_OUTER_ITERATIONS = 14
_MAX_SMO_STEPS_PER_ROW = 20
_INITIAL_SMO_TOLERANCE, _SMO_TOLERANCE_DECAY = 1e-3, 0.2
_CG_REDUCTIONS = (1e-2, 1e-3, 1e-3)  # of the residual, in successive steps on the free coefficients
_MASKED = -1e30  # added to a score to exclude its row from an argmax
_RESIDUAL_BIAS = 64.0  # makes the residuals positive for `_pack_index`


@jit_helper
def _pack_index(value: float, index: int, index_mask: int) -> int:
    """Return a positive value's bits with `index` in the lowest ones, for a vectorised argmax."""
    return int((np.float64(value).view(np.int64) & ~index_mask) | index)


@jit_helper
def _update_masks(alpha: Array, costs: Array, up_mask: Array, down_mask: Array, i: int) -> None:
    """Mask each direction in which `alpha[i]` is at its bound."""
    up_mask[i] = 0.0 if alpha[i] < max(costs[i], 0.0) else _MASKED
    down_mask[i] = 0.0 if alpha[i] > min(costs[i], 0.0) else _MASKED


@jit_helper
def _run_smo(
    gram: Array, diagonal: Array, costs: Array, alpha: Array, residuals: Array, tolerance: float
) -> float:
    """Update pairs until none violates optimality by over `tolerance`; return the intercept."""
    size = len(costs)
    index_mask = 1
    while index_mask < size:
        index_mask = 2 * index_mask + 1
    up_mask, down_mask = np.zeros(size), np.zeros(size)
    for k in range(size):
        _update_masks(alpha, costs, up_mask, down_mask, k)
    intercept = 0.0
    for _ in range(_MAX_SMO_STEPS_PER_ROW * size):
        best = 0
        for k in range(size):
            best = max(best, _pack_index(residuals[k] + up_mask[k] + _RESIDUAL_BIAS, k, index_mask))
        i = best & index_mask
        intercept, row_i, diagonal_i = residuals[i], gram[i], diagonal[i] * (1.0 + 1e-12) + 1e-100
        best = 0
        for k in range(size):
            violation = intercept - residuals[k] + down_mask[k]
            gain = violation * violation / abs(diagonal_i + diagonal[k] - 2.0 * row_i[k])
            best = max(best, _pack_index(gain if violation > tolerance else -1.0, k, index_mask))
        if best == 0:
            break
        j = best & index_mask
        upper, lower = max(costs[i], 0.0), min(costs[j], 0.0)
        step = (intercept - residuals[j]) / abs(diagonal_i + diagonal[j] - 2.0 * row_i[j])
        step = min(step, upper - alpha[i], alpha[j] - lower)
        alpha[i] = upper if step >= (upper - alpha[i]) * (1.0 - 1e-14) else alpha[i] + step
        alpha[j] = lower if step >= (alpha[j] - lower) * (1.0 - 1e-14) else alpha[j] - step
        _update_masks(alpha, costs, up_mask, down_mask, i)
        _update_masks(alpha, costs, up_mask, down_mask, j)
        row_j = gram[j]
        for k in range(size):
            residuals[k] -= step * (np.float64(row_i[k]) - np.float64(row_j[k]))
    return intercept


@jit_helper
def _solve_free_coefficients(
    gram: Array, gram_float32: Array, costs: Array, alpha: Array, residuals: Array, intercept: float
) -> float:
    """Optimise the coefficients that are not at a bound, until one reaches it.

    Returns the intercept. The steps use the workspace `gram_float32`; the residuals use `gram`.
    """
    free, free_count = np.empty(len(alpha), np.int32), 0
    for i in range(len(alpha)):
        free[free_count] = i
        free_count += alpha[i] != 0.0 and alpha[i] != costs[i]
    if free_count == 0:
        return intercept
    free = free[:free_count]
    symmetric.gather_triangle(gram, free, 0, gram_float32)
    free_residuals, ridge = np.zeros(pad_length(free_count)), np.zeros(pad_length(free_count))
    margin_step = np.zeros(pad_length(len(alpha)))
    for reduction in _CG_REDUCTIONS:
        for k in range(free_count):
            free_residuals[k] = residuals[free[k]]
        step, intercept = symmetric.solve_dual_step(
            gram_float32, free_count, ridge, free_residuals, 0.0, reduction
        )
        step_size, blocking_index, blocking_bound = 1.0, -1, 0.0
        for k in range(free_count):
            i = free[k]
            bound = max(costs[i], 0.0) if step[k] > 0 else min(costs[i], 0.0)
            if abs(bound - alpha[i]) < step_size * abs(step[k]):
                step_size, blocking_index, blocking_bound = (bound - alpha[i]) / step[k], i, bound
        for k in range(free_count):
            alpha[free[k]] += step_size * step[k]
        combine_rows(gram, free, step, margin_step)
        add_scaled(residuals, -step_size, margin_step)
        if blocking_index >= 0:
            alpha[blocking_index] = blocking_bound
            break
    return intercept


@jit_helper
def _solve_dual(
    gram: Array,
    gram_float32: Array,
    squared_radius: float,
    costs: Array,
    alpha: Array,
    record: Array,
) -> None:
    size = len(costs)
    diagonal, residuals, margins = np.zeros(size), np.zeros(size), np.zeros(size)
    for i in range(size):
        diagonal[i], residuals[i] = gram[i, i], (1.0 if costs[i] > 0 else -1.0)
    tolerance = _INITIAL_SMO_TOLERANCE
    intercept, status, gap, squared_norm = 0.0, problem.FAILED, np.inf, 0.0
    for _ in range(_MAX_OUTER_ITERATIONS):
        intercept = _run_smo(gram, diagonal, costs, alpha, residuals, tolerance)
        intercept = _solve_free_coefficients(gram, gram_float32, costs, alpha, residuals, intercept)
        for i in range(size):
            margins[i] = (1.0 if costs[i] > 0 else -1.0) - residuals[i]
        squared_norm = dot(alpha, margins)
        gap = hinge_loss.compute_duality_gap(costs, alpha, margins, intercept, squared_norm)
        status = hinge_loss.compute_status(costs, alpha, squared_norm, squared_radius, gap, 0.0)
        if status != problem.FAILED:
            break
        tolerance *= _SMO_TOLERANCE_DECAY
    if status == problem.DEGENERATE:
        intercept = hinge_loss.compute_degenerate_intercept(costs)
    problem.write_record(record, status, intercept, squared_norm, gap)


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
        symmetric.fill_upper_triangle(fit_gram, start, len(rows))
        _solve_dual(fit_gram, gram_float32, squared_radius, row_costs, alpha, records[k])
        symmetric.finalize_coefficients(fit_gram, rows, row_costs, alpha, records[k])
