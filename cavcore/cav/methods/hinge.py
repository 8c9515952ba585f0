"""The linear support vector machine: the mean hinge loss plus λ/2 ‖w‖²."""

import numpy as np

from cavcore.cav.batch import Fits, Problems
from cavcore.cav.fit_config import Method
from cavcore.cav.solver_selection import Solvers, run_primal_kernel, solve_single_fit
from cavcore.cav.solvers import hinge_dual, hinge_large, hinge_primal, problem
from cavcore.linalg.spaces import FeatureSpace
from cavcore.utils.arrays import Array

_PENALTY_MULTIPLIERS = 100.0 ** np.arange(1, 13)


def _fit_primal(points: Array, centre: Array, problems: Problems) -> Fits:
    """Run the interior point method, and retry with larger penalties if float64 is insufficient.

    Below some penalty the optimum is constant, so the smallest solvable penalty replaces the given
    one. The certificate is then for a different problem, so the fit keeps the status FAILED.
    """
    vectors, records = run_primal_kernel(hinge_primal.fit_batch, points, centre, problems)
    failed = np.flatnonzero(records[:, problem.STATUS] == problem.FAILED)
    for multiplier in _PENALTY_MULTIPLIERS:
        if len(failed) == 0:
            break
        indices, costs, row_counts = problems.select_fits(failed)
        rescaled = Problems(indices, costs / multiplier, row_counts)
        retried = run_primal_kernel(hinge_primal.fit_batch, points, centre, rescaled)
        is_solved = retried.records[:, problem.STATUS] != problem.FAILED
        is_converged = retried.records[:, problem.STATUS] == problem.CONVERGED
        retried.records[is_converged, problem.STATUS] = problem.FAILED
        retried.records[is_converged, problem.ERROR_BOUND] = np.inf
        vectors[failed[is_solved]] = retried.weights[is_solved]
        records[failed[is_solved]] = retried.records[is_solved]
        failed = failed[~is_solved]
    return Fits(vectors, records)


def _fit_large(space: FeatureSpace, indices: Array, costs: Array) -> tuple[Array, Array]:
    def solve_subproblem(active_indices: Array, active_costs: Array) -> tuple[Array, Array]:
        fit = solve_single_fit(_SOLVERS, space, active_indices, active_costs)
        return fit.weights[0], fit.records[0]

    return hinge_large.fit_cav(space.points, space.centre, indices, costs, solve_subproblem)


_SOLVERS = Solvers(_fit_primal, hinge_dual.fit_batch, _fit_large, is_mean_loss=True)
METHOD = Method(_SOLVERS.make_fitter)
