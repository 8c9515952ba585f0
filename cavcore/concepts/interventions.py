"""Measuring how the class targets change when a shift is added to a layer's output."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from tqdm import tqdm

from cavcore.extraction.extractor import Extractor
from cavcore.extraction.metadata import SetName
from cavcore.extraction.network import ForwardOptions
from cavcore.extraction.runner import ForwardBatch
from cavcore.utils.arrays import Array
from cavcore.utils.errors import InputError
from cavcore.utils.threads import PROGRESS_BAR_OPTIONS

LayerShift = tuple[int, Array]  # a layer's index, and the vector to add to its pooled rows


class ShiftResponse(NamedTuple):
    """The model's response to each of several shifts, on the same examples."""

    target_changes: Array  # (shifts, examples, classes)
    output_changes: Array  # (shifts, outputs): the mean change in each output of the model
    gradients: list[Array]  # for each layer, (classes, width): the mean gradient without a shift


class InterventionRunner:
    """Runs a study's model with and without shifts.

    `outputs` holds the model's outputs on each set, as extraction stored them.
    """

    def __init__(self, extractor: Extractor, outputs: Mapping[SetName, Array]) -> None:
        self.extractor, self._outputs = extractor, outputs
        self.model_runner = extractor.get_runner()
        self.targets = self.model_runner.targets.get_effect_targets()

    def get_baseline_targets(self, name: SetName) -> Array:
        """Return the targets (examples, classes) of a set without any shift."""
        return self.targets.compute_values_from_stored(self._outputs[name])

    def compute_class_shares(self, name: SetName) -> list[float]:
        """Return, for each class, the share of a set that the model assigns to it."""
        return self.targets.compute_predicted_fractions(self._outputs[name]).tolist()

    def compute_targets(self, batch: Any) -> Array:
        """Return the targets (examples, classes) of a batch of the model's inputs."""
        return self.targets.compute_values(self.model_runner.compute_outputs(batch))

    def _sum_gradients(self, batch: ForwardBatch, class_indices: Sequence[int]) -> list[Array]:
        """Return, for each layer, the pooled gradients (classes, width) summed over the batch."""
        poolers = self.extractor.poolers
        sums = [np.empty((len(class_indices), pooler.width), np.float32) for pooler in poolers]
        for row, class_index in enumerate(class_indices):
            upstream = self.targets.compute_output_gradients(batch.result.outputs, class_index)
            upstream[len(batch.indices) :] = 0  # these rows only pad the batch
            gradients = batch.result.backward(upstream)
            for k, (values, mask) in enumerate(zip(gradients, batch.masks, strict=True)):
                sums[k][row] = poolers[k](values, mask, gradients=True).sum(axis=0, dtype=float)
        return sums

    def _compute_shifted_outputs(self, batch: ForwardBatch, layer: int, shift: Array) -> Array:
        pooler = self.extractor.poolers[layer]
        added = pooler.broadcast_shift(shift, batch.result.shapes[layer], batch.masks[layer])
        outputs = batch.result.forward_with_shift(layer, added)[: len(batch.indices)]
        if not np.isfinite(outputs).all():
            raise InputError(
                f"With a concept's shift added at the layer {pooler.name!r}, the model gives NaN "
                "or infinite values. In `layers`, use a layer whose output may be any real number."
            )
        return outputs

    def _measure_batch(
        self, shifts: Sequence[LayerShift], class_indices: Sequence[int], batch: ForwardBatch
    ) -> tuple[Array, ShiftResponse]:
        """Return the batch's example indices, and its response with sums instead of means."""

        def summarize_outputs(outputs: Array) -> tuple[Array, Array]:
            output_sums = self.targets.compute_ranking_values(outputs).sum(axis=0, dtype=float)
            return self.targets.compute_values(outputs), output_sums

        gradients = self._sum_gradients(batch, class_indices)
        base_targets, base_sums = summarize_outputs(batch.result.outputs[: len(batch.indices)])
        target_changes = np.empty((len(shifts), *base_targets.shape))
        output_changes = np.empty((len(shifts), len(base_sums)))
        for k, (layer, shift) in enumerate(shifts):
            targets, sums = summarize_outputs(self._compute_shifted_outputs(batch, layer, shift))
            # A zero shift gives a change of exactly 0, even if the two passes round differently.
            target_changes[k] = (targets - base_targets) * shift.any()
            output_changes[k] = (sums - base_sums) * shift.any()
        return batch.indices, ShiftResponse(target_changes, output_changes, gradients)

    def measure_shifts(
        self,
        name: SetName,
        example_indices: Array,
        shifts: Sequence[LayerShift],
        class_indices: Sequence[int],
    ) -> ShiftResponse:
        """Add each shift in turn to the selected examples of a set, and return the response.

        Gradients are computed only for `class_indices`. Raise `InputError` if a shifted output or
        a gradient is not finite.
        """
        examples = self.extractor.get_examples(name)[example_indices]
        poolers, count = self.extractor.poolers, len(examples)
        options = ForwardOptions(
            needs_gradients=bool(class_indices),
            needs_shifts=True,
            pooled_channel_axes=[pooler.pooled_channel_axis for pooler in poolers],
            sum_over_batch=[pooler.pooling == "flatten" for pooler in poolers],
        )
        measure = partial(self._measure_batch, shifts, class_indices)
        batches = self.model_runner.map_batches(examples, range(len(poolers)), measure, options)
        target_changes = np.empty((len(shifts), count, len(self.targets.class_targets)))
        output_sums = np.zeros(1)
        gradients = [np.zeros((len(class_indices), pooler.width)) for pooler in poolers]
        with tqdm(total=count, desc="effects", unit=" examples", **PROGRESS_BAR_OPTIONS) as bar:
            for indices, response in batches:
                target_changes[:, indices] = response.target_changes
                output_sums = output_sums + response.output_changes
                for mean, batch_sum in zip(gradients, response.gradients, strict=True):
                    mean += batch_sum / count
                bar.update(len(indices))
        for pooler, mean in zip(poolers, gradients, strict=True):
            if not np.isfinite(mean).all():
                raise InputError(f"The layer {pooler.name!r} has NaN or infinite gradients.")
        return ShiftResponse(target_changes, output_sums / count, gradients)
