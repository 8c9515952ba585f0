"""Confidence intervals, p-values and verdicts for estimated effects."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TypeVar

import numpy as np
from scipy.special import stdtr, stdtrit  # scipy.stats takes longer to import than most jobs run

from cavcore.stats.records import ClassEffect
from cavcore.utils.arrays import Array, safe_divide

EffectT = TypeVar("EffectT", bound=ClassEffect)

UPPER_QUANTILE = 0.975  # of a two-sided 95% interval
_TIE_TOLERANCE = 1e-9  # relative to the largest statistic


@dataclass(frozen=True)
class EffectTest:
    """An effect with its 95% interval and the result of its test."""

    effect: float
    effect_low: float
    effect_high: float
    p_value: float
    p_adjusted: float
    verdict: str  # "raises", "lowers", "negligible" or "unclear"


def compute_permutation_p_value(observed: Array, null: Array) -> Array:
    """Return the share of all values, `observed` included, at least as far from their mean.

    `null` has one row for each permutation, in the shape of `observed`.
    """
    values = np.concatenate([[observed], null])
    distances = np.abs(values - values.mean(axis=0))
    tolerance = _TIE_TOLERANCE * np.abs(values).max(axis=0)
    return np.mean(distances >= distances[0] - tolerance, axis=0)


def adjust_p_values(p_values: Array) -> Array:
    """Apply the Benjamini-Hochberg correction. A NaN stays NaN but still counts as a test."""
    filled = np.nan_to_num(p_values, nan=1.0)
    descending, adjusted = np.argsort(-filled), np.empty(len(filled))
    rank_shares = np.linspace(1, 0, len(filled), endpoint=False)
    adjusted[descending] = np.minimum.accumulate(filled[descending] / rank_shares)
    return np.where(np.isnan(p_values), np.nan, adjusted)


def compute_t_test_p_value(effect: Array, variance: Array, degrees_of_freedom: Array) -> Array:
    """Return two-sided p-values. With zero variance, they are 1 for a zero effect and else 0."""
    statistic = safe_divide(np.abs(effect), np.sqrt(variance), np.inf)
    return np.where(effect == 0, 1.0, 2 * stdtr(degrees_of_freedom, -statistic))


def _compute_margin(critical: Array, variance: Array, slope: Array) -> Array:
    """Solve margin² = critical² · (variance + slope · margin), as for Wilson's interval."""
    offset = critical**2 * slope / 2
    return offset + np.sqrt(critical**2 * variance + offset**2)


def add_test_results(
    records: Sequence[EffectT], level: float | None
) -> list[tuple[EffectT, EffectTest]]:
    """Pair each record with its test, with a false discovery rate of `level` over all of them."""
    if not records:
        return []
    assert level is not None
    estimates = np.array([list(vars(record.estimate).values()) for record in records])
    effect, variance, degrees_of_freedom, slope_below, slope_above = estimates.T
    bounds = np.array([record.bound for record in records])
    critical = stdtrit(degrees_of_freedom, UPPER_QUANTILE)
    low = effect - _compute_margin(critical, variance, slope_below)
    high = effect + _compute_margin(critical, variance, slope_above)
    null_variance = variance + np.abs(effect) * np.where(effect > 0, slope_below, slope_above)
    p_values = compute_t_test_p_value(effect, null_variance, degrees_of_freedom)
    adjusted = adjust_p_values(p_values)
    is_significant = adjusted <= level
    verdicts = np.select(
        [np.maximum(-low, high) <= bounds, is_significant & (effect > 0), is_significant],
        ["negligible", "raises", "lowers"],
        "unclear",
    )
    columns = (values.tolist() for values in (effect, low, high, p_values, adjusted, verdicts))
    return list(zip(records, map(EffectTest, *columns), strict=True))


def is_mixed(
    verdict: str, largest_change: float, bound: float, is_mean_small: bool = False
) -> bool:
    """Return whether single examples change by more than `bound` while their mean does not.

    That holds for the mean if its `verdict` is "negligible", or "unclear" with `is_mean_small`.
    """
    is_mean_flat = verdict == "negligible" or (verdict == "unclear" and is_mean_small)
    return is_mean_flat and largest_change > bound
