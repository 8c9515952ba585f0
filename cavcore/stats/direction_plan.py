"""The numbers of random examples and runs that make a CAV's direction reproducible."""

import math
from dataclasses import dataclass

import numpy as np

from cavcore.stats.contrast import MAX_DEGENERATE_SHARE, Contrast
from cavcore.utils.arrays import compute_nanmean, safe_divide
from cavcore.utils.tables import Record

# Large draws vary little and cost the most, so they get fewer fits.
_FIT_COUNT_RANGE, _TOTAL_DRAWN_ROW_COUNT = (10, 40), 8000
_SPLIT_COUNT, _RUNS_PER_HALF = 6, 8
_MAX_DRAW_SIZE = 2000
_MIN_COSINE = 0.01


@dataclass(frozen=True)
class DirectionPlan(Record):
    """The settings that reach a cosine between seeds. A count is NaN if none was found."""

    table = "direction_plan"
    cosine_now: float
    cosine_wanted: float
    n_random_needed: int | float
    runs_needed: int | float
    cosine_across_examples: float
    concept_examples_needed: float


def _compute_split_half_odds(contrast: Contrast) -> float:
    """Return (1 - cosine) / cosine between the mean CAVs of two halves of the concept."""
    rng, distinct_rows = contrast.make_rng("halves"), contrast.concept_units.first_rows
    if len(distinct_rows) < 2:
        return math.nan
    cosines = []
    for _ in range(_SPLIT_COUNT):
        draws = rng.choice(contrast.random, (_RUNS_PER_HALF, contrast.n_random))
        fits = (contrast.fit(draws, h) for h in np.array_split(rng.permutation(distinct_rows), 2))
        means = np.array([cavs.compute_mean_weights(unit=True) for cavs in fits])
        gram = contrast.space.project_weights(means) @ means.T
        cosines.append(safe_divide(gram[0, 1], np.sqrt(np.abs(gram[0, 0] * gram[1, 1]))))
    cosine = min(1.0, float(compute_nanmean(np.array(cosines))))
    return (1 - cosine) / cosine if cosine > _MIN_COSINE else math.nan


def compute_direction_plan(contrast: Contrast, cosine: float) -> DirectionPlan:
    """Return settings at which two seeds give directions with an expected `cosine` between them.

    `n_random` is doubled and measured, not extrapolated, since the 1/N law holds only for large N,
    and for the hinge never. Averaging the unit CAVs of several runs removes the remaining variance.
    The variance between samples of the concept falls only with more concept examples.
    """
    max_draw_size = max(contrast.n_random, min(_MAX_DRAW_SIZE, len(contrast.random)))
    candidates, n_random, cosine_now = [], contrast.n_random, math.nan
    while True:
        fit_count = np.clip(_TOTAL_DRAWN_ROW_COUNT // n_random, *_FIT_COUNT_RANGE)
        cavs = contrast.fit_draws(n_random, fit_count, "direction plan")
        mean_cosine = 1 - cavs.variance(unit=True)  # between two unit CAVs
        if n_random == contrast.n_random:
            cosine_now = mean_cosine
        if cavs.degenerate.mean() > MAX_DEGENERATE_SHARE:
            break
        if mean_cosine > 0:
            odds = (1 - mean_cosine) / mean_cosine * cosine / (1 - cosine)
            candidates.append((max(1, math.ceil(odds / np.mean(~cavs.degenerate))), n_random))
        if mean_cosine >= cosine or n_random >= max_draw_size:
            break
        n_random = min(2 * n_random, max_draw_size)
    run_count, draw_size = min(candidates, default=(math.nan, math.nan))
    # The odds are inversely proportional to the example count, which is twice that of a half.
    odds = _compute_split_half_odds(contrast) / 2
    growth = max(1.0, odds * cosine / (1 - cosine)) if odds >= 0 else math.nan
    example_count = float(np.ceil(len(contrast.concept) * growth))
    return DirectionPlan(cosine_now, cosine, draw_size, run_count, 1 / (1 + odds), example_count)
