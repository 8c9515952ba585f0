"""Dense linear algebra for matrices that fit in cache, accumulated in the precision of the output.

At these sizes a BLAS call spends most of its time packing and locking, and it cannot skip rows.
Loops over rows are unrolled four times, with `a`, `b`, `c` and `d` for the four copies.
"""

import numpy as np

from cavcore.linalg.jit import jit_helper, jit_kernel
from cavcore.linalg.simd import (
    LANES,
    add_to,
    count_lanes,
    load,
    load_like,
    prefetch,
    reduce_sum,
    store,
    zeros,
)
from cavcore.utils.arrays import Array

_CACHE_LINE_BYTES = 64
CACHE_LINE_FLOATS = 16  # float32 values in a cache line


@jit_helper
def dot(left: Array, right: Array) -> float:
    """Return the dot product over the length of `left`."""
    result = 0.0
    for i in range(len(left)):
        result += left[i] * right[i]
    return result


@jit_helper
def add_scaled(target: Array, scale: float, source: Array) -> None:
    """Add `scale * source` to `target`, over the length of `target`."""
    for i in range(len(target)):
        target[i] += scale * source[i]


@jit_helper
def pad_length(length: int, multiple: int = 32) -> int:
    """Round `length` up to a multiple, so that a vectorised loop has no remainder."""
    return (length + multiple - 1) // multiple * multiple


@jit_helper
def make_four_indices(first: int) -> tuple[np.uint64, np.uint64, np.uint64, np.uint64]:
    """Return four consecutive indices, unsigned so that numba omits its wraparound check."""
    return np.uint64(first), np.uint64(first + 1), np.uint64(first + 2), np.uint64(first + 3)


@jit_helper
def allocate_aligned(row_count: int, width: int, like: Array) -> Array:
    """Return zeros, (row_count, width), in the dtype of `like` and aligned to a cache line."""
    buffer = np.zeros(row_count * width + CACHE_LINE_FLOATS, like.dtype)
    start = -np.int64(buffer.ctypes.data) % _CACHE_LINE_BYTES // buffer.itemsize
    return buffer[start : start + row_count * width].reshape((row_count, width))


@jit_helper
def copy_centred_row(
    points: Array, row: int, prefetch_row: int, centre: Array, out: Array, out_row: int
) -> None:
    """Set `out[out_row] = points[row] - centre`, and prefetch `points[prefetch_row]`."""
    simd_end = len(centre) - len(centre) % LANES
    for j in range(0, simd_end, LANES):
        prefetch(points, (prefetch_row, j))
        store(out, (out_row, j), load_like(centre, points, (row, j)) - load(centre, j))
    for j in range(simd_end, len(centre)):
        out[out_row, j] = points[row, j] - centre[j]


@jit_helper
def _get_four_rows(indices: Array, first: int) -> tuple[int, int, int, int]:
    """Return `indices[first : first + 4]`, padded with the last index."""
    last = len(indices) - 1
    return (
        indices[min(first, last)],
        indices[min(first + 1, last)],
        indices[min(first + 2, last)],
        indices[min(first + 3, last)],
    )


@jit_helper
def add_rows(matrix: Array, indices: Array, factors: Array, out: Array) -> None:
    """Add Σ factors[k] · matrix[indices[k]] to `out`."""
    row_count, zero, lanes = min(len(indices), len(factors)), out.dtype.type(0), count_lanes(out)
    simd_end = len(out) - len(out) % lanes
    for k in range(0, row_count, 4):
        a, b, c, d = _get_four_rows(indices, k)
        fa = factors[k]
        fb = factors[k + 1] if k + 1 < row_count else zero
        fc = factors[k + 2] if k + 2 < row_count else zero
        fd = factors[k + 3] if k + 3 < row_count else zero
        for j in range(0, simd_end, lanes):
            left = fa * load_like(out, matrix, (a, j)) + fb * load_like(out, matrix, (b, j))
            right = fc * load_like(out, matrix, (c, j)) + fd * load_like(out, matrix, (d, j))
            add_to(out, j, left + right)
        for j in range(simd_end, len(out)):
            out[j] += fa * matrix[a, j] + fb * matrix[b, j] + fc * matrix[c, j] + fd * matrix[d, j]


@jit_kernel
def combine_rows(matrix: Array, indices: Array, factors: Array, out: Array) -> None:
    """Set `out` to Σ factors[k] · matrix[indices[k]]."""
    for i in range(len(out)):
        out[i] = 0.0
    add_rows(matrix, indices, factors, out)


@jit_kernel
def combine_rows_batch(
    matrix: Array, indices: Array, factors: Array, row_counts: Array, out: Array
) -> None:
    """Apply `combine_rows` to the first `row_counts[k]` entries of each `indices[k]`."""
    for k in range(len(row_counts)):
        combine_rows(matrix, indices[k, : row_counts[k]], factors[k], out[k])


@jit_kernel
def project_rows(matrix: Array, indices: Array, vector: Array, out: Array) -> None:
    """Set `out[k] = matrix[indices[k]] · vector`. Rows beyond `len(out)` are only prefetched."""
    row_count, lanes = min(len(indices), len(out)), count_lanes(vector)
    simd_end = len(vector) - len(vector) % lanes
    for k in range(0, row_count, 4):
        rows, next_rows = _get_four_rows(indices, k), _get_four_rows(indices, k + 4)
        a = b = c = d = zeros(vector)
        for j in range(0, simd_end, lanes):
            for row in next_rows:
                prefetch(matrix, (row, j))
            segment = load(vector, j)
            a += segment * load_like(vector, matrix, (rows[0], j))
            b += segment * load_like(vector, matrix, (rows[1], j))
            c += segment * load_like(vector, matrix, (rows[2], j))
            d += segment * load_like(vector, matrix, (rows[3], j))
        sums = reduce_sum(a), reduce_sum(b), reduce_sum(c), reduce_sum(d)
        for i in range(min(4, row_count - k)):
            out[k + i] = sums[i]
            for j in range(simd_end, len(vector)):
                out[k + i] += vector[j] * matrix[rows[i], j]
