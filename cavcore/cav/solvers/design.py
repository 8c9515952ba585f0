"""The design matrix of one fit and its Newton system, for the primal solvers.

Vectors over the features have the padded width of the rows, and exclude the intercept. In unrolled
loops, single letters are the accumulators or indices of the copies.
"""

from typing import Any, NamedTuple

import numpy as np

from cavcore.linalg.jit import jit_helper
from cavcore.linalg.kernels import add_scaled, allocate_aligned, dot, make_four_indices, pad_length
from cavcore.linalg.simd import (
    LANES,
    add_to,
    count_lanes,
    load,
    load_like,
    reduce_sum,
    store,
    zeros,
)
from cavcore.utils.arrays import Array

_CHUNK_ROW_COUNT = 64  # rows whose outer products are summed together, within the L1 cache
# The penalty makes the Hessian at least I. Relative to that, float32 rounding up to this trace, and
# omitting the rows whose contributions add up to this bound, each change it by at most 1%.
_MAX_FLOAT32_TRACE, _MAX_OMITTED_TRACE = 3e4, 0.01
_MIN_RELATIVE_PIVOT = 1e-15


class Design(NamedTuple):
    """The rows of one fit. They are centred on each load, so that float32 rows stay exact."""

    rows: Array  # padded with zero columns to whole float32 registers
    centre: Array
    costs: Array
    squared_norms: Array  # of the centred rows
    squared_radius: float  # the mean of `squared_norms`


class Hessian(NamedTuple):
    """The factorised Hessian. Centring the rows on their weighted mean decouples the intercept."""

    factor: Array  # U of UᵀDU above the diagonal, and 1 / D on it
    mean: Array
    weight_sum: Array  # (1,), because the fields of a tuple cannot be assigned
    chunk_float64: Array  # workspace for weighted rows
    chunk_float32: Array


@jit_helper
def _load_centred(rows: Array, row: int, centre: Array, column: int) -> Any:
    return load_like(centre, rows, (row, column)) - load(centre, column)


@jit_helper
def gather_design(points: Array, centre: Array, indices: Array, costs: Array) -> Design:
    """Copy the rows at `indices`, padded to whole registers by copies that split the last cost."""
    last, simd_end = len(indices) - 1, len(centre) - len(centre) % count_lanes(points)
    size, width = pad_length(len(indices), LANES), pad_length(len(centre), 2 * LANES)
    rows = allocate_aligned(size, width, points)
    padded_centre = allocate_aligned(1, width, centre)[0]
    padded_costs, squared_norms = np.empty(size), np.empty(size)
    add_scaled(padded_centre[: len(centre)], 1.0, centre)
    for i in range(size):
        padded_costs[i] = costs[i] if i < last else costs[last] / (size - last)
        for j in range(0, simd_end, count_lanes(points)):
            store(rows, (i, j), load(points, (indices[min(i, last)], j)))
        for j in range(simd_end, len(centre)):
            rows[i, j] = points[indices[min(i, last)], j]
    trace = 0.0
    for i in range(size):
        sums = zeros(padded_centre)
        for j in range(0, width, LANES):
            segment = _load_centred(rows, i, padded_centre, j)
            sums += segment * segment
        squared_norms[i] = reduce_sum(sums)
        trace += squared_norms[i] if i <= last else 0.0
    return Design(rows, padded_centre, padded_costs, squared_norms, trace / len(indices))


@jit_helper
def compute_margins(design: Design, vector: Array, intercept: float, out: Array) -> None:
    """Set `out = rows · vector + intercept`."""
    rows, centre = design.rows, design.centre
    for i in range(0, len(rows), 4):
        a = b = c = d = zeros(centre)
        for j in range(0, len(centre), 2 * LANES):
            for k in (j, j + LANES):
                segment = load(vector, k)
                a += _load_centred(rows, i, centre, k) * segment
                b += _load_centred(rows, i + 1, centre, k) * segment
                c += _load_centred(rows, i + 2, centre, k) * segment
                d += _load_centred(rows, i + 3, centre, k) * segment
        p, q, r, s = make_four_indices(i)
        out[p], out[q] = reduce_sum(a) + intercept, reduce_sum(b) + intercept
        out[r], out[s] = reduce_sum(c) + intercept, reduce_sum(d) + intercept


@jit_helper
def sum_weighted_rows(design: Design, factors: Array, out: Array) -> float:
    """Set `out = Σ factor · row`, and return Σ factor, which is the intercept's component."""
    rows, centre = design.rows, design.centre
    for j in range(0, len(centre), 2 * LANES):
        a = b = c = d = zeros(centre)
        for i in range(0, len(rows), 2):
            first, second = factors[np.uint64(i)], factors[np.uint64(i + 1)]
            a += first * _load_centred(rows, i, centre, j)
            b += first * _load_centred(rows, i, centre, j + LANES)
            c += second * _load_centred(rows, i + 1, centre, j)
            d += second * _load_centred(rows, i + 1, centre, j + LANES)
        store(out, j, a + c)
        store(out, j + LANES, b + d)
    sums = zeros(centre)
    for i in range(0, len(rows), LANES):
        sums += load(factors, i)
    return float(reduce_sum(sums))


@jit_helper
def allocate_hessian(centre: Array) -> Hessian:
    """Return a Hessian of zeros for rows of the width of `centre`."""
    width = pad_length(len(centre), 2 * LANES)
    chunk_float64 = allocate_aligned(_CHUNK_ROW_COUNT, width, centre)
    chunk_float32 = allocate_aligned(_CHUNK_ROW_COUNT, width, np.empty(0, np.float32))
    factor = allocate_aligned(width, width, centre)
    return Hessian(factor, np.zeros(width), np.zeros(1), chunk_float64, chunk_float32)


@jit_helper
def _add_outer_products(chunk: Array, row_count: int, out: Array) -> None:
    """Add the upper triangle of chunkᵀ · chunk to `out`, in tiles of eight registers."""
    lanes = count_lanes(chunk)
    for row in range(0, len(out), 8):
        r0, r1, r2, r3 = make_four_indices(row)
        r4, r5, r6, r7 = make_four_indices(row + 4)
        for column in range(row // lanes * lanes, len(out), lanes):
            a = b = c = d = e = f = g = h = zeros(chunk)
            for i in range(row_count):
                segment = load(chunk, (i, column))
                a, b = a + chunk[i, r0] * segment, b + chunk[i, r1] * segment
                c, d = c + chunk[i, r2] * segment, d + chunk[i, r3] * segment
                e, f = e + chunk[i, r4] * segment, f + chunk[i, r5] * segment
                g, h = g + chunk[i, r6] * segment, h + chunk[i, r7] * segment
            tile = (a, b, c, d, e, f, g, h)
            for k in range(8):
                add_to(out, (row + k, column), tile[k])


@jit_helper
def _add_scatter_matrix(
    design: Design, weights: Array, mean: Array, chunk: Array, out: Array
) -> None:
    """Add Σ weight · (row - mean)(row - mean)ᵀ to `out`, omitting negligible rows."""
    rows, row_count, squared_mean = design.rows, 0, dot(mean, mean)
    for i in range(len(rows)):
        trace_bound = 2.0 * weights[i] * (design.squared_norms[i] + squared_mean) * len(rows)
        if trace_bound > _MAX_OMITTED_TRACE:
            scale = np.sqrt(weights[i])
            for j in range(0, len(mean), LANES):
                deviation = _load_centred(rows, i, design.centre, j) - load(mean, j)
                store(chunk, (row_count, j), scale * deviation)
            row_count += 1
        if row_count == _CHUNK_ROW_COUNT or i == len(rows) - 1:
            _add_outer_products(chunk, row_count, out)
            row_count = 0


@jit_helper
def _eliminate_four_pivots(factor: Array, diagonal: Array, first: int) -> None:
    """Eliminate four pivots of I + factor together, so that the rows below are written once."""
    width, start = len(factor), first // LANES * LANES
    for j in range(first, first + 4):
        # Clamping a pivot that rounding has cancelled only shortens the Newton step.
        inverse_pivot = 1.0 / (1.0 + max(factor[j, j], _MIN_RELATIVE_PIVOT * diagonal[j]))
        for i in range(j + 1, first + 4):
            multiplier = -factor[j, i] * inverse_pivot
            for k in range(start, width, LANES):
                add_to(factor, (i, k), multiplier * load(factor, (j, k)))
        diagonal[j] = inverse_pivot
    p, q, r, s = make_four_indices(first)
    for i in range(np.uint64(first + 4), np.uint64(width)):
        a, b = -factor[p, i] * diagonal[p], -factor[q, i] * diagonal[q]
        c, d = -factor[r, i] * diagonal[r], -factor[s, i] * diagonal[s]
        for k in range(np.int64(i) // LANES * LANES, width, LANES):
            upper = a * load(factor, (p, k)) + b * load(factor, (q, k))
            add_to(factor, (i, k), upper + (c * load(factor, (r, k)) + d * load(factor, (s, k))))
    for j in range(first, first + 4):
        for k in range(start, width, LANES):
            store(factor, (j, k), diagonal[j] * load(factor, (j, k)))
        factor[j, j] = diagonal[j]


@jit_helper
def factor_hessian(design: Design, weights: Array, hessian: Hessian) -> None:
    """Factorise the Hessian of ½‖w‖² + ½ Σ weight · (row · w + intercept)² into `hessian`."""
    factor, mean, width = hessian.factor, hessian.mean, len(hessian.mean)
    hessian.weight_sum[0] = sum_weighted_rows(design, weights, mean) + 1e-300
    for i in range(width):
        mean[i] /= hessian.weight_sum[0]
        for j in range(0, width, LANES):
            store(factor, (i, j), zeros(factor))
    if dot(weights, design.squared_norms) < _MAX_FLOAT32_TRACE:
        _add_scatter_matrix(design, weights, mean, hessian.chunk_float32, factor)
    else:
        _add_scatter_matrix(design, weights, mean, hessian.chunk_float64, factor)
    diagonal = hessian.chunk_float64[0]
    for j in range(width):
        diagonal[j] = factor[j, j]
    for first in range(0, width, 4):
        _eliminate_four_pivots(factor, diagonal, first)


@jit_helper
def solve_newton_system(hessian: Hessian, vector: Array, intercept_rhs: float) -> float:
    """Replace the right-hand side `vector` by the step of w, and return the intercept's step."""
    factor, mean, width = hessian.factor, hessian.mean, len(vector)
    for i in range(width):
        vector[i] -= intercept_rhs * mean[i]
    for i in range(width):
        value = vector[i]
        for j in range(i + 1, width):
            vector[np.uint64(j)] -= value * factor[i, np.uint64(j)]
        vector[i] = value * factor[i, i]
    for i in range(width - 1, 0, -1):
        value = vector[np.uint64(i)]
        for j in range(i):
            vector[j] -= value * factor[j, np.uint64(i)]
    return float(intercept_rhs / hessian.weight_sum[0] - dot(mean, vector))
