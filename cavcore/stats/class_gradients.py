"""The gradients of all classes in one matrix, so that one product scores CAVs for every class."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import DTypeLike

from cavcore.cav.cavs import Cavs
from cavcore.linalg.spaces import ProjectedVectors, multiply_weights
from cavcore.stats.effects import compute_mean_variance
from cavcore.stats.units import compute_effective_count
from cavcore.utils.arrays import Array, safe_divide

_DIRECTION_TOLERANCE = 1e-4


@dataclass(frozen=True)
class ClassGradients:
    """The gradients of the classes' examples, concatenated in the order of `names`."""

    names: list[str]
    sizes: Array  # the example count of each class
    gradients: ProjectedVectors
    unit_labels: list[Array]  # for each class, the sampling unit of each example

    def __len__(self) -> int:
        return len(self.names)

    @cached_property
    def _starts(self) -> Array:
        return np.cumsum(self.sizes) - self.sizes

    def split_by_class(self) -> dict[str, ProjectedVectors]:
        """Return the gradients of each class."""
        parts = (np.split(values, self._starts[1:]) for values in self.gradients)
        return dict(zip(self.names, map(ProjectedVectors, *parts), strict=False))

    def compute_sums(self, values: Array, dtype: DTypeLike | None = None) -> Array:
        """Sum `values` (..., examples) within each class, which gives (..., classes)."""
        return np.add.reduceat(values, self._starts, axis=-1, dtype=dtype)

    def compute_means(self, values: Array) -> Array:
        """Average `values` (..., examples) within each class, which gives (..., classes)."""
        return self.compute_sums(values, np.int32 if values.dtype == bool else None) / self.sizes

    def compute_variances(self, values: Array) -> Array:
        """Return the variance of each class's mean of `values`, times its size; 0 for one unit."""
        values = values - values[self._starts].repeat(self.sizes)  # equal values give exactly 0
        deviations = values - self.compute_means(values).repeat(self.sizes)
        variances = safe_divide(self.compute_sums(deviations**2), self.sizes - 1, 0.0)
        for k in np.flatnonzero(self.effective_counts < self.sizes):
            class_values = values[self._starts[k] :][: self.sizes[k], None]
            variance = compute_mean_variance(class_values, self.unit_labels[k]).values.item()
            variances[k] = np.nan_to_num(variance * self.sizes[k], posinf=0.0)
        return variances

    @cached_property
    def effective_counts(self) -> Array:
        """The effective sample size of each class."""
        return np.array(list(map(compute_effective_count, self.unit_labels)))

    def compute_geometric_means(self, values: Array) -> Array:
        """Return each class's geometric mean of those `values` that are positive."""
        log_sums = self.compute_sums(np.log(np.where(values > 0, values, 1.0)))
        return np.exp(safe_divide(log_sums, self.compute_sums(values > 0, np.int32)))

    def compute_scores(self, cavs: Cavs) -> Array:
        """Return the TCAV scores (fits, classes), which are NaN for a degenerate fit."""
        return cavs.compute_class_scores(self.gradients, self.sizes)

    @cached_property
    def _mean_directions(self) -> Array:
        classes = self.split_by_class().values()
        means = [safe_divide(1.0, norms, 0.0) @ rows / len(rows) for rows, norms in classes]
        return np.array(means).T

    def compute_alignments(self, cavs: Cavs) -> Array:
        """Return the mean cosines (fits, classes) with the gradients; NaN for a degenerate fit."""
        norms = np.where(cavs.degenerate, 0.0, cavs.norms)[:, None]
        return safe_divide(multiply_weights(cavs.weights, self._mean_directions), norms)


def has_constant_direction(gradients: ProjectedVectors) -> bool:
    """Return whether all gradients have one direction, as they do just before a linear head."""
    coordinates, norms = gradients
    directions = coordinates[norms > 0] / norms[norms > 0, None]
    deviation = np.abs(directions - directions[:1]).max(initial=0)
    relative_deviation = safe_divide(deviation, np.abs(directions).max(initial=0), 0.0)
    return bool(relative_deviation < _DIRECTION_TOLERANCE and len(norms) > 1)
