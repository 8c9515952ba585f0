"""Selecting an eraser for a pooled layer by measuring candidates on the study's examples.

Pooled rows do not show how single positions differ. Their eraser is exact if the model pools the
layer in the same way. Otherwise it can leave most of the effect, enlarge it or reverse it.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from cavcore.concepts.erasure import MAX_RESIDUAL_SHARE, fit_position_eraser
from cavcore.concepts.layer import LayerRows
from cavcore.concepts.shift import Erasure, Shift
from cavcore.concepts.shift_estimation import ShiftEstimator
from cavcore.datasets.example_set import Examples
from cavcore.extraction.extractor import Extractor
from cavcore.extraction.metadata import SetName
from cavcore.extraction.network import ForwardOptions
from cavcore.extraction.pooling import fit_mask, reshape_to_grid
from cavcore.extraction.runner import ForwardBatch, ModelRunner
from cavcore.utils.arrays import Array, make_rng, safe_divide

# Limits on the sample of each set.
_MAX_VALUE_COUNT, _MIN_EXAMPLE_COUNT, _MAX_EXAMPLE_COUNT = 1 << 25, 8, 256
_NEGLIGIBLE_SHARE = 0.02  # relative to the standard deviation of the negatives' targets
_MARGIN_IN_STANDARD_ERRORS = 2
# Takes an erasure, a batch of the layer's output and its mask, and returns the erased batch.
ApplyErasure = Callable[[Erasure, Array, Array | None], Array]


class MeasuredErasure(NamedTuple):
    """An erasure, with the share of the concept's effect on the classes that it leaves."""

    erasure: Erasure
    residual_share: float
    is_sufficient: bool


class _Sample:
    """Examples of one set, with the layer's unpooled output and the targets (examples, classes)."""

    def __init__(self, runner: ModelRunner, examples: Examples, layer_index: int) -> None:
        self._runner, self._examples, self._layers = runner, examples, [layer_index]
        batches = runner.read_batches(examples, self._layers, None, include_outputs=True)
        self._batches = {int(batch.indices[0]): batch for batch in batches}
        self._classes = runner.targets.get_effect_targets()
        self.targets = np.empty((len(examples), len(self._classes.class_targets)))
        for batch in self._batches.values():
            assert batch.outputs is not None
            self.targets[batch.indices] = self._classes.compute_values_from_stored(batch.outputs)

    def get_shapes(self) -> set[tuple[int, ...]]:
        """Return the distinct shapes of the layer's output for one example."""
        return {batch.values[0].shape[1:] for batch in self._batches.values()}

    def get_grids(self, channel_axis: int | None) -> list[Array]:
        """Return each example's activations (positions, channels), without padding."""
        grids: dict[int, Array] = {}
        for batch in self._batches.values():
            grid = reshape_to_grid(batch.values[0], channel_axis)
            mask = fit_mask(batch.masks[0], *grid.shape[:2])
            grids |= {index: grid[k][mask[k]] for k, index in enumerate(batch.indices)}
        return [grids[index] for index in sorted(grids)]

    def measure_targets(self, erasure: Erasure, apply_erasure: ApplyErasure) -> Array:
        """Return the targets (examples, classes) with `erasure` applied at the layer."""

        def measure_batch(batch: ForwardBatch) -> tuple[Array, Array]:
            stored, count = self._batches[int(batch.indices[0])], len(batch.indices)
            (values,), (mask,) = stored.values, stored.masks
            change = apply_erasure(erasure, values, mask) - values
            # The runner may pad a batch with copies of its examples.
            padded_change = change[np.arange(batch.result.shapes[0][0]) % count]
            outputs = batch.result.forward_with_shift(0, padded_change)[:count]
            return batch.indices, self._classes.compute_values(outputs)

        targets, options = np.empty_like(self.targets), ForwardOptions(needs_shifts=True)
        batches = self._runner.map_batches(self._examples, self._layers, measure_batch, options)
        for indices, batch_targets in batches:
            targets[indices] = batch_targets
        return targets


def _generate_candidates(
    pooled: Erasure, concept: _Sample, negatives: _Sample
) -> Iterator[Erasure]:
    """Yield `pooled`, an eraser that all positions share, and one for each position.

    The last exists only if all examples have the same shape and no padding.
    """
    yield pooled
    shift, pooler, axis = pooled.shift, pooled.shift.pooler, pooled.shift.pooler.channel_axis
    concept_grids, negative_grids = concept.get_grids(axis), negatives.get_grids(axis)

    # Each position counts as an example with a single position.
    vector, origin, eraser = fit_position_eraser(
        np.concatenate(concept_grids)[:, None],
        np.concatenate(negative_grids)[:, None],
        shift.vector,
    )
    yield Erasure(Shift(vector[0], origin[0], replace(pooler, pooling="mean"), shift.site), eraser)

    shape, *other_shapes = concept.get_shapes() | negatives.get_shapes()
    if other_shapes or any(g.size != math.prod(shape) for g in concept_grids + negative_grids):
        return
    vector, origin, eraser = fit_position_eraser(
        np.stack(concept_grids), np.stack(negative_grids), shift.vector
    )
    assert axis is not None  # a pooled layer has a channel axis
    channels_last = *np.delete(shape, axis), -1
    vector, origin = (np.moveaxis(np.reshape(g, channels_last), -1, axis) for g in (vector, origin))
    flat_pooler = replace(pooler, pooling="flatten", shape=shape)
    yield Erasure(Shift(vector, origin, flat_pooler, shift.site), eraser)


def _compute_gap(concept: Array, negatives: Array, is_paired: bool) -> tuple[float, float]:
    """Return the norms, over the classes, of the targets' mean difference and standard error."""
    samples = [concept - negatives] if is_paired else [concept, negatives]
    variance = sum(values.var(axis=0).sum() / len(values) for values in samples)
    return float(np.linalg.norm(concept.mean(axis=0) - negatives.mean(axis=0))), math.sqrt(variance)


def select_erasure(
    extractor: Extractor,
    layer_index: int,
    rows: LayerRows,
    concept: str,
    apply_erasure: ApplyErasure,
) -> MeasuredErasure:
    """Return the first candidate that removes enough of the concept's effect, or else the best.

    `rows` are the pooled activations of the extractor's layer at `layer_index`.
    """
    runner, estimator = extractor.get_runner(), ShiftEstimator(rows)
    count = _MAX_VALUE_COUNT // math.prod(runner.layouts[layer_index].shape)
    count = min(max(count, _MIN_EXAMPLE_COUNT), _MAX_EXAMPLE_COUNT)

    def read_sample(name: SetName) -> _Sample:
        examples = extractor.get_examples(name)
        indices = make_rng(0, "erasure").permutation(len(examples))[:count]  # keeps pairs aligned
        return _Sample(runner, examples[np.sort(indices)], layer_index)

    positives = read_sample(("concept", concept))
    negatives = read_sample(rows.get_negatives_name(concept))
    is_paired = rows.make_comparison(concept).paired
    gap, gap_error = _compute_gap(positives.targets, negatives.targets, is_paired)
    target_scale = float(np.linalg.norm(negatives.targets.std(axis=0)))
    tolerance = max(MAX_RESIDUAL_SHARE * gap, _NEGLIGIBLE_SHARE * target_scale)

    pooled = Erasure(estimator.get_shift(concept), estimator.get_eraser(concept))
    measured = []
    for erasure in _generate_candidates(pooled, positives, negatives):
        targets = [side.measure_targets(erasure, apply_erasure) for side in (positives, negatives)]
        residual, residual_error = _compute_gap(targets[0], targets[1], is_paired)
        share = float(safe_divide(residual, gap, math.inf))
        if residual <= tolerance:
            return MeasuredErasure(erasure, share, True)
        # Sampling error raises the tolerance, but to at most half of a gap that exceeds the margin.
        margin = _MARGIN_IN_STANDARD_ERRORS * min(residual_error, gap_error)
        is_sufficient = residual <= max(margin, min(tolerance + margin, gap / 2))
        measured.append(MeasuredErasure(erasure, share, is_sufficient))
    return min(measured, key=lambda entry: (not entry.is_sufficient, entry.residual_share))
