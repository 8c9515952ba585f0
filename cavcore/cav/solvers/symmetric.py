"""The Gram matrix of one fit and its Newton system, for the dual solvers.

Products are limited by L2 cache bandwidth, so they read only the block lower triangle: each row up
to the end of its diagonal block. Vectors are padded with zeros to `pad_length`.
"""

import numpy as np

from cavcore.cav.solvers import problem
from cavcore.linalg.jit import jit_helper, jit_kernel
from cavcore.linalg.kernels import (
    CACHE_LINE_FLOATS,
    add_scaled,
    allocate_aligned,
    copy_centred_row,
    dot,
    make_four_indices,
    pad_length,
)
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

_BLOCK_SIZE = 2 * LANES  # float32 values in a register
_BASE_CG_ITERATIONS = 60  # the limit is this plus half the number of rows


@jit_helper
def allocate_gram(size: int, like: Array) -> Array:
    """Return a padded matrix of zeros for up to `size` rows, in the dtype of `like`."""
    stride = pad_length(size) + CACHE_LINE_FLOATS  # a power of two causes cache conflict misses
    return allocate_aligned(pad_length(size), stride, like)


@jit_helper
def _count_positives(costs: Array) -> int:
    """Return the number of positive rows, which precede the negative ones."""
    count = 0
    while costs[count] > 0:
        count += 1
    return count


@jit_kernel
def gather_fit_rows(
    points: Array,
    centre: Array,
    shared: Array,
    indices: Array,
    costs: Array,
    row_counts: Array,
    fit_rows: Array,
    gram_indices: Array,
) -> None:
    """Copy each fit's distinct rows that are not in `shared` to `fit_rows`, centred and sorted.

    `shared` holds sorted row indices, and `fit_rows` is (fits, max rows, width). The fits' Gram
    matrices are stacked vertically, each with the shared rows first. `gram_indices` receives the
    row of that stack for each entry of `indices`.
    """
    gram_size = len(shared) + fit_rows.shape[1]
    for k in range(len(row_counts)):
        rows, size, positive_count = indices[k], row_counts[k], _count_positives(costs[k])
        # Merge the sorted positive rows (cursor `left`) and negative rows (cursor `right`).
        left, right, copied_count, previous, shared_index = 0, positive_count, 0, -1, 0
        while left < positive_count or right < size:
            if right == size or (left < positive_count and rows[left] <= rows[right]):
                i, left = left, left + 1
            else:
                i, right = right, right + 1
            while shared_index < len(shared) and shared[shared_index] < rows[i]:
                shared_index += 1
            if shared_index < len(shared) and shared[shared_index] == rows[i]:
                gram_indices[k, i] = k * gram_size + shared_index
                continue
            if rows[i] != previous:
                previous, prefetch_row = rows[i], rows[min(i + 2, size - 1)]
                copy_centred_row(points, previous, prefetch_row, centre, fit_rows[k], copied_count)
                copied_count += 1
            gram_indices[k, i] = k * gram_size + len(shared) + copied_count - 1
        for unused in range(copied_count, fit_rows.shape[1]):
            for j in range(len(centre)):
                fit_rows[k, unused, j] = 0.0


@jit_helper
def find_first_changed_row(indices: Array, previous_indices: Array) -> int:
    """Return the start of the first block in which the triangle differs from the previous fit's.

    The concept's rows come first in every fit, so their blocks are reused.
    """
    i = 0
    while i < min(len(indices), len(previous_indices)) and indices[i] == previous_indices[i]:
        i += 1
    return i // _BLOCK_SIZE * _BLOCK_SIZE


@jit_helper
def gather_triangle(gram: Array, indices: Array, start: int, out: Array) -> float:
    """Copy the triangle of the rows at `indices`, from row `start` on; return its mean diagonal.

    `gram` may be several square matrices that are stacked vertically.
    """
    size, first_row = len(indices), indices[0] - indices[0] % gram.shape[1]
    columns = np.empty(size, np.uint32)
    for i in range(size):
        columns[i] = indices[i] - first_row
    for i in range(start, size):
        source, target = gram[indices[i]], out[i]
        for j in range(min(size, pad_length(i + 1, _BLOCK_SIZE))):
            target[j] = source[columns[j]]
    trace = 0.0
    for i in range(size):
        trace += out[i, i]
    return trace / size


@jit_helper
def round_triangle(gram: Array, start: int, size: int, gram_float32: Array) -> None:
    """Copy the triangle of `gram` to `gram_float32`, from row `start` on."""
    for i in range(start, size):
        for j in range(0, pad_length(i + 1, _BLOCK_SIZE), _BLOCK_SIZE):
            store(gram_float32, (i, j), load_like(gram_float32, gram, (i, j)))


@jit_helper
def fill_upper_triangle(matrix: Array, start: int, size: int) -> None:
    """Mirror the lower triangle into the columns from `start` on."""
    for block in range(start, size, _BLOCK_SIZE):
        for i in range(block):
            for j in range(block, block + _BLOCK_SIZE):
                matrix[i, np.uint64(j)] = matrix[np.uint64(j), i]


@jit_helper
def multiply_symmetric(matrix: Array, size: int, vector: Array, out: Array) -> None:
    """Set `out = matrix · vector`, in the precision of `vector` and `out`.

    Each pass reads four rows `a` to `d`, with their factors `fa` to `fd` and sums `sa` to `sd`.
    """
    lanes = count_lanes(out)
    for j in range(0, pad_length(size, _BLOCK_SIZE), lanes):
        store(out, j, zeros(out))
    for block in range(0, size, _BLOCK_SIZE):
        for i in range(block, min(size, block + _BLOCK_SIZE), 4):
            k = make_four_indices(i)
            fa, fb, fc, fd = vector[k[0]], vector[k[1]], vector[k[2]], vector[k[3]]
            sa = sb = sc = sd = zeros(out)
            for j in range(0, block + _BLOCK_SIZE, lanes):
                a, b = load_like(out, matrix, (i, j)), load_like(out, matrix, (i + 1, j))
                c, d = load_like(out, matrix, (i + 2, j)), load_like(out, matrix, (i + 3, j))
                add_to(out, j, (fa * a + fb * b) + (fc * c + fd * d))
                if j < block:
                    x = load(vector, j)
                    sa, sb, sc, sd = sa + a * x, sb + b * x, sc + c * x, sd + d * x
            out[k[0]] += reduce_sum(sa)
            out[k[1]] += reduce_sum(sb)
            out[k[2]] += reduce_sum(sc)
            out[k[3]] += reduce_sum(sd)


@jit_helper
def solve_dual_step(
    gram_float32: Array, size: int, ridge: Array, residual: Array, step_sum: float, reduction: float
) -> tuple[Array, float]:
    """Solve (gram_float32 + diag(ridge)) · step + multiplier = residual, with Σ step = step_sum.

    Runs projected conjugate gradients with a Jacobi preconditioner until the residual has decreased
    by the factor `reduction`. Returns the step and the Lagrange multiplier. Overwrites `residual`.
    """
    end = pad_length(size, LANES)
    work = allocate_aligned(3, pad_length(size), ridge)
    work_float32 = allocate_aligned(2, pad_length(size), gram_float32)
    step, preconditioner, product = work[0], work[1], work[2]
    direction, gram_product = work_float32[0], work_float32[1]
    preconditioner_sum = 0.0
    for i in range(size):
        preconditioner[i] = 1.0 / (gram_float32[i, i] + ridge[i] + 1e-100)
        preconditioner_sum += preconditioner[i]
    for i in range(size):
        direction[i] = step_sum / preconditioner_sum * preconditioner[i]
    multiplier = squared_residual = threshold = 0.0
    for iteration in range(_BASE_CG_ITERATIONS + size // 2):
        if iteration > 0 or step_sum != 0.0:
            multiply_symmetric(gram_float32, size, direction, gram_product)
        sums = zeros(step)
        for i in range(0, end, LANES):
            segment = load_like(step, direction, i)
            store(product, i, load_like(step, gram_product, i) + load(ridge, i) * segment)
            sums += segment * load(product, i)
        if iteration > 0 and not reduce_sum(sums) > 0.0:
            break
        # The first iteration only satisfies the constraint on the sum.
        step_size = squared_residual / reduce_sum(sums) if iteration > 0 else 1.0
        sums = zeros(step)
        for i in range(0, end, LANES):
            add_to(step, i, step_size * load_like(step, direction, i))
            add_to(residual, i, -step_size * load(product, i))
            sums += load(residual, i) * load(preconditioner, i)
        mean_residual, sums = reduce_sum(sums) / preconditioner_sum, zeros(step)
        multiplier += mean_residual
        for i in range(0, end, LANES):
            projected = load(residual, i) - mean_residual
            store(residual, i, projected)
            sums += projected * projected * load(preconditioner, i)
        previous, squared_residual = squared_residual, reduce_sum(sums)
        if iteration == 0:
            threshold = squared_residual * reduction * reduction
        if not squared_residual > threshold:
            break
        momentum = squared_residual / previous if iteration > 0 else 0.0
        for i in range(0, end, LANES):
            momentum_term = momentum * load_like(step, direction, i)
            store(direction, i, load(residual, i) * load(preconditioner, i) + momentum_term)
    for i in range(size):  # restore the sum, which the float32 directions have perturbed
        step_sum -= step[i]
    add_scaled(step, step_sum / preconditioner_sum, preconditioner)
    return step, multiplier


@jit_helper
def finalize_coefficients(
    gram: Array, indices: Array, costs: Array, alpha: Array, record: Array
) -> None:
    """Merge the coefficients of rows that are in both classes, and complete `record`.

    Those coefficients are large and nearly cancel, so they would amplify rounding errors.
    """
    size, positive_count = len(indices), _count_positives(costs)
    j = positive_count
    for i in range(positive_count):
        # Both classes are sorted, except for negative indices above the largest positive one.
        while j < size - 1 and not indices[i] <= indices[j] <= indices[positive_count - 1]:
            j += 1
        if indices[j] == indices[i]:
            alpha[i] += alpha[j]
            alpha[j] = 0.0
    if record[problem.STATUS] == problem.DEGENERATE:
        for i in range(size):
            alpha[i] = 0.0
        return
    padded_alpha, products = np.zeros(pad_length(size)), np.zeros(pad_length(size))
    add_scaled(padded_alpha[:size], 1.0, alpha)
    multiply_symmetric(gram, size, padded_alpha, products)
    record[problem.SQUARED_NORM] = dot(alpha, products)
    for i in range(size):
        record[problem.CANCELLATION] += (
            alpha[i] ** 2 * gram[i, i] / abs(record[problem.SQUARED_NORM])
        )
