"""Measuring one model: the steps and overlaps at every layer, the gaps and the transplants."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from cavcore.analyses.effects.gaps import describe_design, measure_gaps
from cavcore.analyses.effects.pairs import check_pairs
from cavcore.analyses.effects.records import (
    Overlap,
    RelativeStepEffect,
    StepEffect,
)
from cavcore.analyses.effects.steps import (
    Step,
    StepMeasurement,
    estimate_first_order_steps,
    estimate_relative_steps,
)
from cavcore.analyses.effects.transplants import TransplantMeasurement
from cavcore.concepts.interventions import InterventionRunner
from cavcore.concepts.layer import POOL, LayerRows
from cavcore.concepts.sampling_units import SamplingUnits
from cavcore.config.inputs import Setup
from cavcore.config.options import Effects
from cavcore.extraction.extractor import Extractor
from cavcore.extraction.metadata import SetName
from cavcore.stats.effects import compute_robust_scale
from cavcore.utils.arrays import Array, safe_divide
from cavcore.utils.tables import PartialResult, Record
from cavcore.utils.threads import make_slices

_MAX_NEIGHBOR_COUNT = 50
_MIN_ALIKE_SHARE = 0.95  # of the cosine that two samples of one concept would have
_MIN_RELIABILITY = 0.5
_COLUMN_BLOCK_SIZE = 4096
_NEGLIGIBLE_SHARE = 1 / 20  # of the target's robust standard deviation over the pool


def _compute_overlaps(layer: LayerRows) -> Iterator[Overlap]:
    """Yield the cosines of each concept's shift with the most similar other shifts."""
    names = layer.concepts
    if len(names) < 2:
        return
    shifts = np.array(list(layer.shifts.values()))
    gram = np.zeros((len(names), len(names)))
    for columns in make_slices(layer.stack.width, _COLUMN_BLOCK_SIZE):
        block = shifts[:, columns].astype(float)
        gram += block @ block.T
    noise = [np.einsum("i,i->", error, error, dtype=float) for error in layer.shift_errors.values()]
    squared_norms = gram.diagonal()
    cosines = safe_divide(gram, np.sqrt(np.outer(squared_norms, squared_norms)))
    reliability = 1 - safe_divide(noise, squared_norms, 1.0)
    attenuation = np.sqrt(np.maximum(reliability, _MIN_RELIABILITY))
    are_alike = cosines >= _MIN_ALIKE_SHARE * np.outer(attenuation, attenuation)
    for i, name in enumerate(names):
        order = np.argsort(-np.abs(cosines[i]), kind="stable")
        for j in order[order != i][:_MAX_NEIGHBOR_COUNT]:
            yield Overlap(names[j], cosines[i, j], are_alike[i, j], layer=layer.name, concept=name)


@dataclass(frozen=True)
class Measurement:
    """The effects at `layers`. Without a `runner`, they are first-order steps from gradients."""

    options: Effects
    classes: list[str]
    layers: Sequence[LayerRows]
    units: SamplingUnits
    runner: InterventionRunner | None = None

    def _compute_bounds(self, scales: Array) -> list[float]:
        """Return for each class the magnitude up to which an effect is negligible."""
        if self.options.negligible == "auto":
            return (_NEGLIGIBLE_SHARE * scales).tolist()
        return [self.options.negligible] * len(self.classes)

    def _make_step_records(
        self, layer: LayerRows, depth: int, steps: Mapping[str, Step], scales: Array
    ) -> Iterator[Record]:
        bounds = self._compute_bounds(scales)
        estimates = {StepEffect: {concept: step.estimate for concept, step in steps.items()}}
        if len(steps) > 1:
            estimates[RelativeStepEffect] = estimate_relative_steps(layer, steps)
        for record_class, by_concept in estimates.items():
            for concept, estimate in by_concept.items():
                for values in zip(self.classes, estimate.split_by_class(), bounds, strict=True):
                    yield record_class(*values, depth, layer=layer.name, concept=concept)
        yield from _compute_overlaps(layer)

    def _measure_with_model(self, runner: InterventionRunner) -> Iterator[Record]:
        spans = self.layers[0].spans
        targets = np.concatenate(list(map(runner.get_baseline_targets, spans)))
        scales = compute_robust_scale(targets[spans[POOL]])
        measurement = StepMeasurement(self.options, self.layers, runner, self.units)
        for index, layer in enumerate(self.layers):
            steps = measurement.get_steps(index)
            yield from self._make_step_records(layer, layer.depth, steps, scales)
            yield from measurement.list_top_outputs(index)
        bounds = self._compute_bounds(scales)
        yield from measure_gaps(self.layers, runner, self.units, targets, scales, bounds)
        yield from TransplantMeasurement(
            self.layers[0], runner, self.units, self.options.examples, scales, bounds
        ).measure_concepts()

    def _measure_from_gradients(self) -> Iterator[Record]:
        for index, layer in enumerate(self.layers):
            steps, projections = estimate_first_order_steps(layer, self.classes, self.units)
            scales = compute_robust_scale(projections[layer.spans[POOL]])
            yield from self._make_step_records(layer, index, steps, scales)

    def compute_result(self) -> PartialResult:
        """Return the untested estimates. Raise an `InputError` if given pairs do not match."""
        concepts, runner = self.layers[0].concepts, self.runner
        for concept in concepts:
            check_pairs(self.layers, concept, runner.extractor if runner else None)
        records = self._measure_with_model(runner) if runner else self._measure_from_gradients()
        result = PartialResult(records)
        result.add_records(describe_design(self.layers[0], self.units, name) for name in concepts)
        return result


def measure_effects(
    options: Effects,
    setup: Setup,
    layers: Sequence[LayerRows],
    extractor: Extractor,
    outputs: Mapping[SetName, Array],
) -> PartialResult:
    """Measure one model's effects. `outputs` has its outputs on each set, from extraction."""
    has_model = setup.model.source != "activations"
    runner = InterventionRunner(extractor, outputs) if has_model else None
    classes = [entry.name for entry in setup.classes]
    units = SamplingUnits([layer.sets for layer in layers])
    return Measurement(options, classes, layers, units, runner).compute_result()
