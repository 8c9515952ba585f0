"""Measuring the concepts that are adjusted for covariates, on samples larger than their sets."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from cavcore.analyses.effects.additional_examples import (
    ExampleOutputs,
    find_sampling_units,
    run_examples,
)
from cavcore.analyses.effects.pairs import add_unseen_margin
from cavcore.analyses.effects.records import AdjustmentSummary, PairSummary
from cavcore.concepts.interventions import InterventionRunner
from cavcore.concepts.layer import LayerRows
from cavcore.datasets.example_set import Examples
from cavcore.extraction.metadata import SetName
from cavcore.stats.adjustment import Influence, adjust_effect
from cavcore.stats.effects import Comparison, Estimate
from cavcore.stats.records import EffectEstimate
from cavcore.stats.units import count_units, join_labels
from cavcore.utils.arrays import Array

if TYPE_CHECKING:
    from cavcore.datasets.adjustment import AdjustmentSample


class AdjustedGap(NamedTuple):
    """A concept's adjusted effect on each class, and its plain difference of means."""

    estimates: list[EffectEstimate]
    summaries: list[PairSummary]
    adjustments: list[AdjustmentSummary]
    influence: Influence
    plain: Estimate


@dataclass(frozen=True)
class AdjustedMeasurement:
    """Estimates adjusted effects. Each table row runs once, however many concepts sample it."""

    layers: Sequence[LayerRows]
    runner: InterventionRunner
    scales: Array  # the standard deviation of each class's target over the pool
    bounds: Array  # for each class, the magnitude up to which an effect is negligible
    # By source and row index: the targets, and then the sketch at each layer.
    _cache: dict[tuple[str, int], tuple[Array, ...]] = field(default_factory=dict)

    def _get_outputs(self, name: SetName, examples: Examples, source: str) -> ExampleOutputs:
        keys = [(source, row) for row in examples.source_indices.tolist()]
        if missing := [index for index, key in enumerate(keys) if key not in self._cache]:
            outputs = run_examples(self.runner, self.layers, name, examples[missing])
            rows = zip(outputs.targets, *outputs.sketches, strict=True)
            self._cache.update(zip((keys[index] for index in missing), rows, strict=True))
        targets, *sketches = map(np.array, zip(*(self._cache[key] for key in keys), strict=True))
        return ExampleOutputs(targets, sketches)

    def _run_sample(self, concept: str, sample: "AdjustmentSample") -> tuple[Array, Array]:
        """Return the targets of the sample's rows, and their sampling units across both sides."""
        names: list[SetName] = [("concept", concept), ("negatives", concept)]
        outputs = list(map(self._get_outputs, names, sample.sides, sample.sources))
        units = find_sampling_units(self.layers, names, sample.sides, outputs)
        labels = units.stack_labels(names) + len(sample.sides[0]) * ~sample.has_concept
        targets = np.concatenate([side.targets for side in outputs])
        return targets, join_labels(labels, sample.groups)

    def measure_concept(self, concept: str, sample: "AdjustmentSample") -> AdjustedGap:
        """Run the model on `sample`, and estimate the effects of `concept`."""
        targets, labels = self._run_sample(concept, sample)
        overlap, overlap_share = sample.find_overlap()
        influence, robustness_values, effective_count = adjust_effect(
            overlap, targets[overlap.indices], labels[overlap.indices]
        )
        unit_count = count_units(influence.unit_labels[: influence.concept_count])
        estimates, summaries = influence.estimate_effect().split_by_class(), []
        for k, estimate in enumerate(estimates):
            # Without pairs, only the mean can be shown to be negligible.
            if is_small := bool(abs(estimate.effect) <= self.bounds[k]):
                estimates[k] = add_unseen_margin(estimate, effective_count, float(self.scales[k]))
            may_be_negligible = is_small and bool(self.bounds[k] > 0)
            summaries.append(
                PairSummary(unit_count, effective_count, may_be_negligible=may_be_negligible)
            )
        columns = "; ".join(covariate.name for covariate in sample.covariates)
        adjustments = [
            AdjustmentSummary(columns, overlap_share, value) for value in robustness_values.tolist()
        ]
        masks = sample.has_concept, ~sample.has_concept
        concept_rows, negative_rows = (np.flatnonzero(sample.is_random & mask) for mask in masks)
        plain = Comparison(concept_rows, negative_rows).estimate_effect(targets, labels)
        return AdjustedGap(estimates, summaries, adjustments, influence, plain)
