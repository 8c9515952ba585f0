"""The derivatives of the logistic loss along a line, and the line search that uses them."""

import numpy as np

from cavcore.linalg.jit import jit_helper
from cavcore.linalg.kernels import add_scaled
from cavcore.utils.arrays import Array

TOLERANCE = 1e-6  # on ‖w - optimum‖ / ‖w‖
MAX_LOGIT = 64.0
_SQUARING_COUNT = 8  # exp(x) is exp(x / 256) squared this many times
_MAX_LINE_SEARCH_ITERATIONS = 60
_MAX_STEP_GROWTH = 8.0
_MIN_SLOPE, _MAX_SLOPE = -0.1, 0.03  # accepted by the line search, relative to the decrement


@jit_helper
def compute_sigmoid(logit: float) -> tuple[float, float]:
    """Return the sigmoid and its derivative, by a Taylor series since `exp` does not vectorise."""
    x = -min(abs(logit), MAX_LOGIT) / 256.0
    tail = 1 / 5040 + x * (1 / 40320 + x * (1 / 362880 + x * (1 / 3628800 + x / 39916800)))
    decay = 1 + x * (
        1 + x * (1 / 2 + x * (1 / 6 + x * (1 / 24 + x * (1 / 120 + x * (1 / 720 + x * tail)))))
    )
    for _ in range(_SQUARING_COUNT):
        decay *= decay
    upper = 1.0 / (1.0 + decay)  # the sigmoid of |logit|
    return (upper if logit > 0 else decay * upper), decay * upper * upper


@jit_helper
def has_converged(gap: float, squared_norm: float, rounding_error: float) -> bool:
    """Return whether the duality gap proves a relative error within `TOLERANCE`."""
    return 2.0 * gap <= TOLERANCE**2 * squared_norm + rounding_error


@jit_helper
def compute_derivatives(
    costs: Array,
    margins: Array,
    margin_step: Array,
    step_size: float,
    slopes: Array,
    curvatures: Array,
) -> tuple[float, float]:
    """Write each row's first and second derivative at `margins + step_size · margin_step`.

    Returns the two directional derivatives of the total loss along `margin_step`.
    """
    first = second = 0.0
    for i in range(len(costs)):
        cost, margin = costs[i], margins[i] + step_size * margin_step[i]
        error_probability, variance = compute_sigmoid(-margin if cost > 0 else margin)
        slope, curvature = -cost * error_probability, abs(cost) * variance
        slopes[i], curvatures[i] = slope, curvature
        first += slope * margin_step[i]
        second += curvature * margin_step[i] * margin_step[i]
    return first, second


@jit_helper
def run_line_search(
    costs: Array,
    margins: Array,
    margin_step: Array,
    penalty_terms: tuple[float, float],
    decrement: float,
    slopes: Array,
    curvatures: Array,
) -> float:
    """Advance `margins` to near the minimum along `margin_step`, and return the step size.

    This is Newton's method, safeguarded by bisection. `penalty_terms` is (w·step, step·step), and
    `decrement` is the rate of descent at step size 0. Updates `slopes` and `curvatures`.
    """
    lower, upper, step_size = 0.0, np.inf, 1.0
    for iteration in range(_MAX_LINE_SEARCH_ITERATIONS):
        slope, curvature = compute_derivatives(
            costs, margins, margin_step, step_size, slopes, curvatures
        )
        slope += penalty_terms[0] + step_size * penalty_terms[1]
        if (
            _MIN_SLOPE * decrement <= slope <= _MAX_SLOPE * decrement
            or iteration == _MAX_LINE_SEARCH_ITERATIONS - 1
        ):
            break
        if slope < 0:
            lower = step_size
        else:
            upper = step_size
        newton_size = step_size - slope / (curvature + penalty_terms[1])
        step_size = min(newton_size, _MAX_STEP_GROWTH * step_size)
        if not lower < step_size < upper:
            step_size = 0.5 * (lower + upper) if upper < np.inf else 2.0 * lower
    add_scaled(margins, step_size, margin_step)
    return step_size
