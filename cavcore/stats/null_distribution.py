"""The null distribution of the permutation test: CAVs of random examples in place of a concept."""

import hashlib
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from cavcore.cav.cavs import Cavs
from cavcore.config.defaults import LARGE_POOL_FACTOR
from cavcore.stats.class_gradients import ClassGradients
from cavcore.stats.contrast import Contrast
from cavcore.utils.arrays import Array


def compute_mean_alignments(cavs: Cavs, classes: ClassGradients, runs: int) -> Array:
    """Return the test statistic (concepts, classes): the mean alignment of each `runs` CAVs.

    A degenerate fit counts as 0.
    """
    alignments = np.nan_to_num(classes.compute_alignments(cavs))
    return alignments.reshape(-1, runs, len(classes)).mean(axis=1)


@dataclass(frozen=True)
class NullDistribution:
    """Pseudo-concepts of random examples, fitted with the settings of `contrast`."""

    contrast: Contrast
    population: Array  # the row indices that pseudo-concepts and their negatives are drawn from

    @classmethod
    def from_contrast(cls, contrast: Contrast, use_union: bool = False) -> "NullDistribution":
        """Return the null distribution over the union of the concept's examples and the pool.

        Without `use_union`, a pool much larger than the concept is used alone. That changes little
        and lets all concepts of one size share their null distribution.
        """
        rows = contrast.pool
        if use_union:
            rows = np.sort(np.concatenate([contrast.pool, contrast.concept]))
        elif len(contrast.pool) < LARGE_POOL_FACTOR * len(contrast.concept):
            rows = np.concatenate([contrast.random, contrast.concept_units.first_rows])
        return cls(contrast, rows.astype(np.int32))

    @cached_property
    def _repeat_counts(self) -> Array:
        """How often a pseudo-concept repeats each of its examples: as often as the concept does.

        Otherwise the concept's duplicates would look like signal. So would the sampling error that
        duplicates add to the pool, which sets drawn from that same pool do not show.
        """
        concept, pool = self.contrast.concept_units, self.contrast.random_units
        if len(pool.sizes) == len(pool.rows):
            return np.sort(concept.sizes)
        variance = 1 / concept.effective_count + 1 / pool.effective_count - 1 / len(pool.rows)
        unit_count = max(1, round(1 / variance))
        return np.sort(np.bincount(np.arange(len(concept.rows)) % unit_count))

    @cached_property
    def key(self) -> str:
        """A digest that is equal for equal null distributions of one layer and method."""
        arrays = self._repeat_counts, self.population
        digests = (hashlib.sha256(array.data).hexdigest()[:12] for array in arrays)
        return "-".join([*digests, self.contrast.fit_config.class_weight])

    def _fit_pseudo_concepts(self, purposes: list[str], runs: int) -> Cavs:
        """Fit a pseudo-concept for each random stream, against `runs` draws of the other rows."""
        size, n_random = len(self._repeat_counts), self.contrast.n_random
        positives, negatives = [], []
        for purpose in purposes:
            rng = self.contrast.make_rng(purpose)
            selected = rng.choice(len(self.population), size, replace=False)
            drawn = rng.integers(len(self.population) - size, size=(runs, n_random))
            # Map indices among the unselected rows to indices in the population.
            drawn += np.searchsorted(np.sort(selected) - np.arange(size), drawn, side="right")
            positives.append(self.population[selected].repeat(self._repeat_counts))
            negatives.append(self.population[drawn])
        return self.contrast.fit(np.concatenate(negatives), np.repeat(positives, runs, axis=0))

    def compute_statistics(self, permutations: slice, classes: ClassGradients) -> Array:
        """Return the test statistics (permutations, classes) for a range of permutations."""
        purposes = [f"permutation {k}" for k in range(permutations.start, permutations.stop)]
        cavs = self._fit_pseudo_concepts(purposes, self.contrast.runs)
        return compute_mean_alignments(cavs, classes, self.contrast.runs)

    def fit_baseline(self) -> Cavs:
        """Fit the random-against-random CAVs of the classic t-test, one for each run."""
        return self._fit_pseudo_concepts([f"baseline {k}" for k in range(self.contrast.runs)], 1)
