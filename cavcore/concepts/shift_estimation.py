"""Estimating each concept's shift, eraser and locator from the activations at a layer."""

from functools import cached_property

import numpy as np

from cavcore.concepts.erasure import Whitener, fit_eraser
from cavcore.concepts.layer import POOL, LayerRows
from cavcore.concepts.shift import Eraser, Locator, Shift, reshape_pooled_rows
from cavcore.extraction.metadata import SetName
from cavcore.extraction.pooling import Pooler
from cavcore.utils.arrays import Array, make_rng, safe_divide

# Limits on the sample of each set.
_MAX_VALUE_COUNT, _MIN_EXAMPLE_COUNT, _MAX_EXAMPLE_COUNT = 1 << 24, 8, 2000


class ShiftEstimator:
    """The shifts, erasers and locators of a layer's concepts, computed on request."""

    def __init__(self, layer: LayerRows) -> None:
        self._layer, self.concepts = layer, layer.concepts
        self._site = layer.metadata[POOL].site
        self._pooler = Pooler.from_metadata(layer.metadata[POOL])

    def _read_sample(self, name: SetName, origin_name: SetName) -> Array:
        """Return a sample (examples, positions, channels) of a set, minus another set's mean."""
        layer, count = self._layer, _MAX_VALUE_COUNT // self._layer.stack.width
        count = min(max(count, _MIN_EXAMPLE_COUNT), _MAX_EXAMPLE_COUNT)
        indices = make_rng(0, "erasure").permutation(layer.spans[name])[:count]
        rows = layer.stack.read_rows(indices) - layer.means[origin_name]
        return reshape_pooled_rows(self._pooler, rows)

    @cached_property
    def _pool_sample(self) -> Array:
        return self._read_sample(POOL, POOL)

    @cached_property
    def _whitener(self) -> Whitener:
        rows = self._pool_sample.reshape(-1, self._pool_sample.shape[-1])
        return Whitener(rows, is_pooled=self._pooler.pooling in ("mean", "max"))

    def get_shift(self, concept: str) -> Shift:
        """Return the mean difference between the concept's examples and its negatives."""
        layer, shape = self._layer, self._pooler.shape
        negatives_mean = layer.means[layer.get_negatives_name(concept)].reshape(shape)
        return Shift(layer.shifts[concept].reshape(shape), negatives_mean, self._pooler, self._site)

    def get_eraser(self, concept: str) -> Eraser:
        """Fit and return the concept's eraser."""
        name = self._layer.get_negatives_name(concept)
        negatives = self._pool_sample if name == POOL else self._read_sample(name, name)
        examples = self._read_sample(("concept", concept), name)
        shift = self.get_shift(concept).vector_grid
        (shift_error,) = reshape_pooled_rows(self._pooler, self._layer.shift_errors[concept])
        return fit_eraser(self._whitener, shift, shift_error, examples, negatives)

    def get_locator(self, concept: str) -> Locator:
        """Fit and return the concept's locator."""
        metadata, negatives_name = self._layer.metadata, self._layer.get_negatives_name(concept)
        concept_mean = np.array(metadata["concept", concept].position_mean)
        if concept_mean.size:
            # The rows of max, cls and last pooling omit most positions, so extraction stored this.
            negatives_mean = np.array(metadata[negatives_name].position_mean)
            weights = direction = concept_mean - negatives_mean
            origin = negatives_mean[None]
        else:
            shift = self.get_shift(concept)
            direction, origin = shift.vector_grid.mean(axis=0), shift.negatives_mean_grid
            # The inverse covariance downweights the directions in which all examples vary.
            weights = self._whitener.transform(direction, power=-2)
        weights = safe_divide(weights, weights @ direction, 0.0).astype(np.float32)
        return Locator(weights, (origin @ weights).astype(np.float32))
