"""The hinge loss with thousands of rows and features: a working set method."""

from collections.abc import Callable

import numpy as np

from cavcore.cav.solvers import problem
from cavcore.linalg.kernels import project_rows
from cavcore.utils.arrays import Array

_GROWTH_ROW_COUNT = 400  # an iteration adds up to this many rows, or half the working set
_NEAR_MARGIN_FRACTION = 0.2
_MAX_RETAINED_SURPLUS = 0.001  # rows farther beyond the margin leave the working set
_MAX_SHRINKING_ITERATIONS = 8  # afterwards the working set only grows, so the loop terminates
_VIOLATION_TOLERANCE = 1e-7


def fit_cav(
    points: Array,
    centre: Array,
    indices: Array,
    costs: Array,
    solve_subproblem: Callable[[Array, Array], tuple[Array, Array]],
) -> tuple[Array, Array]:
    """Return one CAV and its record, as `solve_subproblem(indices, costs)` does for a working set.

    Rows beyond the margin add nothing to the duality gap, so the certificate of the working set
    holds for the full problem once no other row violates its margin.
    """
    signs, all_rows = np.sign(costs), np.arange(len(indices))
    is_active, surplus, near_rows = np.zeros(len(indices), bool), np.empty(len(indices)), all_rows

    def find_violations(rows: Array) -> Array:
        """Update `surplus` for `rows`, and return the inactive ones that violate their margin."""
        products = np.empty(len(rows))
        project_rows(points, indices[rows], w, products)
        surplus[rows] = signs[rows] * (products + record[problem.INTERCEPT] - w @ centre) - 1.0
        return rows[~is_active[rows] & (surplus[rows] < -_VIOLATION_TOLERANCE)]

    for class_rows in (np.flatnonzero(signs > 0), np.flatnonzero(signs < 0)):
        is_active[class_rows[:: 1 + len(class_rows) // _GROWTH_ROW_COUNT]] = True
    for iteration in range(len(indices)):
        w, record = solve_subproblem(indices[is_active], costs[is_active])
        # Reading all rows costs more than a subproblem, so those near the margin are checked first.
        violations = find_violations(near_rows) if iteration > 1 else all_rows[:0]
        if len(violations) == 0:
            violations = find_violations(all_rows)
            rank = int(_NEAR_MARGIN_FRACTION * (len(indices) - 1))
            near_rows = np.flatnonzero(is_active | (surplus <= np.partition(surplus, rank)[rank]))
        if len(violations) == 0:
            break
        added_count = max(_GROWTH_ROW_COUNT, is_active.sum() // 2)
        added_rows = violations[np.argsort(surplus[violations])[:added_count]]
        if iteration < _MAX_SHRINKING_ITERATIONS:
            is_active &= surplus < _MAX_RETAINED_SURPLUS
        is_active[added_rows] = True
    return w, record
