"""The diagnostics of TCAV scores: the held-out AUC, the classic t-test and the test statistic."""

import math

import numpy as np

from cavcore.stats.class_gradients import ClassGradients
from cavcore.stats.contrast import MAX_DEGENERATE_SHARE, Contrast, count_fits
from cavcore.stats.effects import Estimate, compute_mean_variance
from cavcore.stats.null_distribution import NullDistribution, compute_mean_alignments
from cavcore.stats.score_estimate import ScoreDiagnostics
from cavcore.stats.units import join_labels
from cavcore.stats.verdicts import compute_t_test_p_value
from cavcore.utils.arrays import Array

_FOLD_COUNT = 5
_MAX_TEST_ROW_COUNT = 500


def compute_auc(positives: Array, negatives: Array) -> Array:
    """Return the area under the ROC curve for each fit, from margins of shape (fits, examples)."""
    doubled_ranks = [
        sum(np.searchsorted(reference, margins, side).mean() for side in ("left", "right"))
        for margins, reference in zip(positives, np.sort(negatives), strict=True)
    ]
    return np.array(doubled_ranks) / (2 * negatives.shape[-1])


def compute_held_out_auc(contrast: Contrast) -> float:
    """Cross-validate the AUC, with each sampling unit in one fold. A degenerate fit scores 0.5."""
    rng, labels = contrast.make_rng("auc"), contrast.unit_labels
    concept, random = contrast.concept, contrast.random
    if contrast.are_equal_rows_duplicates:
        rows, labels = np.concatenate([random, concept]), labels.copy()
        labels[rows] = join_labels(labels[rows], contrast.space.duplicates[rows])
    fold_by_unit = np.zeros(contrast.space.row_count, int)
    for rows in (random, concept):
        # Order the units by first occurrence, since row indices depend on the other concepts.
        first = np.sort(np.unique(labels[rows], return_index=True)[1])
        fold_by_unit[labels[rows[first]]] = rng.permutation(len(first)) % _FOLD_COUNT
    aucs: list[float] = []
    for fold in range(_FOLD_COUNT):
        is_test_concept = fold_by_unit[labels[concept]] == fold
        is_test_random = fold_by_unit[labels[random]] == fold
        if any(mask.all() or not mask.any() for mask in (is_test_concept, is_test_random)):
            continue
        shape = (math.ceil(contrast.runs / _FOLD_COUNT), contrast.n_random)
        cavs = contrast.fit(rng.choice(random[~is_test_random], shape), concept[~is_test_concept])
        test_rows = rng.permutation(random[is_test_random])[:_MAX_TEST_ROW_COUNT]
        margins = cavs.compute_margins(concept[is_test_concept]), cavs.compute_margins(test_rows)
        aucs += compute_auc(*margins).tolist()
    return float(np.mean(aucs)) if aucs else np.nan


def compute_welch_p_value(first: Array, second: Array) -> Array:
    """Run Welch's t-test on two sets of scores (fits, classes), without the fits that are NaN."""
    first, second = (scores[~np.isnan(scores[:, 0])] for scores in (first, second))
    if min(len(first), len(second)) < 2:
        return np.full(first.shape[1], np.nan)
    variances = [compute_mean_variance(first), compute_mean_variance(second)]
    estimate = Estimate(first.mean(axis=0) - second.mean(axis=0), variances)
    p_values = compute_t_test_p_value(estimate.values, *estimate.combine_variances())
    are_constant = (np.ptp(first, axis=0) == 0) & (np.ptp(second, axis=0) == 0)
    return np.where(are_constant, first[0] == second[0], p_values)


def compute_observed_statistics(contrast: Contrast, classes: ClassGradients) -> Array | None:
    """Return the permutation test's statistic for each class; None if most fits are degenerate."""
    if contrast.cavs.degenerate.mean() > MAX_DEGENERATE_SHARE:
        return None
    return compute_mean_alignments(contrast.cavs, classes, contrast.runs)[0]


def compute_diagnostics(null: NullDistribution, classes: ClassGradients) -> ScoreDiagnostics:
    """Return the diagnostics of the concept that `null` belongs to."""
    cavs, baseline = null.contrast.cavs, null.fit_baseline()
    return ScoreDiagnostics(
        t_test_p=compute_welch_p_value(*map(classes.compute_scores, (cavs, baseline))),
        auc=compute_held_out_auc(null.contrast),
        fit_counts=count_fits(cavs),
        uncertified_fits=int(np.sum(~cavs.converged)),
        degenerate_random_share=float(baseline.degenerate.mean()),
    )
