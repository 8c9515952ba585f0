"""The record that a solver writes for each fit, and the quantities that all solvers share."""

import numpy as np

from cavcore.linalg.jit import jit_helper
from cavcore.utils.arrays import Array

# Columns of a record. CANCELLATION is Σ alpha²‖x‖² / ‖w‖², the factor by which the rounding error
# of a Gram matrix is amplified.
INTERCEPT, SQUARED_NORM, ERROR_BOUND, STATUS, CANCELLATION = range(5)
RECORD_LENGTH = 5
FAILED, CONVERGED, DEGENERATE = 0.0, 1.0, 2.0  # values of STATUS

# A CAV whose norm is this small relative to its terms is zero within the precision of float32 data.
ZERO_TOLERANCE = 1e-7


@jit_helper
def sum_by_class(costs: Array) -> tuple[float, float]:
    """Return the sums of the magnitudes of the positive and of the negative entries."""
    positive = negative = 0.0
    for i in range(len(costs)):
        positive += max(costs[i], 0.0)
        negative += max(-costs[i], 0.0)
    return positive, negative


@jit_helper
def is_zero_vector(squared_norm: float, alpha_sum: float, squared_radius: float) -> bool:
    """Return whether w is zero, given Σ |alpha| and the mean squared norm of the rows."""
    return squared_norm <= (ZERO_TOLERANCE * alpha_sum) ** 2 * squared_radius


@jit_helper
def write_record(
    record: Array, status: float, intercept: float, squared_norm: float, gap: float
) -> None:
    """Fill `record`. The objective is 1-strongly convex in w, so ‖w - optimum‖² ≤ 2 · gap."""
    record[STATUS], record[INTERCEPT] = status, intercept
    if status != DEGENERATE:
        record[SQUARED_NORM] = squared_norm
        record[ERROR_BOUND] = np.sqrt(2.0 * max(gap, 0.0) / squared_norm)
