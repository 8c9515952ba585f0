"""The classification problem of one concept against random examples, and its CAV fits."""

from collections import Counter
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from cavcore.cav.cavs import Cavs
from cavcore.cav.fit import draw_random_sets
from cavcore.cav.fit_config import FitConfig
from cavcore.linalg.spaces import Space
from cavcore.stats.records import FitCounts
from cavcore.stats.units import GroupedRows
from cavcore.utils.arrays import Array, make_rng

MAX_DEGENERATE_SHARE = 0.5  # of a batch of fits; above it, their statistics are not used
_MIN_DISCRETE_SHARE = 0.1  # the share of repeated rows from which a pool counts as discrete
_TRIAL_RUN_COUNT = 20  # the same for all analyses, so that scores and exported CAVs agree


def count_fits(cavs: Cavs) -> FitCounts:
    """Count the fits in `cavs`, and those that are degenerate."""
    return FitCounts(len(cavs), int(cavs.degenerate.sum()))


@dataclass(frozen=True)
class Contrast:
    """A concept, the pool that its negatives are drawn from, and the settings of the fits."""

    space: Space
    concept: Array  # row indices of the space
    pool: Array
    fit_config: FitConfig
    n_random: int
    runs: int
    unit_labels: Array  # the sampling unit of each row of the space
    has_dedicated_negatives: bool = False  # `pool` is the concept's set of negatives
    may_balance: bool = False  # `class_weight` is auto

    @cached_property
    def are_equal_rows_duplicates(self) -> bool:
        """Whether a concept row that equals a pool row is the same example.

        In a pool whose rows often repeat, they may be equal by chance.
        """
        duplicates = self.space.duplicates[self.pool]
        return bool(np.mean(np.bincount(duplicates)[duplicates] > 1) < _MIN_DISCRETE_SHARE)

    @cached_property
    def random(self) -> Array:
        """The pool without one duplicate of each concept example: a table's pool contains them."""
        is_kept = np.ones(len(self.pool), bool)
        if not self.has_dedicated_negatives and self.are_equal_rows_duplicates:
            pool, concept = self.space.duplicates[self.pool], self.space.duplicates[self.concept]
            unmatched_counts = Counter(concept.tolist())
            for index in np.flatnonzero(np.isin(pool, concept, kind="table")):
                is_kept[index] = unmatched_counts[pool[index]] <= 0
                unmatched_counts[pool[index]] -= 1
        return self.pool[is_kept].astype(np.int32)

    @cached_property
    def concept_units(self) -> GroupedRows:
        """The rows of `concept`, grouped by sampling unit."""
        return GroupedRows.from_labels(self.concept, self.unit_labels[self.concept])

    @cached_property
    def random_units(self) -> GroupedRows:
        """The rows of `random`, grouped by sampling unit."""
        return GroupedRows.from_labels(self.random, self.unit_labels[self.random])

    def make_rng(self, *purpose: object) -> np.random.Generator:
        """Return the random stream of the fits' seed and of `purpose`."""
        return make_rng(self.fit_config.seed, *purpose)

    @cached_property
    def _restricted_space(self) -> Space:
        return self.space.restrict_to_rows(np.concatenate([self.pool, self.concept]))

    def fit(self, negatives: Array, positives: Array | None = None) -> Cavs:
        """Fit one CAV for each row of indices in `negatives`, by default against the concept."""
        positives = self.concept if positives is None else positives
        return Cavs(self._restricted_space, positives, negatives, self.fit_config)

    def fit_draws(self, n_random: int, count: int, purpose: str) -> Cavs:
        """Fit `count` CAVs, each against `n_random` rows drawn with replacement."""
        return self.fit(self.make_rng(purpose, n_random).choice(self.random, (count, n_random)))

    def balance_if_degenerate(self, n_random: int | None) -> "Contrast":
        """Balance the class weights, if allowed, where the hinge gives zero CAVs without that.

        The trial CAVs are fitted to draws of `n_random` rows, or with None to the whole pool.
        """
        config = self.fit_config
        if not self.may_balance or config.balanced or config.method_name != "hinge":
            return self
        if n_random is None:
            cavs = self.fit(self.random[None])
        else:
            cavs = replace(self, n_random=n_random, runs=_TRIAL_RUN_COUNT).cavs
        if not cavs.degenerate.any():
            return self
        return replace(self, fit_config=replace(config, balanced=True))

    @cached_property
    def cavs(self) -> Cavs:
        """The `runs` CAVs whose mean score is reported."""
        draws = draw_random_sets(len(self.random), self.n_random, self.runs, self.fit_config.seed)
        return self.fit(self.random[draws])
