"""One streaming pass over a wide layer for its Gram matrix and its products with other vectors."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import DTypeLike
from scipy.linalg import lapack

from cavcore.linalg.duplicates import make_sketch_directions
from cavcore.linalg.parallel import map_parallel
from cavcore.linalg.stack import RowStack
from cavcore.utils.arrays import Array
from cavcore.utils.threads import make_slices

_MIN_COLUMN_COUNT, _MAX_COLUMN_COUNT = 256, 4096  # in one slice
_MAX_SLICE_VALUE_COUNT = 1 << 25
_MAX_WORKING_BYTES = 1 << 30
# A row's squared distance from the span of the others, relative to its squared norm. Below this,
# the rounding error of a float32 Gram matrix is visible in the CAVs.
_MIN_INDEPENDENCE = 1e-3


class ScanResult(NamedTuple):
    """Products of the centred rows, which are followed by one row for the origin."""

    gram: Array  # (rows + 1, rows + 1); empty unless requested
    sketch: Array  # (rows + 1, 4): the projections onto the sketch directions
    products: Array  # (vectors, rows + 1)
    squared_norms: Array  # (vectors,)


def split_columns(stack: RowStack, row_count: int) -> list[slice]:
    """Split the columns of `stack` into slices of bounded memory for `row_count` rows."""
    column_count = min(_MAX_COLUMN_COUNT, _MAX_SLICE_VALUE_COUNT // row_count)
    return make_slices(stack.width, max(_MIN_COLUMN_COUNT, column_count))


def scan_products(
    stack: RowStack, vectors: Sequence[Any], dtype: DTypeLike, with_gram: bool
) -> ScanResult:
    """Multiply slices of columns in `dtype`, and sum the products in float64 in a fixed order.

    `vectors` holds arrays or HDF5 datasets, (count, width). Raises InputError for a non-finite row.
    """
    row_count, vector_count = stack.row_count + 1, sum(array.shape[0] for array in vectors)
    column_slices = split_columns(stack, row_count + vector_count)
    directions = make_sketch_directions(stack.width).astype(dtype)

    def multiply_columns(columns: slice) -> ScanResult:
        empty = directions[:0, columns]  # `vectors` may be empty
        others = np.concatenate([empty, *(array[:, columns] for array in vectors)], dtype=dtype)
        with np.errstate(invalid="ignore", over="ignore"):
            rows = stack.read_centred_columns(columns, dtype)
            return ScanResult(
                rows @ rows.T if with_gram else np.empty(0),
                rows @ directions[:, columns].T,
                others @ rows.T,
                np.einsum("ij,ij->i", others, others),
            )

    values_per_worker = (row_count + vector_count) * (row_count + 2 * column_slices[0].stop)
    max_workers = max(1, _MAX_WORKING_BYTES // (directions.itemsize * values_per_worker))
    results = map_parallel(multiply_columns, column_slices, max_workers)
    totals = ScanResult(*(value.astype(np.float64) for value in next(results)))
    for result in results:
        for total, value in zip(totals, result, strict=True):
            total += value
    stack.check_finite(totals.sketch)
    return totals


def is_float32_sufficient(gram: Array, distinct_indices: Array) -> bool:
    """Return whether the distinct rows are affinely independent enough for a float32 `gram`.

    The shifted matrix is positive definite if no zero-sum combination of the rows is near zero.
    """
    shifted = gram[np.ix_(distinct_indices, distinct_indices)]
    diagonal = shifted.diagonal().copy()
    shifted += diagonal.mean()
    shifted[np.diag_indices_from(shifted)] -= _MIN_INDEPENDENCE * diagonal
    _, status = lapack.spotrf(shifted.T, overwrite_a=True, clean=False)
    return bool(status == 0)
