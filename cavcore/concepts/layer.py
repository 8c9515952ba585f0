"""The example sets of one layer: their layout as rows, each concept's shift, and projections."""

from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from typing import Any

import numpy as np
from scipy import sparse

from cavcore.extraction.metadata import SetMetadata, SetName, SetRows, sort_sets
from cavcore.linalg.gram import scan_products, split_columns
from cavcore.linalg.parallel import map_parallel
from cavcore.linalg.stack import RowBlock, RowStack
from cavcore.stats.effects import Comparison
from cavcore.utils.arrays import Array, make_rng

POOL: SetName = ("random", "random")
CONCEPT_BATCH_SIZE = 32  # projecting all rows on all shifts is quadratic in the concept count

_MAX_FLOAT64_VALUE_COUNT = 1e8  # a larger layer is processed in float32
_MIN_SPARSITY_FACTOR = 20  # entries per nonzero weight, from which a sparse product is faster
_MAX_WORKER_COUNT = 4
_ROUNDING_EPSILONS = 4


def stack_activations(sets: Iterable[SetRows]) -> RowStack:
    """Stack the rows of `sets`, except those of classes, which are gradients."""
    return RowStack([RowBlock(meta.name, rows) for meta, rows in sets if meta.role != "class"])


class LayerLayout:
    """Which rows of a layer's stacked activations belong to which set.

    `sets` must be in the order of `sort_sets`. `name` is the layer's name in the tables.
    """

    def __init__(self, name: str, sets: Iterable[SetMetadata]) -> None:
        self.name = name
        self.metadata = {metadata.set_name: metadata for metadata in sets}
        self.spans: dict[SetName, Array] = {}  # the row indices of each set but the classes
        start = 0
        for set_name, metadata in self.metadata.items():
            if metadata.role != "class":
                self.spans[set_name] = np.arange(start, start + metadata.examples)
                start += metadata.examples
        self.concepts = [concept for role, concept in self.spans if role == "concept"]

    def get_negatives_name(self, concept: str) -> SetName:
        """Return the set that `concept` is compared with: its negatives, or else the pool."""
        return ("negatives", concept) if ("negatives", concept) in self.spans else POOL

    def make_comparison(self, concept: str) -> Comparison:
        """Return the comparison of the rows of `concept` with those of its negatives."""
        design = self.metadata["concept", concept].design
        rows = self.spans["concept", concept], self.spans[self.get_negatives_name(concept)]
        return Comparison(*rows, design.evidence != "unpaired", design.imbalance)


class LayerRows(LayerLayout):
    """The activations and gradients of one layer, which are read in blocks of columns.

    `qualifier` is appended to the layer's name.
    """

    def __init__(self, sets: Sequence[SetRows], qualifier: str = "") -> None:
        self.sets = sort_sets(sets)
        metadata = [entry for entry, _ in self.sets]
        super().__init__(metadata[0].layer + qualifier, metadata)
        self.depth = metadata[0].depth
        self.gradients = {entry.name: rows for entry, rows in self.sets if entry.role == "class"}
        self.stack = stack_activations(self.sets)
        is_small = self.stack.row_count * self.stack.width < _MAX_FLOAT64_VALUE_COUNT
        self._dtype: Any = np.float64 if is_small else np.float32

    def _compute_weighted_sums(self, weights: Iterable[Array]) -> Array:
        """Return a weighted sum of the rows for each vector in `weights`: (vectors, width)."""
        # With many concepts, nearly all weights of each one are zero.
        rows = [sparse.csr_array(np.append(w, -w.sum())[None], dtype=self._dtype) for w in weights]
        factors = sparse.vstack(rows)
        if _MIN_SPARSITY_FACTOR * factors.nnz > np.prod(factors.shape):
            factors = factors.toarray()
        sums = np.empty((len(rows), self.stack.width), self.stack.dtype)

        def sum_columns(columns: slice) -> float:
            block = self.stack.read_centred_columns(columns, self._dtype)
            sums[:, columns] = factors @ block
            return np.abs(block[0]).max()

        blocks = split_columns(self.stack, self.stack.row_count)
        scale = max(map_parallel(sum_columns, blocks, max_workers=_MAX_WORKER_COUNT))
        # A sum that is only rounding error must not be taken for a direction.
        epsilon = max(np.finfo(self._dtype).eps, np.finfo(sums.dtype).eps)
        magnitudes = np.maximum(sums.max(axis=1), -sums.min(axis=1))
        sums[magnitudes <= _ROUNDING_EPSILONS * epsilon * scale] = 0
        return sums

    def assign_halves(self, concept: str) -> Array:
        """Split the concept and its negatives in halves: 1 or -1 for their rows, 0 for others."""
        comparison, signs = self.make_comparison(concept), np.zeros(self.stack.row_count)
        for rows in (comparison.concept, comparison.negatives):
            # Both sides use the same seed, so the two examples of a pair are in the same half.
            signs[rows] = make_rng(0, "halves").permutation(len(rows)) % 2 * 2 - 1
        return signs

    def _iterate_weights(self, averaged_sets: Iterable[SetName]) -> Iterator[Array]:
        """Yield the weights of each concept's shift and of its error, then those of set means."""
        row_count = self.stack.row_count
        for concept in self.concepts:
            comparison = self.make_comparison(concept)
            shift_weights = comparison.compute_weights(row_count)
            yield shift_weights
            error_weights = shift_weights * self.assign_halves(concept)
            for rows in (comparison.concept, comparison.negatives):
                error_weights[rows] -= error_weights[rows].mean()
            yield error_weights
        for name in averaged_sets:
            yield np.bincount(self.spans[name], minlength=row_count) / len(self.spans[name])

    @cached_property
    def _row_sums(self) -> tuple[Array, dict[SetName, Array]]:
        """Each concept's shift and then its error, and the means, from one pass over the layer."""
        names = dict.fromkeys([POOL, *map(self.get_negatives_name, self.concepts)])
        sums = self._compute_weighted_sums(self._iterate_weights(names))
        concept_sums, means = np.split(sums, [2 * len(self.concepts)])
        return concept_sums, dict(zip(names, means, strict=True))

    @cached_property
    def shifts(self) -> dict[str, Array]:
        """Each concept's mean row minus that of its negatives."""
        return dict(zip(self.concepts, self._row_sums[0][0::2], strict=True))

    @cached_property
    def shift_errors(self) -> dict[str, Array]:
        """The change in each concept's shift if it is estimated from the first half alone."""
        return dict(zip(self.concepts, self._row_sums[0][1::2], strict=True))

    @property
    def means(self) -> dict[SetName, Array]:
        """The mean row of the pool and of each set of negatives."""
        return self._row_sums[1]

    def project_rows(self, stack: RowStack, vectors: Array) -> Array:
        """Return the inner products (rows, vectors) of the centered `stack` with `vectors`."""
        return scan_products(stack, [vectors], self._dtype, with_gram=False).products[:, :-1].T

    def project_sets(
        self, concepts: Sequence[str], vectors: Array, include_pool: bool = False
    ) -> dict[SetName, Array]:
        """Like `project_rows`, for `concepts` and their negatives only, with a common center."""
        names = [self.get_negatives_name(concept) for concept in concepts]
        names += [("concept", concept) for concept in concepts]
        names = list(dict.fromkeys([*names, POOL] if include_pool else names))
        if len(names) == len(self.spans):
            names, stack = list(self.spans), self.stack
        else:
            sets = {metadata.set_name: (metadata, rows) for metadata, rows in self.sets}
            stack = stack_activations(sets[name] for name in names)
        products = np.split(self.project_rows(stack, vectors), stack.block_starts[1:])
        return dict(zip(names, products, strict=False))
