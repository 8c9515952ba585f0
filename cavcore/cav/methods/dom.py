"""The mean difference ("difference of means"). `Cavs` computes its intercept and norm on demand."""

import numpy as np

from cavcore.cav.batch import Fits, build_batch
from cavcore.cav.fit_config import FitConfig, FittedRows, Fitter, Method
from cavcore.cav.solvers import problem
from cavcore.linalg.spaces import Space
from cavcore.utils.arrays import Array


def _make_fitter(space: Space, _config: FitConfig, _rows_per_fit: int, _fit_count: int) -> Fitter:
    sketch = space.sketch
    tolerances = 10 * problem.ZERO_TOLERANCE * np.abs(sketch).max(axis=1)

    def fit_slice(positives: Array, negatives: Array, _first_index: int) -> Fits:
        batch = build_batch(positives, negatives)
        factors = batch.compute_mean_factors()
        # A zero CAV is zero along every sketch direction. The first one excludes nearly all fits.
        zero_fits = np.arange(len(factors))
        for projections in sketch.T:
            indices = batch.indices[zero_fits]
            differences = np.einsum("ij,ij->i", factors[zero_fits], projections[indices])
            is_zero = np.abs(differences) <= tolerances[indices[:, 0]] + tolerances[indices[:, 1]]
            zero_fits = zero_fits[is_zero]
        factors[zero_fits] = 0.0
        records = np.zeros((len(factors), problem.RECORD_LENGTH))
        records[:, [problem.INTERCEPT, problem.SQUARED_NORM]] = np.nan
        records[:, problem.STATUS] = problem.CONVERGED
        records[zero_fits, problem.STATUS] = problem.DEGENERATE
        return Fits(space.combine_rows(batch.indices, factors, batch.row_counts), records)

    return fit_slice


def _compute_influence(rows: FittedRows, _config: FitConfig) -> Array:
    """Scale the negatives so that the forecast is the unbiased variance of their mean."""
    is_negative = rows.multiplicities < 0
    n_random = -rows.multiplicities[is_negative].sum()
    return rows.points[is_negative] / np.sqrt(n_random * (n_random - 1))


METHOD = Method(_make_fitter, _compute_influence)
