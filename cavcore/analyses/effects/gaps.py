"""Gaps: the difference in each class's target between a concept's examples and its negatives."""

from collections.abc import Iterator, Sequence

import numpy as np

from cavcore.analyses.effects.adjusted_gaps import AdjustedMeasurement
from cavcore.analyses.effects.pair_changes import make_pair_changes
from cavcore.analyses.effects.pairs import PairAssessment
from cavcore.analyses.effects.records import (
    AdjustedInfluence,
    AdjustmentSummary,
    ConceptDesign,
    GapEffect,
    ObservedGapEffect,
    PairChanges,
    PairSummary,
    TargetValues,
)
from cavcore.concepts.interventions import InterventionRunner
from cavcore.concepts.layer import LayerRows
from cavcore.concepts.sampling_units import SamplingUnits
from cavcore.datasets.example_set import Pairs
from cavcore.stats.effects import Comparison
from cavcore.stats.units import count_units
from cavcore.utils.arrays import Array
from cavcore.utils.tables import Record


def describe_design(layer: LayerRows, units: SamplingUnits, concept: str) -> ConceptDesign:
    """Return how `concept` is compared with its negatives."""
    metadata = layer.metadata["concept", concept]
    comparison, design = layer.make_comparison(concept), metadata.design
    return ConceptDesign(
        concept=concept,
        examples=design.sampled_rows
        or min(metadata.examples, design.matching_rows or metadata.examples),
        independent_examples=count_units(units.get_labels(metadata.set_name)),
        evidence=design.evidence,
        columns=design.columns,
        related_columns=design.related_columns,
        concept_range=[comparison.concept[0], comparison.concept[-1] + 1],
        negatives_range=[comparison.negatives[0], comparison.negatives[-1] + 1],
    )


def _record_changes(concept: str, classes: list[str], pairs: Pairs, changes: Array) -> PairChanges:
    """Record `changes` under the side of `pairs` that the user supplied."""
    examples, negatives = pairs
    originals = negatives if examples.design.is_derived else examples
    return make_pair_changes(concept, classes, originals, changes)


def measure_gaps(
    layers: Sequence[LayerRows],
    runner: InterventionRunner,
    units: SamplingUnits,
    targets: Array,
    scales: Array,
    bounds: list[float],
) -> Iterator[Record]:
    """Yield the gaps in `targets` (rows, classes), whose standard deviations are `scales`."""
    layer, classes = layers[0], [entry.name for entry in runner.extractor.setup.classes]
    labels = units.stack_labels(layer.spans)
    assessment = PairAssessment(layers, runner, scales, np.array(bounds))
    adjusted_measurement = AdjustedMeasurement(layers, runner, scales, np.array(bounds))
    yield TargetValues(classes, targets, labels)
    for concept in layer.concepts:
        comparison = layer.make_comparison(concept)
        negatives = layer.get_negatives_name(concept)
        examples = runner.extractor.get_examples(("concept", concept))
        outlier_counts, adjustments = [0] * len(classes), [AdjustmentSummary()] * len(classes)
        plain = None  # the plain difference, if the estimates are not it
        if sample := examples.adjustment_sample:
            adjusted = adjusted_measurement.measure_concept(concept, sample)
            estimates, summaries, adjustments, influence, plain = adjusted
            yield AdjustedInfluence(influence, concept=concept)
        elif comparison.paired:
            assessed = assessment.assess_pairs(concept, comparison, targets, labels)
            estimates, summaries = [row.estimate for row in assessed], [r.summary for r in assessed]
            pairs = examples, runner.extractor.get_examples(negatives)
            extracted = pairs, comparison.compute_changes(targets)
            changes = assessment.extended_changes.get(concept, extracted)
            yield _record_changes(concept, classes, *changes)
            if ("observed", concept) in layer.spans:
                comparison = Comparison(layer.spans["observed", concept], layer.spans[negatives])
                plain = comparison.estimate_effect(targets, labels)
        else:
            estimates, outlier_counts = comparison.estimate_without_outliers(targets, labels)
            summaries = [PairSummary()] * len(estimates)
            if any(outlier_counts):
                plain = comparison.estimate_effect(targets, labels)
        shares = runner.compute_class_shares(("concept", concept))
        negatives_shares = runner.compute_class_shares(negatives)
        for k, target in enumerate(runner.targets.class_targets):
            yield GapEffect(
                concept=concept,
                class_name=classes[k],
                estimate=estimates[k],
                bound=bounds[k],
                outliers=outlier_counts[k],
                pairs=summaries[k],
                class_share=shares[k],
                negatives_class_share=negatives_shares[k],
                units=target.units,
                task=target.task,
                label=target.label,
                adjustment=adjustments[k],
            )
        if plain is not None:
            for values in zip(classes, plain.split_by_class(), bounds, strict=True):
                yield ObservedGapEffect(*values, concept=concept)
