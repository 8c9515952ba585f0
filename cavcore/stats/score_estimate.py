"""Estimated TCAV scores, their confidence intervals, and the sample sizes that narrow them."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np
from scipy.special import stdtrit

from cavcore.config.defaults import WEAK_AUC_THRESHOLD
from cavcore.stats.records import FitCounts
from cavcore.stats.verdicts import UPPER_QUANTILE
from cavcore.utils.arrays import Array, safe_divide

SOURCES = ("runs", "pool_examples", "concept_examples", "class_examples")
_RUNS, _POOL, _CONCEPT, _CLASS = range(len(SOURCES))
_MAX_RUN_COUNT = 1000
_GROWTH_FACTOR = 1.1
_EXAMPLES_MARGIN_SHARE = 0.9  # more runs achieve the remainder of the margin
# Of one example's score. At 0, any variance would give the widest interval, at any sample size.
_MIN_BERNOULLI_VARIANCE = 1e-3


@dataclass(frozen=True)
class CountPlan:
    """For each score, the count of each of `SOURCES` that reaches a margin; NaN if none does."""

    advice: Array
    runs_needed: Array
    pool_examples_needed: Array
    concept_examples_needed: Array
    class_examples_needed: Array


@dataclass(frozen=True)
class Uncertainty:
    """Scores, to whose variance each of `SOURCES` adds `variance_per_item / counts`."""

    score: Array  # (scores,)
    resampled_score: Array  # (scores,): the mean over bootstrap samples of the concept
    counts: Array  # (scores, sources)
    variance_per_item: Array  # (scores, sources)
    unit_sizes: Array  # (scores, sources): each count over its effective sample size

    @classmethod
    def from_parts(cls, parts: Sequence["Uncertainty"]) -> "Uncertainty":
        """Concatenate the scores of `parts`."""
        return cls(*map(np.concatenate, zip(*(vars(part).values() for part in parts), strict=True)))

    def __getitem__(self, indices: Array) -> "Uncertainty":
        return Uncertainty(*(values[indices] for values in vars(self).values()))

    @property
    def variances(self) -> Array:
        """The variance (scores, sources) that each source adds."""
        return self.variance_per_item / self.counts

    @property
    def shares(self) -> Array:
        """Each source's share (scores, sources) of the total variance."""
        return safe_divide(self.variances, self.variances.sum(axis=1, keepdims=True))

    def compute_interval(self) -> tuple[Array, Array]:
        """Return Wilson's 95% interval at the sample size that would give the total variance.

        It lies inside [0, 1], is skewed away from 0 and 1, and has a positive width there.
        """
        score = self.score
        proportion = (score + self.resampled_score) / 2  # it is 0 or 1 only if both are
        item_variance = np.fmax(proportion * (1 - proportion), _MIN_BERNOULLI_VARIANCE)
        sample_size = safe_divide(item_variance, self.variances.sum(axis=1), np.inf)
        units = self.counts / self.unit_sizes
        degrees, inverse = np.unique(np.maximum(1, units[:, _CONCEPT] - 1), return_inverse=True)
        critical = stdtrit(degrees, UPPER_QUANTILE)[inverse]
        weight = critical**2 / np.clip(sample_size, 1, units[:, _CLASS])
        center = (score + weight / 2) / (1 + weight)
        radius = np.sqrt(weight * score * (1 - score) + weight**2 / 4) / (1 + weight)
        return np.clip(center - radius, 0, score), np.clip(center + radius, score, 1)

    @property
    def margin(self) -> Array:
        """Half the width of each interval."""
        low, high = self.compute_interval()
        return (high - low) / 2

    def _exclude_sources(self, *sources: int) -> "Uncertainty":
        """Return a copy in which `sources` add no variance. It shares the array `counts`."""
        is_kept = ~np.isin(np.arange(len(SOURCES)), sources)
        return replace(self, variance_per_item=self.variance_per_item * is_kept)

    def _increase_counts(
        self, indices: Array, margin: float, select_source: "Callable[[Uncertainty], Array | int]"
    ) -> None:
        """Increase `counts` in place until the scores at `indices` reach `margin`."""
        while len(indices := indices[self[indices].margin > margin]):
            sources = select_source(self[indices])
            self.counts[indices, sources] = np.ceil(_GROWTH_FACTOR * self.counts[indices, sources])

    def _find_limiting_sources(self) -> Array:
        # Even without any variance, the number of class examples bounds Wilson's interval.
        is_at_minimum = self.margin <= self._exclude_sources(_POOL, _CONCEPT, _CLASS).margin
        return np.where(is_at_minimum, _CLASS, self.variances.argmax(axis=1))

    def plan_counts(self, margin: float, best_auc: Array | float = 1.0) -> CountPlan:
        """Return counts that bring the interval within ±`margin`, preferring runs to examples.

        `best_auc` is the concept's highest AUC at any layer. If it is low, no counts are planned.
        """
        is_infeasible = np.isnan(self.score) | (best_auc < WEAK_AUC_THRESHOLD)
        indices = np.flatnonzero(~is_infeasible)
        planned = replace(self, counts=self.counts.astype(float))
        with_max_runs = replace(self, counts=np.maximum(self.counts, [_MAX_RUN_COUNT, 0, 0, 0]))
        planned._exclude_sources(_RUNS)._increase_counts(
            indices[with_max_runs[indices].margin > margin],
            _EXAMPLES_MARGIN_SHARE * margin,
            Uncertainty._find_limiting_sources,
        )
        planned._increase_counts(indices, margin, lambda _: _RUNS)
        growth = planned.counts / self.counts
        messages = np.array([f"collect more {source.replace('_', ' ')}" for source in SOURCES[1:]])
        needs_examples, needs_runs = growth[:, 1:].max(axis=1) > 1, growth[:, _RUNS] > 1
        examples_advice = messages[growth[:, 1:].argmax(axis=1)]
        advice = np.select(
            [np.isnan(self.score), is_infeasible, needs_examples, needs_runs],
            ["no score", "no layer encodes the concept", examples_advice, "more runs"],
            "precise enough",
        )
        # An array of objects holds both integers and NaN.
        counts = np.asarray(np.frompyfunc(int, 1, 1)(planned.counts))
        counts[is_infeasible] = math.nan
        return CountPlan(advice, *counts.T)


@dataclass(frozen=True)
class MeanScore:
    """A concept's mean TCAV score with its interval, and its mean alignment, for each class."""

    tcav: Array
    tcav_low: Array
    tcav_high: Array
    alignment: Array


@dataclass(frozen=True)
class ScoreDiagnostics:
    """The classic t-test of each class, the held-out AUC, and the quality of the fits."""

    t_test_p: Array
    auc: float
    fit_counts: FitCounts
    uncertified_fits: int
    degenerate_random_share: float
