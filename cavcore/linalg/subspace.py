"""Exact low-dimensional coordinates for a few rows of a space."""

import numpy as np
from scipy.linalg import lapack, solve_triangular

from cavcore.linalg.representation import MAX_NARROW_WIDTH
from cavcore.linalg.spaces import FeatureSpace, Space, Weights, multiply_weights
from cavcore.utils.arrays import Array


class Subspace:
    """An orthonormal basis that spans the centred rows at `indices`.

    `points`, (len(indices), dimension), holds the rows in that basis. It comes from a pivoted
    Cholesky factorisation of their Gram matrix, unless the layer's own axes are few enough.
    """

    def __init__(self, space: Space, indices: Array) -> None:
        self._space = space
        self._pivots: Array | None = None
        if isinstance(space, FeatureSpace) and space.width <= max(MAX_NARROW_WIDTH, len(indices)):
            self.points = space.get_coordinates(indices)
            return
        distinct, inverse = np.unique(indices, return_inverse=True)
        factor, order, rank, _ = lapack.dpstrf(space.compute_gram_block(distinct), lower=True)
        factor = np.tril(factor)[:, :rank] if rank else np.zeros((len(distinct), 1))
        self.points = np.ascontiguousarray(factor[np.argsort(order)][inverse])
        self._pivots = distinct[order[: max(rank, 1)] - 1].astype(np.int32)
        self._triangle = factor[:rank] if rank else np.ones((1, 1))

    def to_weights(self, vectors: Array) -> Weights:
        """Convert `vectors`, (count, dimension), from the basis to weights in the space."""
        if self._pivots is None:
            return vectors
        factors = solve_triangular(self._triangle, vectors.T, trans="T", lower=True).T
        indices = np.tile(self._pivots, (len(vectors), 1))
        row_counts = np.full(len(vectors), len(self._pivots))
        return self._space.combine_rows(indices, np.ascontiguousarray(factors), row_counts)

    def project_weights(self, weights: Weights) -> Array:
        """Invert `to_weights`, for `weights` in the span of the rows."""
        if self._pivots is None:
            return weights
        products = multiply_weights(weights, self._space.get_coordinates(self._pivots).T)
        return solve_triangular(self._triangle, products.T, lower=True).T
