"""The hinge loss with few features: Mehrotra's predictor-corrector interior point method.

Its iteration count barely depends on the scale or on w being zero, where SMO converges slowly.
Each row has two complementary pairs. That of the lower bound is |alpha| and the surplus of the
margin over 1. That of the upper bound is the slack |cost| - |alpha| and the hinge loss.
"""

import numpy as np

from cavcore.cav.solvers import hinge_loss, problem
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
from cavcore.linalg.jit import jit_helper, jit_kernel
from cavcore.linalg.kernels import add_scaled, allocate_aligned, dot
from cavcore.linalg.simd import LANES, add_to, load, maximum, reduce_max, reduce_sum, store, zeros
from cavcore.utils.arrays import Array

# The rows of the array `state`, which has a column for each example.
_ALPHA, _SURPLUS, _SLACK, _LOSS, _MARGIN = range(5)
_STEP, _INVERSE = 5, 10  # offsets from a variable's row to those of its step and its reciprocal
_SIGN, _WEIGHT, _LOWER_TARGET, _UPPER_TARGET = range(14, 18)
_VARIABLE_COUNT, _PAIRED_VARIABLE_COUNT, _STATE_ROW_COUNT = 5, 4, 18

_MAX_ITERATIONS = 150
_INITIAL_ALPHA_FRACTION, _INITIAL_SURPLUS = 0.6, 0.7
# Fractions of the step to the boundary. Long steps save a sixth of the work but can cycle.
_MIN_LONG_FRACTION, _MAX_LONG_FRACTION, _SAFE_FRACTION = 0.998, 0.9999, 0.9
_MAX_LONG_STEP_ITERATIONS = 25


@jit_helper
def _update_weights(state: Array, damping: float) -> None:
    """Compute the reciprocals of the paired variables, and each row's weight in the Hessian."""
    for i in range(0, state.shape[1], LANES):
        for variable in range(_PAIRED_VARIABLE_COUNT):
            store(state, (_INVERSE + variable, i), 1.0 / load(state, (variable, i)))
        lower = load(state, (_SURPLUS, i)) * load(state, (_INVERSE + _ALPHA, i))
        upper = load(state, (_LOSS, i)) * load(state, (_INVERSE + _SLACK, i))
        store(state, (_WEIGHT, i), 1.0 / (lower + upper + damping))


@jit_helper
def _construct_rhs(state: Array, target: float, correction: float, factors: Array) -> None:
    """Write each row's factor in the right-hand side of the Newton system to `factors`.

    The step aims at pair products of `target`, minus `correction` times those of the last step.
    """
    for i in range(0, state.shape[1], LANES):
        last_step = load(state, (_STEP + _ALPHA, i)) * correction
        lower = target - last_step * load(state, (_STEP + _SURPLUS, i))
        upper = target + last_step * load(state, (_STEP + _LOSS, i))
        lower = lower * load(state, (_INVERSE + _ALPHA, i))
        upper = upper * load(state, (_INVERSE + _SLACK, i))
        sign = load(state, (_SIGN, i))
        step = load(state, (_WEIGHT, i)) * (1.0 - sign * load(state, (_MARGIN, i)) + lower - upper)
        store(state, (_LOWER_TARGET, i), lower)
        store(state, (_UPPER_TARGET, i), upper)
        store(state, (_STEP + _ALPHA, i), step)
        store(factors, i, sign * (load(state, (_ALPHA, i)) + step))


@jit_helper
def _complete_step(state: Array) -> float:
    """Derive the steps of the pairs from that of the margins; return the largest feasible size."""
    max_decrease = zeros(state) + 1e-3  # relative to the variable
    for i in range(0, state.shape[1], LANES):
        margin_step = load(state, (_SIGN, i)) * load(state, (_STEP + _MARGIN, i))
        alpha_step = load(state, (_STEP + _ALPHA, i)) - load(state, (_WEIGHT, i)) * margin_step
        lower = alpha_step * load(state, (_INVERSE + _ALPHA, i))
        upper = alpha_step * load(state, (_INVERSE + _SLACK, i))
        surplus_step = load(state, (_LOWER_TARGET, i)) - load(state, (_SURPLUS, i)) * (1.0 + lower)
        loss_step = load(state, (_UPPER_TARGET, i)) - load(state, (_LOSS, i)) * (1.0 - upper)
        store(state, (_STEP + _ALPHA, i), alpha_step)
        store(state, (_STEP + _SLACK, i), 0.0 - alpha_step)
        store(state, (_STEP + _SURPLUS, i), surplus_step)
        store(state, (_STEP + _LOSS, i), loss_step)
        primal_decrease = maximum(
            0.0 - surplus_step * load(state, (_INVERSE + _SURPLUS, i)),
            0.0 - loss_step * load(state, (_INVERSE + _LOSS, i)),
        )
        max_decrease = maximum(max_decrease, maximum(primal_decrease, maximum(0.0 - lower, upper)))
    return float(1.0 / reduce_max(max_decrease))


@jit_helper
def _compute_complementarity(state: Array, step_size: float) -> float:
    """Return mu, the mean product of the complementary pairs, after a step of `step_size`."""
    sums = zeros(state)
    for i in range(0, state.shape[1], LANES):
        for row in (_ALPHA, _SLACK):
            dual = load(state, (row, i)) + step_size * load(state, (_STEP + row, i))
            primal = load(state, (row + 1, i)) + step_size * load(state, (_STEP + row + 1, i))
            sums += dual * primal
    return float(reduce_sum(sums) / (2 * state.shape[1]))


@jit_helper
def _solve_primal(design: Design, hessian: Hessian, w: Array, record: Array) -> None:
    costs, size = design.costs, len(design.costs)
    state = allocate_aligned(_STATE_ROW_COUNT, size, w)
    step, alpha = np.zeros(len(w)), np.zeros(size)
    margins, margin_step, weights = state[_MARGIN], state[_STEP + _MARGIN], state[_WEIGHT]
    positive_cost, negative_cost = problem.sum_by_class(costs)
    min_cost = min(positive_cost, negative_cost)
    for i in range(size):
        state[_SIGN, i] = 1.0 if costs[i] > 0 else -1.0
        class_cost = positive_cost if costs[i] > 0 else negative_cost
        state[_ALPHA, i] = _INITIAL_ALPHA_FRACTION * abs(costs[i]) * min_cost / class_cost
        state[_SLACK, i] = abs(costs[i]) - state[_ALPHA, i]
        state[_SURPLUS, i] = state[_LOSS, i] = _INITIAL_SURPLUS
    damping = 1e-13 * design.squared_radius  # bounds the weights, or the penalty would round away
    intercept, status, gap = 0.0, problem.FAILED, np.inf
    for iteration in range(_MAX_ITERATIONS):
        mu = _compute_complementarity(state, 0.0)
        if size * mu < 10.0 * hinge_loss.TOLERANCE**2 * dot(w, w) + 1e-6 * min_cost:
            for i in range(size):
                alpha[i] = state[_SIGN, i] * state[_ALPHA, i]
            imbalance = sum_weighted_rows(design, alpha, step)
            dual_squared_norm = dot(step, step)
            add_scaled(step, -1.0, w)
            gap = hinge_loss.compute_duality_gap(costs, alpha, margins, 0.0, dot(w, w))
            gap += 0.5 * dot(step, step)
            gap += abs(imbalance)
            # A CAV that is only just zero shrinks slowly, and must not converge as a short one.
            noise = 1e-14 if size * mu < 1e-17 * min_cost else 0.0
            status = hinge_loss.compute_status(
                costs, alpha, dual_squared_norm, design.squared_radius, gap, noise
            )
            if status != problem.FAILED:
                break
        _update_weights(state, damping)
        factor_hessian(design, weights, hessian)
        target = step_size = intercept_step = 0.0
        for correction in (0.0, 1.0):  # the predictor, without centring, and then the corrector
            _construct_rhs(state, target, correction, alpha)
            intercept_rhs = sum_weighted_rows(design, alpha, step)
            add_scaled(step, -1.0, w)
            intercept_step = solve_newton_system(hessian, step, intercept_rhs)
            compute_margins(design, step, intercept_step, margin_step)
            step_size = _complete_step(state)
            if correction == 0.0:
                target = 0.5 * _compute_complementarity(state, min(1.0, step_size)) ** 3 / mu**2
        fraction = (
            max(_MIN_LONG_FRACTION, min(1.0 - target / mu, _MAX_LONG_FRACTION))
            if iteration < _MAX_LONG_STEP_ITERATIONS
            else _SAFE_FRACTION
        )
        step_size = min(1.0, step_size * fraction)
        for variable in range(_VARIABLE_COUNT):
            for i in range(0, size, LANES):
                add_to(state, (variable, i), step_size * load(state, (_STEP + variable, i)))
        add_scaled(w, step_size, step)
        intercept += step_size * intercept_step
    if status == problem.DEGENERATE:
        intercept = hinge_loss.compute_degenerate_intercept(costs)
        for j in range(len(w)):
            w[j] = 0.0
    problem.write_record(record, status, intercept, dot(w, w), gap)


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
