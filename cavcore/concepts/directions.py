"""The unit CAVs that a study exports."""

from itertools import product
from typing import NamedTuple

import numpy as np

from cavcore.concepts.reduced_layer import ReducedLayer
from cavcore.config.options import FitSettings
from cavcore.utils.arrays import Array, safe_divide


class Direction(NamedTuple):
    """The normalized mean of the unit CAVs of all runs, for one method and concept."""

    method: str
    concept: str
    vector: Array  # in the pooled layer's shape; NaN if all fits are degenerate
    fit_count: int
    degenerate_fit_count: int


def compute_directions(
    layer: ReducedLayer, settings: FitSettings, run_count: int
) -> list[Direction]:
    """Fit `run_count` CAVs for each method and concept, and return their mean directions."""
    keys = list(product(settings.methods, layer.concepts))
    fits = [layer.make_contrast(name, method, settings, run_count).cavs for method, name in keys]
    mean_weights = np.array([cavs.compute_mean_weights(unit=True) for cavs in fits])
    directions = []
    for key, cavs, mean in zip(keys, fits, layer.space.compute_vectors(mean_weights), strict=True):
        vector = safe_divide(mean, np.linalg.norm(mean)).astype(np.float32).reshape(layer.shape)
        directions.append(Direction(*key, vector, len(cavs), int(cavs.degenerate.sum())))
    return directions
