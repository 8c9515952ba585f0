"""Bootstrap estimates of the variance that each source of error adds to a mean TCAV score."""

import numpy as np

from cavcore.cav.batch import PADDING_INDEX
from cavcore.stats.class_gradients import ClassGradients
from cavcore.stats.contrast import Contrast
from cavcore.stats.score_estimate import Uncertainty
from cavcore.utils.arrays import Array, compute_nanmean, compute_nanvar, safe_divide

_CONCEPT_RESAMPLE_COUNT, _POOL_RESAMPLE_COUNT, _RUNS_PER_RESAMPLE = 100, 40, 8
_MAX_SCORE_VARIANCE = 0.25  # of any value in [0, 1]


def _decompose_variance(scores: Array) -> tuple[Array, Array]:
    """Return the variance components of `scores` (fits, classes) between and within resamples."""
    groups = scores.reshape(-1, _RUNS_PER_RESAMPLE, scores.shape[1])
    counts = np.sum(~np.isnan(groups[:, :, 0]), axis=1)
    within = np.nan_to_num(compute_nanmean(compute_nanvar(groups, axis=1)))
    if np.count_nonzero(counts) < 2:
        return np.full_like(within, _MAX_SCORE_VARIANCE), within
    variance_of_means = compute_nanvar(compute_nanmean(groups, axis=1))
    return np.maximum(0.0, variance_of_means - within * np.mean(1 / counts[counts > 0])), within


def _resample_concept(contrast: Contrast, rng: np.random.Generator) -> Array:
    """Return row indices (resamples, rows). Units differ in size, so the samples are padded."""
    samples = [contrast.concept_units.resample(rng) for _ in range(_CONCEPT_RESAMPLE_COUNT)]
    padded = np.full((len(samples), max(map(len, samples))), PADDING_INDEX)
    for rows, sample in zip(padded, samples, strict=True):
        rows[: len(sample)] = sample
    return padded


def estimate_uncertainty(contrast: Contrast, classes: ClassGradients) -> Uncertainty:
    """Resample the concept and the pool in turn. The class examples' variance needs no refit."""
    rng, concept, random = contrast.make_rng("interval"), contrast.concept, contrast.random
    positives = _resample_concept(contrast, rng).repeat(_RUNS_PER_RESAMPLE, axis=0)
    concept_cavs = contrast.fit(rng.choice(random, (len(positives), contrast.n_random)), positives)
    pools = (contrast.random_units.resample(rng) for _ in range(_POOL_RESAMPLE_COUNT))
    shape = (_RUNS_PER_RESAMPLE, contrast.n_random)
    pool_cavs = contrast.fit(np.concatenate([rng.choice(pool, shape) for pool in pools]))
    cavs, concept_scores = contrast.cavs, classes.compute_scores(concept_cavs)
    valid_count = int(np.sum(~cavs.degenerate))
    pool_variance, draw_variance = _decompose_variance(classes.compute_scores(pool_cavs))
    # A pool of M examples adds at most N/M of the variance of a draw of N. Any excess is noise.
    pool_unit_count = contrast.random_units.effective_count
    max_pool_variance = draw_variance * contrast.n_random / max(1, pool_unit_count - 1)
    positive_counts = np.sum(cavs.sensitivities(classes.gradients)[~cavs.degenerate] > 0, axis=0)
    variance_per_item = (
        draw_variance * contrast.runs / max(1, valid_count),
        np.minimum(pool_variance, max_pool_variance) * len(random),
        _decompose_variance(concept_scores)[0] * len(concept),
        classes.compute_variances(positive_counts / max(1, valid_count)),
    )
    sizes = len(random), len(concept), classes.sizes
    unit_counts = pool_unit_count, contrast.concept_units.effective_count, classes.effective_counts
    counts = np.column_stack(np.broadcast_arrays(contrast.runs, *sizes))
    return Uncertainty(
        score=safe_divide(classes.compute_sums(positive_counts), valid_count * classes.sizes),
        resampled_score=np.nan_to_num(compute_nanmean(concept_scores), nan=0.5),
        counts=counts,
        variance_per_item=np.column_stack(variance_per_item),
        unit_sizes=counts / np.column_stack(np.broadcast_arrays(contrast.runs, *unit_counts)),
    )
