"""The two representations of a layer's rows, which have the same interface.

A CAV is a row of `weights` over the axes of a space. The axes of a `FeatureSpace` are the layer's
features. Those of a `GramSpace` are the centred examples, so its arrays do not grow with the width.
"""

import copy
import threading
from collections.abc import Sequence
from functools import cached_property
from typing import Any, NamedTuple, Self, TypeAlias

import numpy as np
from numpy.typing import DTypeLike
from scipy import sparse

from cavcore.linalg import kernels
from cavcore.linalg.duplicates import find_duplicates, make_sketch_directions
from cavcore.linalg.gram import is_float32_sufficient, scan_products, split_columns
from cavcore.linalg.parallel import map_parallel
from cavcore.linalg.representation import MAX_NARROW_WIDTH, uses_gram_for_batch
from cavcore.linalg.stack import RowStack, select_centring_rows
from cavcore.utils.arrays import Array
from cavcore.utils.errors import InputError
from cavcore.utils.threads import make_slices

# (fits, axes): a NumPy array in a FeatureSpace, and a SciPy CSR array in a GramSpace.
Weights: TypeAlias = Any

MAX_SHARED_GRAM_ROW_COUNT = 4096  # of a FeatureSpace whose fits share one Gram matrix
_MAX_FLOAT64_OPERATION_COUNT = 2e9  # below this, a Gram matrix in float64 takes negligible time
_CACHED_VALUE_COUNT = 1 << 19  # values in a slice that stays in the CPU cache
_MAX_CHUNK_VALUE_COUNT = 1 << 22
_MAX_VECTOR_WORKER_COUNT = 8
# BLAS is faster than a sparse product from 1 non-zero value in 30, and from 16 columns.
_MAX_DENSE_SPARSITY, _MIN_DENSE_COLUMN_COUNT = 30, 16


class ProjectedVectors(NamedTuple):
    """Vectors, such as gradients, whose dot products with CAVs are `weights @ coordinates.T`."""

    coordinates: Array  # (vectors, axes)
    norms: Array  # (vectors,)


def to_dense(weights: Weights) -> Array:
    """Return `weights` as a NumPy array."""
    return weights.toarray() if sparse.issparse(weights) else weights


def multiply_weights(weights: Weights, matrix: Array) -> Array:
    """Return `weights @ matrix`, converting sparse weights slice by slice where BLAS is faster."""
    fit_count, axis_count = weights.shape
    if (
        not sparse.issparse(weights)
        or weights.nnz * _MAX_DENSE_SPARSITY < fit_count * axis_count
        or matrix.shape[1] < _MIN_DENSE_COLUMN_COUNT
    ):
        return weights @ matrix
    chunks = make_slices(fit_count, _CACHED_VALUE_COUNT // axis_count)
    return np.concatenate(list(map_parallel(lambda k: to_dense(weights[k]) @ matrix, chunks)))


def _make_projected_vectors(coordinates: Array, squared_norms: Array) -> ProjectedVectors:
    invalid = np.flatnonzero(~np.isfinite(squared_norms))
    if len(invalid):
        raise InputError(f"Row {invalid[0]} of gradients holds NaN or infinite values. Remove it.")
    return ProjectedVectors(coordinates, np.sqrt(squared_norms))


class FeatureSpace:
    """The rows of `stack`, copied into memory. Raises InputError for a non-finite row."""

    def __init__(self, stack: RowStack) -> None:
        self.row_count, self.width = stack.row_count, stack.width
        self.points = np.empty((stack.row_count, stack.width), stack.dtype)  # not centred
        directions = make_sketch_directions(self.width).astype(stack.dtype)
        pool = stack.blocks[0]
        with np.errstate(invalid="ignore"):
            sample = pool.read_slice(select_centring_rows(len(pool)))
            self.centre = sample.mean(axis=0, dtype=np.float64)
        # The sketch is of centred rows, because a large common offset would hide differences.
        rounded_centre = self.centre.astype(stack.dtype)

        def copy_and_sketch_rows(chunk: tuple[int, slice]) -> Array:
            block_index, rows = chunk
            target = self.points[stack.block_starts[block_index] :][rows]
            target[:] = stack.blocks[block_index].read_slice(rows)
            with np.errstate(invalid="ignore", over="ignore"):
                return (target - rounded_centre) @ directions.T

        chunks = [
            (block_index, rows)
            for block_index, block in enumerate(stack.blocks)
            for rows in make_slices(len(block), _CACHED_VALUE_COUNT // self.width)
        ]
        sketches = list(map_parallel(copy_and_sketch_rows, chunks))
        self.sketch = np.concatenate(sketches, dtype=np.float64)
        stack.check_finite(self.sketch)
        self.active_indices = np.arange(self.row_count)  # the rows that fits may use
        # Active indices and their Gram matrix, by thread. Restricted views share this cache.
        self._gram_cache: dict[int, tuple[Array, Array]] = {}

    def restrict_to_rows(self, indices: Array) -> Self:
        """Return a view with a smaller `gram`, for fits that use only the rows at `indices`."""
        if self.width <= MAX_NARROW_WIDTH or len(indices) > MAX_SHARED_GRAM_ROW_COUNT:
            return self
        view = copy.copy(self)
        # A fit replaces each row by its first duplicate, which must be active too.
        view.active_indices = np.union1d(indices, self.duplicates[indices])
        return view

    @cached_property
    def duplicates(self) -> Array:
        """For each row, the lowest index among itself and its duplicates."""
        return find_duplicates(self.sketch, self.points.__getitem__, self.width)

    @property
    def gram(self) -> Array:
        """The Gram matrix of the active rows. Each thread caches one, as a study has hundreds."""
        thread, cache, indices = threading.get_ident(), self._gram_cache, self.active_indices
        if thread not in cache or not np.array_equal(cache[thread][0], indices):
            cache[thread] = indices, self.compute_gram_block(indices)
        return cache[thread][1]

    @property
    def origin(self) -> Array:
        """The coordinates, (axes,), of the layer's zero vector after centring."""
        return -self.centre

    def get_coordinates(self, indices: Array) -> Array:
        """Return the coordinates, (len(indices), axes), of the centred rows."""
        return self.points[indices] - self.centre

    def compute_gram_block(self, indices: Array) -> Array:
        """Return the float64 Gram matrix of the centred rows at `indices`."""
        rows = self.get_coordinates(indices)
        return rows @ rows.T

    def combine_rows(self, indices: Array, factors: Array, row_counts: Array) -> Weights:
        """Return the weights of Σ factors[k, i] · centred row indices[k, i], for each fit k.

        Both arrays are (fits, max rows), and `factors[k]` is zero from `row_counts[k]` on.
        """
        vectors = np.empty((len(row_counts), self.width))
        kernels.combine_rows_batch(self.points, indices, factors, row_counts, vectors)
        return vectors - np.outer(factors.sum(axis=1), self.centre)

    def project_vectors(self, vectors: Any) -> ProjectedVectors:
        """Project `vectors`, (count, width). Raises InputError for a non-finite one."""
        coordinates = np.asarray(vectors, np.float64)
        return _make_projected_vectors(coordinates, np.einsum("ij,ij->i", coordinates, coordinates))

    def project_weights(self, weights: Weights) -> Array:
        """Return the coordinates of CAVs, whose product with other weights is a dot product."""
        return weights

    def compute_vectors(self, weights: Weights) -> Array:
        """Return the CAVs over the layer's features, (fits, width)."""
        return weights.copy()


class GramSpace:
    """The Gram matrix of the centred rows of `stack`, computed on first use.

    The last of its `row_count + 1` axes is the layer's origin, which converts intercepts back to
    uncentred rows. See `FeatureSpace` for the shapes of the shared methods.
    """

    def __init__(self, stack: RowStack) -> None:
        self.stack, self.row_count, self.width = stack, stack.row_count, stack.width
        is_small = self.row_count**2 * self.width < _MAX_FLOAT64_OPERATION_COUNT
        self._dtype: DTypeLike = np.float64 if is_small else np.float32

    def restrict_to_rows(self, _indices: Array) -> Self:
        """Return this space, whose Gram matrix serves every subset of rows."""
        return self

    def restore_gram(self, gram: Array, sketch: Array, duplicates: Array) -> None:
        """Set the attributes of these names to stored values, so that no rows are read."""
        self.gram, self.sketch, self.duplicates, self._dtype = gram, sketch, duplicates, gram.dtype

    def compute_gram(self, vectors: Sequence[Any] = ()) -> ProjectedVectors:
        """Compute `gram` and `sketch`, and project the arrays in `vectors` in the same pass."""
        result = scan_products(self.stack, vectors, self._dtype, with_gram=True)
        self.gram, self.sketch = result.gram.astype(self._dtype, copy=False), result.sketch[:-1]
        is_float32 = self._dtype == np.float32
        if is_float32 and not is_float32_sufficient(self.gram, np.unique(self.duplicates)):
            self._dtype = np.float64
            return self.compute_gram(vectors)
        return _make_projected_vectors(result.products, result.squared_norms)

    @cached_property
    def gram(self) -> Array:
        """The Gram matrix, (row_count + 1, row_count + 1)."""
        self.compute_gram()
        return self.gram

    @cached_property
    def sketch(self) -> Array:
        """The projections of the centred rows onto the sketch directions."""
        return scan_products(self.stack, (), self._dtype, with_gram=False).sketch[:-1]

    @cached_property
    def duplicates(self) -> Array:
        """For each row, the lowest index among itself and its duplicates."""
        return find_duplicates(self.sketch, self.stack.read_rows, self.width)

    @property
    def origin(self) -> Array:
        """The coordinates of the layer's zero vector after centring."""
        return self.gram[-1].astype(np.float64)

    def get_coordinates(self, indices: Array) -> Array:
        """Return the coordinates of the centred rows, which are rows of `gram`."""
        return self.gram[indices].astype(np.float64)

    def compute_gram_block(self, indices: Array) -> Array:
        """Return the float64 Gram matrix of the centred rows at `indices`."""
        return self.gram[np.ix_(indices, indices)].astype(np.float64)

    def combine_rows(self, indices: Array, factors: Array, _row_counts: Array) -> Weights:
        """Return sparse weights with `factors[k]` on the axes `indices[k]`, for each fit k."""
        fit_count, max_row_count = indices.shape
        starts = np.arange(fit_count + 1, dtype=np.int32) * max_row_count
        shape = (fit_count, self.row_count + 1)
        return sparse.csr_array((factors.ravel(), indices.ravel(), starts), shape)

    def project_vectors(self, vectors: Any) -> ProjectedVectors:
        """Project `vectors` in one pass over the rows. Raises InputError for a non-finite one."""
        result = scan_products(self.stack, [vectors], self._dtype, with_gram=False)
        return _make_projected_vectors(result.products, result.squared_norms)

    def project_weights(self, weights: Weights) -> Array:
        """Return the coordinates of CAVs, which are `weights @ gram`."""
        weights = to_dense(weights)
        axes = np.flatnonzero(weights.any(axis=0))
        coordinates = np.zeros(weights.shape)
        if len(weights) == 1:  # the kernel avoids a float64 copy of the Gram matrix
            kernels.combine_rows(self.gram, axes.astype(np.int32), weights[0, axes], coordinates[0])
            return coordinates
        for chunk in make_slices(len(axes), _MAX_CHUNK_VALUE_COUNT // self.row_count):
            coordinates += weights[:, axes[chunk]] @ self.get_coordinates(axes[chunk])
        return coordinates

    def compute_vectors(self, weights: Weights) -> Array:
        """Return the CAVs over the layer's features, in one pass over the rows."""
        vectors = np.empty((weights.shape[0], self.width))
        weights = to_dense(weights).astype(self._dtype)

        def fill_columns(columns: slice) -> None:
            vectors[:, columns] = weights @ self.stack.read_centred_columns(columns, self._dtype)

        column_slices = split_columns(self.stack, 4 * self.row_count)
        list(map_parallel(fill_columns, column_slices, _MAX_VECTOR_WORKER_COUNT))
        return vectors


Space = FeatureSpace | GramSpace


def build_space(stack: RowStack, rows_per_fit: int, fit_count: int) -> Space:
    """Return the space in which `fit_count` fits of `rows_per_fit` rows are faster."""
    if uses_gram_for_batch(stack.width, stack.row_count, rows_per_fit, fit_count):
        return GramSpace(stack)
    return FeatureSpace(stack)
