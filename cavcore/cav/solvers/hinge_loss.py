"""Optimality certificates for the hinge loss: the duality gap, and the test for a zero optimum."""

from cavcore.cav.solvers import problem
from cavcore.linalg.jit import jit_helper
from cavcore.utils.arrays import Array

# The bound on ‖w - optimum‖ / ‖w‖ that the gap must prove. The gap is of first order in the error
# of the margins, so the true distance is closer to the square of this.
TOLERANCE = 5e-5


@jit_helper
def compute_duality_gap(
    costs: Array, alpha: Array, margins: Array, intercept: float, squared_norm: float
) -> float:
    """Return the duality gap as a sum of non-negative terms. `margins` excludes `intercept`.

    w is first scaled by 1 + stretch, so that no row violates its margin by rounding alone, which a
    large cost would amplify.
    """
    stretch = 0.0
    for i in range(len(costs)):
        if abs(alpha[i]) <= 0.5 * abs(costs[i]):
            violation = 1.0 - (margins[i] + intercept) * (1.0 if costs[i] > 0 else -1.0)
            stretch = max(stretch, violation)
    stretch = stretch * 1.001 + 1e-15
    gap = 0.5 * stretch * stretch * squared_norm
    for i in range(len(costs)):
        surplus = (1.0 + stretch) * (margins[i] + intercept) * (1.0 if costs[i] > 0 else -1.0) - 1.0
        gap += abs(alpha[i]) * max(surplus, 0.0) + abs(costs[i] - alpha[i]) * max(-surplus, 0.0)
    return gap


@jit_helper
def compute_status(
    costs: Array, alpha: Array, squared_norm: float, squared_radius: float, gap: float, noise: float
) -> float:
    """Return a fit's status. `noise` is the rounding error of the margins, which limits the gap."""
    positive_cost, negative_cost = problem.sum_by_class(costs)
    positive_alpha, negative_alpha = problem.sum_by_class(alpha)
    alpha_sum = positive_alpha + negative_alpha
    # w = 0 is optimal if the other class cancels the class of lower cost with alpha at its bounds.
    min_alpha_sum = 2.0 * min(positive_cost, negative_cost) * (1.0 - problem.ZERO_TOLERANCE)
    is_saturated = alpha_sum >= min_alpha_sum
    if is_saturated and problem.is_zero_vector(squared_norm, alpha_sum, squared_radius):
        return problem.DEGENERATE
    if 2.0 * gap <= TOLERANCE**2 * squared_norm + noise * alpha_sum:
        return problem.CONVERGED
    return problem.FAILED


@jit_helper
def compute_degenerate_intercept(costs: Array) -> float:
    """Return the optimal intercept for w = 0: the label of the class of higher cost, or 0."""
    positive_cost, negative_cost = problem.sum_by_class(costs)
    if abs(positive_cost - negative_cost) <= 1e-12 * positive_cost:
        return 0.0
    return 1.0 if positive_cost > negative_cost else -1.0
