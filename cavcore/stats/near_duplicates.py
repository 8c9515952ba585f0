"""Finding groups of near-duplicates, such as crops of one photo, among distinct examples.

A group is a cluster of the single-linkage tree whose longest link is short compared with its
distance to the nearest other example. Independent examples form such clusters too, by chance or by
class. So a loose cluster counts only if much of the set consists of such clusters, and if they are
clearly more than the classes that the pool falls into.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from cavcore.utils.arrays import Array, make_rng, safe_divide
from cavcore.utils.threads import make_slices

_MIN_POINT_COUNT, _MAX_POINT_COUNT = 6, 2000
_MAX_CHANCE_PROBABILITY = 0.01  # that independent points form a given cluster
_FULL_COVERAGE = 0.95  # from here on, a looser criterion would only merge neighboring groups
_MIN_INFLATION = 1.1  # of the variance of a mean; below it, all clusters are taken for chance
_SMALL_SHARE = 1 / 12  # below that of one class in ten
_MAX_DUPLICATE_COUNT = 30  # of one example; equal clusters of more are balanced classes
_MIN_GROUPS_PER_CLASS = 1.5
_QUANTILE_STRIDE_DIVISOR = 200  # quantiles use about 100 distances per point
_NORMAL_INTERQUARTILE_RANGE = 1.349


class _Criterion(NamedTuple):
    max_link_ratio: float  # the longest link over the distance to the nearest other point
    max_spread: float  # the typical distance within the cluster over that in the whole set
    max_share: float  # of the set in one cluster
    min_coverage: float  # the share of the set in all such clusters
    min_coverage_among_classes: float  # the same, if the pool falls into classes


_TIGHT_CRITERION = _Criterion(0.25, 0.07, 1 / 3, 0.0, 0.0)
_OTHER_CRITERIA = (
    _Criterion(0.25, 0.07, 2 / 3, 0.0, 1.0),
    _Criterion(0.6, np.inf, _SMALL_SHARE, 0.2, 0.6),
    _Criterion(0.6, np.inf, 1 / 3, 0.7, 1.0),
    _Criterion(0.9, np.inf, _SMALL_SHARE, 0.6, 0.9),
)
_CLASS_CRITERIA = (
    _Criterion(0.9, np.inf, _SMALL_SHARE, 0.5, 1.0),
    _Criterion(0.8, np.inf, 0.7, 0.2, 1.0),
)


def _compute_distances(left: Array, right: Array) -> Array:
    squares = left @ (-2 * right.T)
    squares += np.square(left).sum(axis=1)[:, None]
    squares += np.square(right).sum(axis=1)
    return np.sqrt(squares.clip(min=0, out=squares), out=squares)


class _LinkageTree:
    """The single-linkage tree of a sample of the points. Its arrays have an entry per cluster."""

    def __init__(self, points: Array, max_dimension: float = np.inf) -> None:
        from scipy.cluster.hierarchy import linkage  # slow to import, and most jobs do not need it
        from scipy.spatial.distance import squareform

        self.points = points - np.median(points[:_MAX_POINT_COUNT], axis=0)
        order = make_rng(0, "near-copies").permutation(len(points))
        self.sample = np.sort(order[:_MAX_POINT_COUNT])
        self.count, sampled = len(self.sample), self.points[self.sample]
        distances = squareform(_compute_distances(sampled, sampled), checks=False)
        tree = linkage(distances, "single")
        self._children, self.sizes = tree[:, :2].astype(int), tree[:, 3].astype(int)
        self._links = tree[:, 2]
        sampled_distances = distances[:: 1 + self.count // _QUANTILE_STRIDE_DIVISOR]
        lower, self._median, upper = np.quantile(sampled_distances, [0.25, 0.5, 0.75])
        # In d dimensions, the logarithm of a distance has a standard deviation of about 1/√(2d).
        log_range = np.log(safe_divide(upper, lower, np.inf))
        dimension = 0.5 * safe_divide(_NORMAL_INTERQUARTILE_RANGE, log_range, 0.0) ** 2
        dimension = np.minimum(dimension, max_dimension)
        gaps = np.zeros(2 * self.count - 1)
        gaps[self._children] = self._links[:, None]
        self._link_ratios = safe_divide(self._links, gaps[self.count :], 1.0)
        probabilities = self._link_ratios ** (dimension * (self.sizes - 1))
        self._is_unlikely = probabilities < _MAX_CHANCE_PROBABILITY
        self.radii = (self._links + gaps[self.count :]) / 2

    def _compute_spreads(self) -> Array:
        """Return each cluster's root mean square distance between its points."""
        starts, sizes = np.zeros(2 * self.count - 1, int), np.r_[[1] * self.count, self.sizes]
        for index, (left, right) in reversed(list(enumerate(self._children.tolist()))):
            starts[left] = starts[self.count + index]
            starts[right] = starts[left] + sizes[left]
        points = self.points[self.sample[np.argsort(starts[: self.count])]]
        moments = np.column_stack([points, np.square(points).sum(axis=1)])
        totals, first = np.vstack([0 * moments[0], moments.cumsum(axis=0)]), starts[self.count :]
        means = (totals[first + self.sizes] - totals[first]) / self.sizes[:, None]
        return np.sqrt(2 * (means[:, -1] - np.square(means[:, :-1]).sum(axis=1)).clip(min=0))

    def select_clusters(self, criterion: _Criterion) -> Array:
        """Return for each cluster whether it meets `criterion`."""
        is_selected = self._is_unlikely & (self._link_ratios < criterion.max_link_ratio)
        is_selected &= self.sizes <= max(3, criterion.max_share * self.count)
        if is_selected.any() and np.isfinite(criterion.max_spread):
            is_selected &= self._compute_spreads() < criterion.max_spread * self._median
        return is_selected

    def label_points(self, is_selected: Array) -> Array:
        """Label each point with `count` plus its largest selected cluster, or with its index."""
        labels = np.arange(2 * self.count - 1)
        for index in reversed(range(len(np.trim_zeros(is_selected, "b")))):
            node = self.count + index
            if is_selected[index] or labels[node] != node:
                labels[self._children[index]] = labels[node]
        return labels[: self.count]

    def get_cluster_sizes(self, is_selected: Array) -> Array:
        """Return the sizes of the selected clusters that lie in no other selected one."""
        sizes = np.bincount(self.label_points(is_selected))
        return sizes[sizes > 1]


def count_classes(points: Array) -> float:
    """Estimate how many classes `points` fall into, or return 0 if they show none.

    Clusters that are very tight, or small and mostly of one size, are duplicates instead.
    """
    if len(points) < _MIN_POINT_COUNT:
        return 0
    tree = _LinkageTree(points)
    if tree.get_cluster_sizes(tree.select_clusters(_TIGHT_CRITERION)).sum() > tree.count / 2:
        return 0
    for criterion in _CLASS_CRITERIA:
        sizes = tree.get_cluster_sizes(tree.select_clusters(criterion))
        if np.bincount(sizes, sizes)[: _MAX_DUPLICATE_COUNT + 1].max(initial=0) > tree.count / 2:
            return 0
        if (coverage := sizes.sum() / tree.count) > criterion.min_coverage:
            return len(sizes) / coverage
    return 0


def _select_groups(tree: _LinkageTree, count_pool_classes: Callable[[], float]) -> Array:
    is_group = tree.select_clusters(_TIGHT_CRITERION)
    for criterion in _OTHER_CRITERIA:
        if tree.get_cluster_sizes(is_group).sum() > _FULL_COVERAGE * tree.count:
            break
        is_selected = tree.select_clusters(criterion)
        sizes = tree.get_cluster_sizes(is_selected)
        coverage = sizes.sum() / tree.count
        if not (is_selected & ~is_group).any() or coverage <= criterion.min_coverage:
            continue
        class_count = count_pool_classes()
        are_finer = len(sizes) > _MIN_GROUPS_PER_CLASS * class_count
        if not class_count or (are_finer and coverage > criterion.min_coverage_among_classes):
            is_group |= is_selected
    return is_group


def find_near_duplicates(
    points: Array, count_pool_classes: Callable[[], float], continuous_count: int | None
) -> Array:
    """Label `points` (examples, dimensions), so that only near-duplicates share a label.

    Categorical columns form clusters themselves. If there are any, `continuous_count` is the
    number of other columns. Then only tight clusters count, and their probability under
    independence is computed for half that many dimensions, as a safety margin.

    A large set is clustered on a sample. Any group that is large enough to matter appears in it.
    """
    singletons = np.arange(len(points))
    if len(points) < _MIN_POINT_COUNT:
        return singletons
    if continuous_count is None:
        is_group = _select_groups(tree := _LinkageTree(points), count_pool_classes)
    else:
        tree = _LinkageTree(points, continuous_count / 2)
        is_group = tree.select_clusters(_TIGHT_CRITERION)
    sample_labels = tree.label_points(is_group)
    if np.square(np.bincount(sample_labels)).sum() < _MIN_INFLATION * tree.count:
        return singletons
    labels = singletons + 2 * tree.count
    labels[tree.sample] = sample_labels
    members = tree.sample[sample_labels >= tree.count]
    others = np.setdiff1d(singletons, tree.sample)
    for part in make_slices(len(others), _MAX_POINT_COUNT):
        distances = _compute_distances(tree.points[others[part]], tree.points[members])
        nearest = labels[members[distances.argmin(axis=1)]]
        is_inside = distances.min(axis=1) <= tree.radii[nearest - tree.count]
        labels[others[part][is_inside]] = nearest[is_inside]
    return labels
