"""Logistic regression with thousands of rows and features: Newton-CG without copying the rows."""

import numpy as np

from cavcore.cav.solvers import problem
from cavcore.cav.solvers.logistic_loss import compute_derivatives, run_line_search
from cavcore.linalg.jit import jit_helper, jit_kernel
from cavcore.linalg.kernels import (
    add_rows,
    add_scaled,
    allocate_aligned,
    combine_rows,
    dot,
    project_rows,
)
from cavcore.utils.arrays import Array

_MAX_NEWTON_ITERATIONS = 60
_MAX_CG_ITERATIONS = 300
_CG_REDUCTION = 0.15  # of the residual, in one Newton step
_THRESHOLD_ITERATIONS = 9  # of the fixed-point iteration for the sampling threshold
_INITIAL_SAMPLING_STRIDE = 8  # the Hessian starts with one row in this many
_MAX_ERROR_RATIO = 0.25  # if an iteration reduces the error less, the Hessian's sample doubles
_MAX_FULL_STEP_SLOPE = 0.25  # relative to the decrement; above it, a line search runs
_MAX_WARM_START_ROW_COUNT = 1500  # of each class
_WARM_START_TOLERANCE = 1.0
# On a gradient bound, which overestimates the Newton decrement that the other solvers test.
_TOLERANCE = 2e-5


@jit_helper
def _multiply_hessian(
    points: Array, indices: Array, curvatures: Array, mean: Array, vector: Array
) -> Array:
    """Return (I + Σ curvature · (x - mean)(x - mean)ᵀ) · vector, reading each row once.

    The product affects only the search direction, so the precision of `points` is sufficient.
    """
    width = len(vector)
    result, factors = np.zeros(width), np.zeros(4, points.dtype)
    rounded_vector = allocate_aligned(1, width, points)[0]
    row_sum = allocate_aligned(1, width, points)[0]
    add_scaled(rounded_vector, 1.0, vector)
    mean_product, factor_sum = dot(mean, vector), 0.0
    for start in range(0, len(indices), 4):
        project_rows(points, indices[start:], rounded_vector, factors)
        for k in range(min(4, len(indices) - start)):
            factors[k] = (factors[k] - mean_product) * curvatures[start + k]
            factor_sum += factors[k]
        add_rows(points, indices[start:], factors, row_sum)
    add_scaled(result, 1.0, row_sum)
    add_scaled(result, -factor_sum, mean)
    add_scaled(result, 1.0, vector)
    return result


@jit_helper
def _subsample_rows(indices: Array, curvatures: Array, sample_size: int) -> tuple[Array, Array]:
    """Return about `sample_size` rows, and weights that keep the Hessian unbiased.

    This is systematic sampling with the probabilities min(curvature / threshold, 1).
    """
    threshold = np.inf if sample_size < len(indices) else 1e-300
    for _ in range(_THRESHOLD_ITERATIONS if sample_size < len(indices) else 0):
        clipped_sum = 0.0
        for i in range(len(indices)):
            clipped_sum += min(curvatures[i], threshold)
        threshold = clipped_sum / sample_size
    sample, weights = np.empty(len(indices), np.int32), np.zeros(len(indices))
    count, probability_sum = 0, 0.0
    for i in range(len(indices)):
        probability_sum += min(curvatures[i] / threshold, 1.0)
        if probability_sum >= 1.0:
            sample[count], weights[count] = indices[i], max(curvatures[i], threshold)
            count, probability_sum = count + 1, probability_sum - 1.0
    return sample[:count], weights[:count]


@jit_helper
def _compute_newton_step(
    points: Array,
    indices: Array,
    curvatures: Array,
    sample_size: int,
    gradient: Array,
    intercept_gradient: float,
) -> tuple[Array, float]:
    """Return the steps of w and the intercept, which centring on the weighted mean decouples."""
    indices, curvatures = _subsample_rows(indices, curvatures, sample_size)
    width, curvature_sum = len(gradient), curvatures.sum()
    mean, step = np.zeros(width), np.zeros(width)
    residual, direction = np.zeros(width), np.zeros(width)
    combine_rows(points, indices, curvatures, residual)
    add_scaled(mean, 1.0 / curvature_sum, residual)
    for j in range(width):
        direction[j] = residual[j] = intercept_gradient * mean[j] - gradient[j]
    squared_residual = dot(residual, residual)
    threshold = squared_residual * _CG_REDUCTION**2
    for _ in range(_MAX_CG_ITERATIONS):
        if not squared_residual > threshold:
            break
        product = _multiply_hessian(points, indices, curvatures, mean, direction)
        step_size = squared_residual / dot(direction, product)
        add_scaled(step, step_size, direction)
        add_scaled(residual, -step_size, product)
        previous, squared_residual = squared_residual, dot(residual, residual)
        for j in range(width):
            direction[j] = residual[j] + squared_residual / previous * direction[j]
    return step, -intercept_gradient / curvature_sum - dot(mean, step)


@jit_helper
def _evaluate_step(
    points: Array, indices: Array, costs: Array, margins: Array, step: Array, intercept_step: float
) -> tuple[Array, Array]:
    """Return the step of the margins and the gradient of the loss after it, in one pass."""
    gradient = allocate_aligned(1, len(step), step)[0]
    aligned_step = allocate_aligned(1, len(step), step)[0]
    margin_step, slopes, curvatures = np.zeros(len(indices)), np.zeros(4), np.zeros(4)
    add_scaled(aligned_step, 1.0, step)
    for start in range(0, len(indices), 4):
        stop = min(start + 4, len(indices))
        project_rows(points, indices[start:], aligned_step, margin_step[start:stop])
        for i in range(start, stop):
            margin_step[i] += intercept_step
        compute_derivatives(
            costs[start:stop], margins[start:stop], margin_step[start:stop], 1.0, slopes, curvatures
        )
        add_rows(points, indices[start:], slopes, gradient)
    return margin_step, gradient


@jit_kernel
def _run_newton_cg(
    points: Array,
    centre: Array,
    indices: Array,
    costs: Array,
    w: Array,
    intercept: float,
    tolerance: float,
) -> tuple[float, float]:
    """Optimise `w` in place; return the intercept for uncentred rows and the relative error."""
    size = len(indices)
    slopes, curvatures = np.zeros(size), np.zeros(size)
    margins, gradient = _evaluate_step(points, indices, costs, np.zeros(size), w, intercept)
    compute_derivatives(costs, margins, margins, 0.0, slopes, curvatures)
    sample_size, error = max(len(w), size // _INITIAL_SAMPLING_STRIDE), np.inf
    for iteration in range(_MAX_NEWTON_ITERATIONS):
        add_scaled(gradient, 1.0, w)
        intercept_gradient, previous_error, squared_gradient = slopes.sum(), error, 0.0
        for j in range(len(w)):
            squared_gradient += (gradient[j] - intercept_gradient * centre[j]) ** 2
        # The Hessian is at least I, so the gradient bounds the Newton decrement.
        bound = np.sqrt(squared_gradient) + abs(intercept_gradient) / np.sqrt(curvatures.sum())
        error = bound / max(np.sqrt(dot(w, w)), 1e-300)
        if error <= tolerance:
            break
        if iteration > 1 and error > _MAX_ERROR_RATIO * previous_error:
            sample_size *= 2
        step, intercept_step = _compute_newton_step(
            points, indices, curvatures, sample_size, gradient, intercept_gradient
        )
        decrement = -(dot(gradient, step) + intercept_gradient * intercept_step)
        margin_step, gradient = _evaluate_step(
            points, indices, costs, margins, step, intercept_step
        )
        penalty_terms, step_size = (dot(w, step), dot(step, step)), 1.0
        slope = compute_derivatives(costs, margins, margin_step, step_size, slopes, curvatures)[0]
        if abs(slope + penalty_terms[0] + penalty_terms[1]) <= _MAX_FULL_STEP_SLOPE * decrement:
            add_scaled(margins, 1.0, margin_step)
        else:
            step_size = run_line_search(
                costs, margins, margin_step, penalty_terms, decrement, slopes, curvatures
            )
            combine_rows(points, indices, slopes, gradient)
        add_scaled(w, step_size, step)
        intercept += step_size * intercept_step
    return intercept, error


def fit_cav(points: Array, centre: Array, indices: Array, costs: Array) -> tuple[Array, Array]:
    """Return one CAV and its record, after a warm start on a sample of the rows."""
    w, record = np.zeros(points.shape[1]), np.zeros(problem.RECORD_LENGTH)
    classes = [np.flatnonzero(costs > 0), np.flatnonzero(costs < 0)]
    intercept = np.log(costs[classes[0]].sum() / -costs[classes[1]].sum())
    samples = [rows[:: 1 + len(rows) // _MAX_WARM_START_ROW_COUNT] for rows in classes]
    scaled_costs = [
        costs[sample] * (costs[rows].sum() / costs[sample].sum())
        for rows, sample in zip(classes, samples, strict=True)
    ]
    warm_start = indices[np.concatenate(samples)], np.concatenate(scaled_costs)
    intercept, _ = _run_newton_cg(points, centre, *warm_start, w, intercept, _WARM_START_TOLERANCE)
    intercept, error = _run_newton_cg(points, centre, indices, costs, w, intercept, _TOLERANCE)
    # A zero CAV has no relative error. It counts as failed, so the primal solver repeats the fit.
    is_converged = error <= _TOLERANCE and w.any()
    record[problem.STATUS] = problem.CONVERGED if is_converged else problem.FAILED
    record[problem.INTERCEPT], record[problem.SQUARED_NORM] = intercept + w @ centre, w @ w
    record[problem.ERROR_BOUND] = error
    return w, record
