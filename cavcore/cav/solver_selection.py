"""The choice of a solver from the problem's shape, and fallbacks for fits that do not converge."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial

import numpy as np

from cavcore.cav.batch import Fits, Problems, build_batch, concatenate_fits
from cavcore.cav.fit_config import FitConfig, Fitter
from cavcore.cav.solvers import problem
from cavcore.cav.solvers.symmetric import gather_fit_rows
from cavcore.linalg.representation import MAX_NARROW_WIDTH
from cavcore.linalg.spaces import MAX_SHARED_GRAM_ROW_COUNT, FeatureSpace, Space
from cavcore.linalg.subspace import Subspace
from cavcore.utils.arrays import Array
from cavcore.utils.threads import make_slices

_LARGE_ROW_COUNT, _LARGE_WIDTH = 800, 200  # a fit above both takes the large-scale solver
_MAX_PRIMAL_WIDTH_RATIO = 0.4  # features per row
_MAX_GROUP_VALUE_COUNT = 1 << 20  # for the Gram matrices of a group of fits to stay in the cache
_MAX_ROUNDING_ERROR = 2e-5  # relative to the CAV


@dataclass(frozen=True)
class Solvers:
    """The three solvers of one loss."""

    primal: Callable[[Array, Array, Problems], Fits]  # takes the points and their centre
    dual: Callable[..., None]  # see `logistic_dual.fit_batch`
    # Maps the space and one fit's indices and costs to its CAV and record.
    large: Callable[[FeatureSpace, Array, Array], tuple[Array, Array]]
    is_mean_loss: bool = False  # whether the loss is averaged over the rows, not summed

    def make_fitter(
        self, space: Space, config: FitConfig, rows_per_fit: int, fit_count: int
    ) -> Fitter:
        """Implement `Method.make_fitter` with the solver that suits the problem's shape."""
        solve_batch, duplicates = _select_solver(self, space, rows_per_fit, fit_count)

        def fit_slice(positives: Array, negatives: Array, _first_index: int) -> Fits:
            batch = build_batch(positives, negatives, duplicates)
            divisor = batch.class_sizes.sum(axis=1, keepdims=True) if self.is_mean_loss else 1
            costs = batch.compute_costs(config.balanced) / (config.penalty * divisor)
            return solve_batch(Problems(batch.indices, costs, batch.row_counts))

        return fit_slice


def run_primal_kernel(
    kernel: Callable[..., None], points: Array, centre: Array, problems: Problems
) -> Fits:
    """Allocate the outputs of `kernel`, such as `logistic_primal.fit_batch`, and run it."""
    fits = Fits.from_zeros(len(problems.costs), len(centre))
    kernel(points, centre, *problems, *fits)
    return fits


def _solve_dual(solvers: Solvers, gram: Array, problems: Problems) -> tuple[Array, Array]:
    """Return the dual coefficients and the records. `problems` indexes the rows of `gram`."""
    alphas, records = Fits.from_zeros(*problems.costs.shape)
    solvers.dual(gram, *problems, alphas, records)
    return alphas, records


def _solve_in_subspace(solvers: Solvers, space: Space, indices: Array, costs: Array) -> Fits:
    """Solve one fit with the primal solver in the span of its rows, which is slow but robust."""
    subspace = Subspace(space, indices)
    problems = Problems.from_single_fit(np.arange(len(indices)), costs)
    fit = solvers.primal(subspace.points, np.zeros(subspace.points.shape[1]), problems)
    return Fits(subspace.to_weights(fit.weights), fit.records)


def _prefers_primal(space: FeatureSpace, row_count: int) -> bool:
    return space.width <= max(MAX_NARROW_WIDTH, _MAX_PRIMAL_WIDTH_RATIO * row_count)


def _reject_imprecise_fits(records: Array, dtype: type[np.floating]) -> None:
    """Mark fits as failed if the rounding error of a Gram matrix in `dtype` affects them."""
    rounding_error = records[:, problem.CANCELLATION] * np.finfo(dtype).eps
    records[~(rounding_error <= _MAX_ROUNDING_ERROR), problem.STATUS] = problem.FAILED


def _retry_failed_fits(
    fits: Fits, problems: Problems, fallback: Callable[[Array, Array], Fits]
) -> Fits:
    """Replace each failed fit by `fallback(indices, costs)`."""
    has_failed = fits.records[:, problem.STATUS] == problem.FAILED
    if not has_failed.any():
        return fits
    single_fits = [
        fallback(*problems.get_fit(k)) if is_failed else Fits(*(part[k : k + 1] for part in fits))
        for k, is_failed in enumerate(has_failed)
    ]
    return concatenate_fits(single_fits)


def _solve_with_shared_gram(
    solvers: Solvers, space: Space, gram: Array, problems: Problems
) -> Fits:
    gram_indices = problems.indices
    if len(gram) < space.row_count and isinstance(space, FeatureSpace):
        lookup = np.zeros(space.row_count, np.int32)
        lookup[space.active_indices] = np.arange(len(gram))
        gram_indices = lookup[problems.indices]
    alphas, records = _solve_dual(solvers, gram, problems._replace(indices=gram_indices))
    _reject_imprecise_fits(records, np.float64)  # a float32 one passed `is_float32_sufficient`
    fits = Fits(space.combine_rows(problems.indices, alphas, problems.row_counts), records)
    return _retry_failed_fits(fits, problems, partial(_solve_in_subspace, solvers, space))


def _iterate_gram_groups(
    space: FeatureSpace, dtype: type[np.floating], problems: Problems
) -> Iterator[tuple[slice, Array, Problems]]:
    """Yield groups of fits, their stacked Gram matrices, and their problems indexing those.

    If the fits share most of their positive rows, the products among those are computed once.
    """
    indices, costs, row_counts = problems
    fit_count, positives = len(row_counts), np.unique(indices[costs > 0])
    is_shared = fit_count > 1 and len(positives) <= 2 * np.count_nonzero(costs[0] > 0)
    shared = positives if is_shared else positives[:0]
    shared_rows, start = space.get_coordinates(shared).astype(dtype), len(shared)
    max_row_count = int((costs < 0).sum(axis=1).max() if is_shared else row_counts.max())
    gram_size = start + max_row_count
    values_per_fit = max(max_row_count * space.width, gram_size**2)
    group_size = min(max(1, _MAX_GROUP_VALUE_COUNT // values_per_fit), fit_count)
    row_buffer = np.empty((group_size, max_row_count, space.width), dtype)
    grams = np.empty((group_size, gram_size, gram_size), dtype)
    grams[:, :start, :start] = shared_rows @ shared_rows.T
    for fits in make_slices(fit_count, group_size):
        group, count = problems.select_fits(fits), fits.stop - fits.start
        rows, gram_indices = row_buffer[:count], np.zeros_like(group.indices)
        gather_fit_rows(space.points, space.centre, shared, *group, rows, gram_indices)
        np.matmul(rows, rows.transpose(0, 2, 1), out=grams[:count, start:, start:])
        cross = (rows.reshape(-1, space.width) @ shared_rows.T).reshape(count, max_row_count, start)
        grams[:count, start:, :start] = cross
        grams[:count, :start, start:] = cross.transpose(0, 2, 1)
        yield fits, grams.reshape(-1, gram_size), group._replace(indices=gram_indices)


def _solve_with_gram_per_fit(
    solvers: Solvers, space: FeatureSpace, dtype: type[np.floating], problems: Problems
) -> Fits:
    """Solve with Gram matrices in `dtype`. Fallbacks are float64 and then the primal solver."""
    fit_count = len(problems.costs)
    vectors = np.empty((fit_count, space.width))
    records = np.empty((fit_count, problem.RECORD_LENGTH))
    for fits, grams, group in _iterate_gram_groups(space, dtype, problems):
        alphas, records[fits] = _solve_dual(solvers, grams, group)
        vectors[fits] = space.combine_rows(problems.indices[fits], alphas, group.row_counts)
    _reject_imprecise_fits(records, dtype)
    if dtype == np.float32:  # too imprecise to prove that a CAV is zero
        records[records[:, problem.STATUS] == problem.DEGENERATE, problem.STATUS] = problem.FAILED

    def retry_fit(indices: Array, costs: Array) -> Fits:
        if dtype == np.float64:
            return _solve_in_subspace(solvers, space, indices, costs)
        single_fit = Problems.from_single_fit(indices, costs)
        return _solve_with_gram_per_fit(solvers, space, np.float64, single_fit)

    return _retry_failed_fits(Fits(vectors, records), problems, retry_fit)


def solve_single_fit(solvers: Solvers, space: FeatureSpace, indices: Array, costs: Array) -> Fits:
    """Solve one fit with the primal or the dual solver."""
    if _prefers_primal(space, len(indices)):
        return _solve_in_subspace(solvers, space, indices, costs)
    single_fit = Problems.from_single_fit(indices, costs)
    return _solve_with_gram_per_fit(solvers, space, np.float32, single_fit)


def _solve_large(solvers: Solvers, space: FeatureSpace, problems: Problems) -> Fits:
    fit_count = len(problems.costs)
    vectors, records = Fits.from_zeros(fit_count, space.width)
    for k in range(fit_count):
        vectors[k], records[k] = solvers.large(space, *problems.get_fit(k))
    fallback = partial(_solve_in_subspace, solvers, space)
    return _retry_failed_fits(Fits(vectors, records), problems, fallback)


def _select_solver(
    solvers: Solvers, space: Space, rows_per_fit: int, fit_count: int
) -> tuple[Callable[[Problems], Fits], Array | None]:
    """Return the solver for `fit_count` fits, and the `duplicates` argument of `build_batch`.

    The dual solvers need duplicates merged, because their rounded products would be inconsistent.
    """
    if isinstance(space, FeatureSpace):
        rows_per_fit = min(rows_per_fit, space.row_count)
        if rows_per_fit > _LARGE_ROW_COUNT and space.width > _LARGE_WIDTH:
            return partial(_solve_large, solvers, space), None
        if _prefers_primal(space, rows_per_fit):
            return partial(solvers.primal, space.points, space.centre), None
        # A study reuses the Gram matrix of a restricted space for many more batches than this one.
        active_count = len(space.active_indices)
        is_restricted = active_count < space.row_count
        is_amortised = is_restricted or active_count**2 <= fit_count * rows_per_fit**2
        if active_count > MAX_SHARED_GRAM_ROW_COUNT or not is_amortised:
            return partial(_solve_with_gram_per_fit, solvers, space, np.float32), space.duplicates
    return partial(_solve_with_shared_gram, solvers, space, space.gram), space.duplicates
