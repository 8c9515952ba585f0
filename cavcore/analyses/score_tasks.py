"""The tasks of the analyses of TCAV scores, which fit the CAVs at one layer."""

from collections.abc import Iterator
from dataclasses import fields
from functools import partial
from itertools import product

import numpy as np

from cavcore.analyses.base import Task
from cavcore.analyses.score_tables import (
    LayerDescription,
    NullStatistics,
    ObservedScores,
    SetDescription,
)
from cavcore.analyses.scores import ScoreAnalysis
from cavcore.concepts.reduced_layer import Against, ReducedLayer
from cavcore.stats.class_gradients import ClassGradients, has_constant_direction
from cavcore.stats.contrast import MAX_DEGENERATE_SHARE
from cavcore.stats.null_distribution import NullDistribution
from cavcore.stats.score_estimate import MeanScore
from cavcore.stats.score_interval import estimate_uncertainty
from cavcore.stats.scoring import compute_diagnostics, compute_observed_statistics
from cavcore.utils.arrays import compute_nanmean
from cavcore.utils.tables import Record
from cavcore.utils.threads import make_slices

_PERMUTATIONS_PER_TASK = 50


def _describe_layer(layer: ReducedLayer) -> Iterator[Record]:
    for metadata in layer.sets:
        columns = metadata.model_dump(include={field.name for field in fields(SetDescription)})
        share = None if metadata.hits is None else metadata.hits / metadata.examples
        yield SetDescription(**columns, predicted_share=share)
    for name, gradients in layer.classes.split_by_class().items():
        yield LayerDescription(
            class_name=name,
            pooling=layer.sets[0].pooling,
            shape="x".join(map(str, layer.shape)),
            width=layer.space.width,
            constant_gradient=has_constant_direction(gradients),
            zero_gradients=int((gradients.norms == 0).sum()),
        )


def _compute_scores(null: NullDistribution, classes: ClassGradients) -> Iterator[Record]:
    contrast, diagnostics = null.contrast, compute_diagnostics(null, classes)
    statistics = compute_observed_statistics(contrast, classes)
    # If most random sets give a zero CAV, any alignment at all would be significant.
    if statistics is None or diagnostics.degenerate_random_share > MAX_DEGENERATE_SHARE:
        statistics = np.empty(0)
    uncertainty = estimate_uncertainty(contrast, classes)
    alignment = compute_nanmean(classes.compute_alignments(contrast.cavs))
    mean = MeanScore(uncertainty.score, *uncertainty.compute_interval(), alignment)
    class_weight = contrast.fit_config.class_weight
    yield ObservedScores(
        classes.names, mean, uncertainty, diagnostics, class_weight, null.key, statistics
    )


def _compute_permutations(
    null: NullDistribution, classes: ClassGradients, permutations: slice
) -> Iterator[Record]:
    statistics = null.compute_statistics(permutations, classes)
    yield NullStatistics(null.key, permutations.start, statistics)


def make_score_tasks(analysis: ScoreAnalysis, layer: ReducedLayer) -> Iterator[Task]:
    """Yield a task for each concept and method, and for each batch of distinct permutations."""
    if not analysis.is_relative:
        yield Task(partial(_describe_layer, layer))
    elif not analysis.permutations or len(layer.concepts) < 2:
        return
    against: Against = "others" if analysis.is_relative else "negatives"
    classes, seen_nulls = layer.classes, set()
    for concept, method in product(layer.concepts if classes else [], analysis.methods):
        contrast = layer.make_contrast(concept, method, analysis, analysis.runs, against)
        null = NullDistribution.from_contrast(contrast, use_union=analysis.is_relative)
        if len(contrast.random) == 0:
            continue  # the other concepts consist of the same examples
        yield Task(partial(_compute_scores, null, classes), concept, method)
        if (method, null.key) not in seen_nulls:
            seen_nulls.add((method, null.key))
            for batch in make_slices(analysis.permutations, _PERMUTATIONS_PER_TASK):
                yield Task(partial(_compute_permutations, null, classes, batch), method=method)
