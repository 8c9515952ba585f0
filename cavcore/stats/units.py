"""Sampling units: which examples are independent, and so count separately in any interval.

A labeling has an integer for each example. Examples that share one belong to the same unit.
"""

from collections.abc import Callable
from functools import cached_property
from typing import NamedTuple, Self

import numpy as np
from scipy.sparse import coo_array

from cavcore.datasets.design import InputProfile
from cavcore.linalg.duplicates import find_duplicates, make_sketch_directions
from cavcore.stats.near_duplicates import count_classes, find_near_duplicates
from cavcore.utils.arrays import Array

_MIN_DISCRETE_TIE_SHARE = 0.1  # the share of repeats from which a layer counts as discrete
_MAX_DISCRETE_VALUE_COUNT = 32
_MIN_INFLATION = 1.05  # of the variance of a mean; resampling ignores less
_CENTER_POINT_COUNT = 128
_MIN_RELATIVE_SCALE = 1e-9


def normalize_labels(labels: Array) -> Array:
    """Number the units from 0, in the order of their first examples."""
    _, first, inverse = np.unique(labels, return_index=True, return_inverse=True)
    return np.argsort(np.argsort(first))[inverse]


def count_units(labels: Array) -> int:
    """Return the number of distinct units."""
    return len(np.unique(labels))


def compute_effective_count(labels: Array) -> float:
    """Return how many independent examples give as precise a mean, if a unit's are all equal."""
    sizes = np.unique(labels, return_counts=True)[1]
    return float(len(labels) ** 2 / (sizes @ sizes))


def join_labels(*labelings: Array) -> Array:
    """Return the labeling in which examples share a unit if they do in any of `labelings`."""
    count = len(labelings[0])
    grouped = [labels for labels in map(normalize_labels, labelings) if labels.max() + 1 < count]
    if len(grouped) < 2:
        return grouped[0] if grouped else np.arange(count)
    from scipy.sparse.csgraph import connected_components  # slow to import, and rarely needed

    firsts = np.concatenate([np.unique(x, return_index=True)[1][x] for x in grouped])
    edges = np.ones(len(firsts)), (np.tile(np.arange(count), len(grouped)), firsts)
    return normalize_labels(connected_components(coo_array(edges, (count, count)), False)[1])


def _find_ties(points: Array) -> Array:
    center, width = np.median(points[:_CENTER_POINT_COUNT], axis=0), points.shape[1]
    sketch = (points - center) @ make_sketch_directions(width).T
    return find_duplicates(sketch, points.__getitem__, width)


def _scale_features(points: Array) -> Array:
    """Standardize the features of high variance. Noise in a near-constant one must stay small."""
    scales = points.std(axis=0)
    if not scales.any():
        return points
    typical = np.quantile(scales[scales > _MIN_RELATIVE_SCALE * scales.max()], 0.5, method="lower")
    return points / np.maximum(scales, typical)


class PoolProfile:
    """Properties of the pool at one layer. Its points are loaded on demand."""

    def __init__(self, load_points: Callable[[], Array]) -> None:
        self._load_points = load_points

    @cached_property
    def has_few_values(self) -> bool:
        """Whether the points are draws from a few values. Equal counts indicate duplicates."""
        sizes = np.unique(_find_ties(self._load_points()), return_counts=True)[1]
        has_few_singletons = np.sum(sizes == 1) < _MIN_DISCRETE_TIE_SHARE * sizes.sum()
        is_irregular = len(sizes) == 1 or np.ptp(sizes) > 1
        return bool(len(sizes) <= _MAX_DISCRETE_VALUE_COUNT and has_few_singletons and is_irregular)

    @cached_property
    def class_count(self) -> float:
        """The estimated number of classes that the points cluster into, or 0."""
        points = self._load_points()
        return count_classes(_scale_features(points[np.unique(_find_ties(points))]))


def detect_units(points: Array, inputs: InputProfile, reference: PoolProfile) -> Array:
    """Label the duplicates and near-duplicates among `points` (examples, dimensions).

    Many equal points are chance if the `inputs` have no duplicates, or `reference` has few values.
    The layer is then discrete, and its distances say nothing about duplicates.
    """
    distinct, inverse = np.unique(_find_ties(points), return_inverse=True)
    has_many_ties = len(distinct) < (1 - _MIN_DISCRETE_TIE_SHARE) * len(points)
    if has_many_ties and (inputs.has_copies is False or reference.has_few_values):
        return np.arange(len(points))
    scaled = _scale_features(points[distinct])
    labels = find_near_duplicates(scaled, lambda: reference.class_count, inputs.continuous_count)
    return labels[inverse]


class GroupedRows(NamedTuple):
    """The rows of a set, ordered by unit."""

    rows: Array
    sizes: Array  # of each unit

    @classmethod
    def from_labels(cls, rows: Array, labels: Array) -> Self:
        """Group `rows` by `labels`, unless the units hardly inflate the variance of a mean."""
        if _MIN_INFLATION * compute_effective_count(labels) > len(rows):
            return cls(rows, np.ones(len(rows), int))
        labels = normalize_labels(labels)
        return cls(rows[np.argsort(labels, kind="stable")], np.bincount(labels))

    @property
    def first_rows(self) -> Array:
        """The first row of each unit."""
        return self.rows[np.cumsum(self.sizes) - self.sizes]

    @property
    def effective_count(self) -> float:
        """The effective sample size; see `compute_effective_count`."""
        return float(len(self.rows) ** 2 / (self.sizes @ self.sizes))

    def resample(self, rng: np.random.Generator) -> Array:
        """Draw as many units as there are, with replacement, and return their rows."""
        drawn = rng.integers(len(self.sizes), size=len(self.sizes))
        if len(self.sizes) == len(self.rows):
            return self.rows[drawn]
        sizes = self.sizes[drawn]
        offsets = np.cumsum(self.sizes)[drawn] - np.cumsum(sizes)
        return self.rows[offsets.repeat(sizes) + np.arange(sizes.sum())]
