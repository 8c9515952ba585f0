"""The difference between a concept's examples and its negatives: its error and its outliers."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from cavcore.stats.records import EffectEstimate
from cavcore.stats.units import compute_effective_count, normalize_labels
from cavcore.utils.arrays import Array, compute_nanvar, safe_divide

# In interquartile ranges beyond the quartiles. For normal values they lie 7 and 68 deviations out.
_SCALE_FENCE, _OUTLIER_FENCE = 5, 50
_MEDIAN_FENCE = 300  # in median absolute deviations, for outliers that exceed a quarter
_MAX_OUTLIER_SHARE = 0.01
_TAIL_SHARES = np.array([0.25, 0.05])
_MIN_PAIRS_PER_COVARIATE = 5
_MIN_RESIDUAL_SHARE = 1e-6  # the lower limit of 1 - leverage
# Up to this skewness of an estimate, the t-test holds its level. Few normal values show more.
_SKEWNESS_THRESHOLD, _MAX_CHANCE_SKEWNESS, _CHANCE_SKEWNESS_TIMES_COUNT = 0.15, 0.32, 3.2
# A sample that has missed the tail understates its skewness. Both are set by simulation.
_SAMPLE_SKEWNESS_FACTOR, _MAX_SKEWNESS = 7, 3


def _compute_fences(values: Array, width: float) -> tuple[Array, Array]:
    """Return each column's fences. If its quartiles are equal, wider quantiles replace them."""
    lows, highs = np.split(np.quantile(values, [*_TAIL_SHARES, *1 - _TAIL_SHARES], axis=0), 2)
    level, columns = np.argmax(highs > lows, axis=0), np.arange(values.shape[1])
    low, high = lows[level, columns], highs[level, columns]
    return low - width * (high - low), high + width * (high - low)


def compute_robust_scale(values: Array) -> Array:
    """Return each column's standard deviation without the values that lie far from its bulk."""
    low, high = _compute_fences(values, _SCALE_FENCE)
    deviations = np.abs(values - np.median(values, axis=0))
    median_deviation = np.median(deviations, axis=0)
    is_near_median = (deviations <= _MEDIAN_FENCE * median_deviation) | (median_deviation == 0)
    inside = np.where((low <= values) & (values <= high) & is_near_median, values, np.nan)
    return np.sqrt(np.nan_to_num(compute_nanvar(inside)))


def _find_outliers(negatives: Array, concept: Array) -> Array:
    """Mark the few `negatives` (rows, classes) that lie extremely far from all other values.

    None is marked if the concept has such a value too. So both sides are compared within one range.
    """
    low, high = _compute_fences(negatives, _OUTLIER_FENCE)
    is_outlier = (negatives < low) | (negatives > high)
    are_few = is_outlier.sum(axis=0) <= max(1, _MAX_OUTLIER_SHARE * len(negatives))
    return is_outlier & are_few & ((low <= concept) & (concept <= high)).all(axis=0)


class Variance(NamedTuple):
    """One source's contribution to the variance of an estimate. Arrays have shape (classes,)."""

    values: Array
    degrees_of_freedom: float
    skewness: Array  # of the source's term in the estimate
    tail_slope: Array  # the slope that a larger sample implies; see `Estimate.compute_slopes`

    @classmethod
    def from_values(cls, values: Array, degrees_of_freedom: float) -> "Variance":
        """Return the variance of a symmetric term."""
        return cls(values, degrees_of_freedom, np.zeros(len(values)), np.zeros(len(values)))


def join_variances(parts: Sequence[Variance], order: Array | slice) -> Variance:
    """Concatenate the variances of several groups of classes, and index them with `order`."""
    fields = zip(*((part.values, part.skewness, part.tail_slope) for part in parts), strict=True)
    values, skewness, tail_slope = (np.concatenate(arrays)[order] for arrays in fields)
    return Variance(values, min(part.degrees_of_freedom for part in parts), skewness, tail_slope)


def compute_sum_variance(terms: Array, labels: Array | None = None) -> Variance:
    """Return the cluster-robust variance of the sum of centered `terms` (rows, classes).

    `labels` has each row's sampling unit. The result is unbiased if a unit's rows are equal. Large
    units dominate it, so they set its degrees of freedom.
    """
    sizes = np.ones(len(terms))
    if labels is not None and (labels := normalize_labels(labels)).max() + 1 < len(terms):
        sizes = np.bincount(labels).astype(float)
        unit_sums = np.zeros((len(sizes), terms.shape[1]))
        np.add.at(unit_sums, labels, terms)
        terms = unit_sums
    if len(terms) < 2:
        return Variance.from_values(np.full(terms.shape[1], np.inf), 1)
    shares, squares = sizes / sizes.sum(), np.square(terms)
    values = 1 / (1 - 2 * shares + shares @ shares) @ squares
    degrees_of_freedom = max(1.0, float((sizes @ sizes) ** 2 / np.sum(sizes**4)) - 1)
    skewness = safe_divide(np.einsum("ij,ij->j", squares, terms), squares.sum(axis=0) ** 1.5, 0.0)
    return Variance(values, degrees_of_freedom, skewness, np.zeros(len(values)))


def compute_mean_variance(values: Array, labels: Array | None = None) -> Variance:
    """Return the cluster-robust variance of the mean of `values` (rows, classes)."""
    return compute_sum_variance((values - values.mean(axis=0)) / len(values), labels)


def _compute_two_way_variance(terms: Array, first: Array, second: Array) -> Variance:
    """Return the variance of a sum whose rows have a unit in each of two labelings, as pairs do."""
    first, second = normalize_labels(first), normalize_labels(second)
    intersection = normalize_labels(first * len(terms) + second)
    for coarse, fine in ((first, second), (second, first)):
        if fine.max() == intersection.max():  # the fine units are nested in the coarse ones
            return compute_sum_variance(terms, coarse)
    left, right, shared = (compute_sum_variance(terms, x) for x in (first, second, intersection))
    values = np.max([left.values + right.values - shared.values, left.values, right.values], axis=0)
    return min(left, right, key=lambda part: part.degrees_of_freedom)._replace(values=values)


def _compute_slope(
    skewness: Array, variance: Array, threshold: Array | float, factor: float
) -> Array:
    excess = np.clip(factor * (np.abs(skewness) - threshold), 0, _MAX_SKEWNESS)
    return np.sign(skewness) * excess * np.sqrt(np.nan_to_num(variance, posinf=0.0))


def compute_tail_slope(
    first: Variance, second: Variance, first_count: float, second_count: float
) -> Array:
    """Return the slope of a difference whose smaller side has the tail that the larger one shows.

    Without an effect both have one distribution, whose tail a small sample often misses.
    """
    large = second if second_count > first_count else first
    count_ratio = max(first_count, second_count) / min(first_count, second_count)
    skewness = -large.skewness * (count_ratio**2 - 1) / (1 + count_ratio) ** 1.5
    return _compute_slope(skewness, large.values * (1 + count_ratio), _SKEWNESS_THRESHOLD, 1)


class Estimate(NamedTuple):
    """An effect on each class, with the variance from each independent source of error."""

    values: Array  # (classes,)
    variances: Sequence[Variance]

    def combine_variances(self) -> tuple[Array, Array]:
        """Return the total variance and Satterthwaite's degrees of freedom, for each class."""
        total = sum(part.values for part in self.variances)
        with np.errstate(invalid="ignore"):
            denominator = sum(part.values**2 / part.degrees_of_freedom for part in self.variances)
            degrees_of_freedom = safe_divide(np.square(total), denominator, 1.0)
        return np.asarray(total), np.nan_to_num(degrees_of_freedom, nan=1.0)

    def compute_slopes(self) -> tuple[Array, Array]:
        """Return how fast the variance grows if the true effect is lower, and if it is higher.

        A sample that misses a long tail underestimates both its mean and its variance.
        """
        total, degrees_of_freedom = self.combine_variances()
        with np.errstate(invalid="ignore"):
            third_moment = sum(part.skewness * part.values**1.5 for part in self.variances)
            skewness = np.nan_to_num(safe_divide(third_moment, total**1.5, 0.0))
        chance_skewness = _CHANCE_SKEWNESS_TIMES_COUNT / (degrees_of_freedom + 1)
        threshold = np.clip(chance_skewness, _SKEWNESS_THRESHOLD, _MAX_CHANCE_SKEWNESS)
        sample_slope = _compute_slope(skewness, total, threshold, _SAMPLE_SKEWNESS_FACTOR)
        slopes = np.array([sample_slope, *(part.tail_slope for part in self.variances)])
        return -slopes.min(axis=0, initial=0), slopes.max(axis=0, initial=0)

    def split_by_class(self) -> list[EffectEstimate]:
        """Return the estimate of each class."""
        rows = np.column_stack([self.values, *self.combine_variances(), *self.compute_slopes()])
        return [EffectEstimate(*row) for row in rows.tolist()]


@dataclass(frozen=True)
class Comparison:
    """The mean difference between the rows with the indices `concept` and `negatives`."""

    concept: Array
    negatives: Array
    paired: bool = False
    imbalance: Sequence[Sequence[float]] = ()  # (pairs, features): what matched pairs differ in

    @cached_property
    def _design_matrix(self) -> Array:
        """An intercept, and the covariates that the pairs suffice to estimate."""
        design = np.ones((len(self.concept), 1))
        for column in np.array(self.imbalance, float).reshape(len(design), -1).T:
            extended = np.column_stack([design, column])
            has_enough_pairs = len(design) >= _MIN_PAIRS_PER_COVARIATE * extended.shape[1]
            if has_enough_pairs and np.linalg.matrix_rank(extended) == extended.shape[1]:
                design = extended
        return design

    @cached_property
    def _pseudoinverse(self) -> Array:
        return np.linalg.pinv(self._design_matrix)

    def compute_weights(self, row_count: int) -> Array:
        """Return the weights for which the weighted sum of `row_count` rows is the difference."""
        weights, intercept_weights = np.zeros(row_count), self._pseudoinverse[0]
        weights[self.concept] += intercept_weights
        weights[self.negatives] -= intercept_weights if self.paired else 1 / len(self.negatives)
        return weights

    def compute_changes(self, values: Array) -> Array:
        """Return each pair's difference (pairs, classes), minus what the covariates explain."""
        changes = values[self.concept] - values[self.negatives]
        return changes - self._design_matrix[:, 1:] @ (self._pseudoinverse[1:] @ changes)

    def _estimate_unpaired(self, values: Array, labels: Array) -> Estimate:
        concept, negatives = values[self.concept], values[self.negatives]
        sides = labels[self.concept], labels[self.negatives]
        first, second = map(compute_mean_variance, (concept, -negatives), sides)
        first_count, second_count = map(compute_effective_count, sides)
        tail_slope = compute_tail_slope(first, second, first_count, second_count)
        if second_count > first_count:
            first = first._replace(tail_slope=tail_slope)
        else:
            second = second._replace(tail_slope=tail_slope)
        return Estimate(concept.mean(axis=0) - negatives.mean(axis=0), [first, second])

    def estimate_effect(self, values: Array, labels: Array) -> Estimate:
        """Estimate the difference in `values` (rows, classes), with sampling units in `labels`.

        The variances are that of the concept's examples, and then that of unpaired negatives.
        """
        if not self.paired:
            return self._estimate_unpaired(values, labels)
        changes = self.compute_changes(values)
        effects = self._pseudoinverse[0] @ changes
        leverage = np.einsum("ij,ji->i", self._design_matrix, self._pseudoinverse)
        leverage = leverage - 1 / len(changes)
        scales = self._pseudoinverse[0] / np.sqrt(np.maximum(1 - leverage, _MIN_RESIDUAL_SHARE))
        terms = scales[:, None] * (changes - effects)
        variance = _compute_two_way_variance(terms, labels[self.concept], labels[self.negatives])
        return Estimate(effects, [variance])

    def estimate_without_outliers(
        self, values: Array, labels: Array
    ) -> tuple[list[EffectEstimate], list[int]]:
        """Return each class's estimate, and the number of unpaired negatives that it excludes."""
        estimates = self.estimate_effect(values, labels).split_by_class()
        if self.paired:
            return estimates, [0] * len(estimates)
        is_outlier = _find_outliers(values[self.negatives], values[self.concept])
        for k in np.flatnonzero(is_outlier.any(axis=0)):
            trimmed = replace(self, negatives=self.negatives[~is_outlier[:, k]])
            (estimates[k],) = trimmed.estimate_effect(values[:, [k]], labels).split_by_class()
        return estimates, is_outlier.sum(axis=0).tolist()
