"""The inputs and outputs of the solvers for a batch of fits."""

from collections.abc import Sequence
from typing import NamedTuple, Self

import numpy as np
from scipy import sparse

from cavcore.cav.solvers import problem
from cavcore.linalg.jit import jit_kernel
from cavcore.linalg.spaces import Weights
from cavcore.utils.arrays import Array

PADDING_INDEX = -1  # pads a set of row indices that is smaller than the others of its batch


class Problems(NamedTuple):
    """The rows and costs of each fit, as `cavcore.cav.solvers` defines them."""

    indices: Array  # (fits, max rows)
    costs: Array  # (fits, max rows)
    row_counts: Array  # (fits,)

    @classmethod
    def from_single_fit(cls, indices: Array, costs: Array) -> Self:
        """Return a batch of one fit."""
        return cls(indices.astype(np.int32)[None], costs[None], np.array([len(indices)]))

    def select_fits(self, fits: slice | Array) -> "Problems":
        """Return the batch of the given fits."""
        return Problems(self.indices[fits], self.costs[fits], self.row_counts[fits])

    def get_fit(self, k: int) -> tuple[Array, Array]:
        """Return the indices and costs of fit `k` without padding."""
        return self.indices[k, : self.row_counts[k]], self.costs[k, : self.row_counts[k]]


class Batch(NamedTuple):
    """Each fit's distinct rows: the sorted positives, the sorted negatives, then zero padding."""

    indices: Array  # (fits, max rows)
    multiplicities: Array  # (fits, max rows): how often a row was drawn, negated for negatives
    row_counts: Array  # (fits,)
    class_sizes: Array  # (fits, 2): the numbers of positives and negatives, with repeats

    def compute_costs(self, balanced: bool) -> Array:
        """Return the multiplicities times scikit-learn's class weights."""
        if not balanced:
            return self.multiplicities
        return self.compute_mean_factors() * (self.class_sizes.sum(axis=1, keepdims=True) / 2)

    def compute_mean_factors(self) -> Array:
        """Return the factors of the rows in the difference of the class means."""
        sizes = np.where(self.multiplicities > 0, self.class_sizes[:, :1], self.class_sizes[:, 1:])
        return self.multiplicities / sizes


class Fits(NamedTuple):
    """The solutions of a batch."""

    weights: Weights
    records: Array  # (fits, RECORD_LENGTH); see `solvers.problem`

    @classmethod
    def from_zeros(cls, fit_count: int, axis_count: int) -> Self:
        """Return the output arrays for a solver."""
        return cls(np.zeros((fit_count, axis_count)), np.zeros((fit_count, problem.RECORD_LENGTH)))


def concatenate_fits(batches: Sequence[Fits]) -> Fits:
    """Return the fits of all `batches` in order."""
    if len(batches) == 1:
        return batches[0]
    weights, records = zip(*batches, strict=True)
    concatenate = sparse.vstack if sparse.issparse(weights[0]) else np.concatenate
    return Fits(concatenate(weights), np.concatenate(records))


@jit_kernel
def _append_distinct_rows(
    sorted_rows: Array,
    sign: float,
    indices: Array,
    multiplicities: Array,
    row_counts: Array,
    class_sizes: Array,
) -> None:
    """Append the run-length encoding of one class's `sorted_rows` to each fit."""
    for k in range(len(sorted_rows)):
        row_count, previous, class_size = row_counts[k], PADDING_INDEX, 0
        for i in range(sorted_rows.shape[1]):
            row = sorted_rows[k, i]
            if row != PADDING_INDEX:
                row_count += row != previous
                indices[k, row_count - 1] = previous = row
                multiplicities[k, row_count - 1] += sign
                class_size += 1
        row_counts[k], class_sizes[k] = row_count, class_size


def build_batch(positives: Array, negatives: Array, duplicates: Array | None = None) -> Batch:
    """Merge the repeated rows of each fit. `positives` and `negatives` are (fits, class size).

    If `duplicates` is given, each row index is first replaced by its entry there.
    """
    fit_count = len(negatives)
    shape = (fit_count, positives.shape[1] + negatives.shape[1])
    indices, multiplicities = np.zeros(shape, np.int32), np.zeros(shape)
    row_counts, class_sizes = np.zeros(fit_count, np.int64), np.zeros((2, fit_count))
    for rows, sign, sizes in zip((positives, negatives), (1.0, -1.0), class_sizes, strict=True):
        if duplicates is not None:
            rows = np.where(rows == PADDING_INDEX, PADDING_INDEX, duplicates[rows])
        sorted_rows = np.array(rows, np.int32, order="C")
        sorted_rows.sort(axis=1)
        _append_distinct_rows(sorted_rows, sign, indices, multiplicities, row_counts, sizes)
    return Batch(indices, multiplicities, row_counts, class_sizes.T)
