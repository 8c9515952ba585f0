"""How far a located concept extends on a layer's grid, and whether it is confined to that."""

from collections.abc import Sequence
from itertools import cycle

import numpy as np

from cavcore.concepts.transplants.detector import (
    MIN_AUC,
    compute_auc,
    compute_discriminant_scores,
    compute_separation,
)
from cavcore.concepts.transplants.positions import Location
from cavcore.utils.arrays import Array, safe_divide

_MIN_ENERGY_SHARE = 0.15  # of that at the peak, for an offset to belong to the concept
_MIN_OVERLAP_SHARE = 0.25  # of the examples, in which an offset must lie inside the image
_CONFOUNDER_ODDS = 9  # a feature that one negative in ten has counts half
_MARGIN = 2  # in cells, around a region, which its receptive fields may still reach
_MAX_OUTSIDE_AUC = 0.85
_MAX_OUTSIDE_SEPARATION_SHARE = 0.5


def _find_extent(concept: Array, negatives: Array, peaks: Array) -> Array:
    """Return the lowest and the highest offset (2, 2) from a peak at which the concept lies.

    Both sets are (examples, rows, columns, channels), centered on the negatives' mean. `peaks`
    (examples, 2) are grid cells. With the examples aligned at their peaks, what they have in
    common adds up, whether or not the detector responds to it.
    """
    from scipy import ndimage  # slow to import, and only unpaired images need it

    count, height, width, channel_count = concept.shape
    sums = np.zeros((2 * height - 1, 2 * width - 1, channel_count), np.float32)
    squares, counts, variances = np.zeros((3, *sums.shape[:2]))
    center = np.array([height, width]) - 1
    windows = [np.s_[top : top + height, left : left + width] for top, left in center - peaks]
    for grid, window in zip(concept, windows, strict=True):
        sums[window] += grid
        squares[window] += np.square(grid).sum(axis=2)
        counts[window] += 1
    squared_norms = np.square(sums).sum(axis=2)
    # The mean inner product of two different examples is free of their noise.
    energy = safe_divide(squared_norms - squares, counts * (counts - 1), 0.0).clip(0)
    for grid, window in zip(cycle(negatives), windows):
        variances[window] += np.square((grid * sums[window]).sum(axis=2))
    # A confounder next to the concept adds up too, but the negatives vary along it.
    variances = safe_divide(variances, counts * squared_norms, 0.0)
    energy *= safe_divide(energy, energy + _CONFOUNDER_ODDS * variances, 0.0)
    is_concept = energy >= _MIN_ENERGY_SHARE * energy[tuple(center)]
    is_concept &= counts >= _MIN_OVERLAP_SHARE * count
    is_concept[tuple(center)] = True
    # The dilation joins parts that are one cell apart, such as letters.
    components, _ = ndimage.label(ndimage.binary_dilation(is_concept), np.ones((3, 3)))
    offsets = np.argwhere(is_concept & (components == components[tuple(center)])) - center
    return np.array([offsets.min(axis=0), offsets.max(axis=0)])


def find_regions(location: Location, grid_shape: Sequence[int]) -> Array:
    """Return the first and the last cell (examples, 2, 2) of the concept in each example."""
    located, clean = location.detection.select_examples()
    shape = -1, *grid_shape, location.concept.rows.shape[1]
    concept, negatives = (x.rows.reshape(shape) for x in (location.concept, location.negatives))
    origin = negatives[clean].mean(axis=0)
    positions = np.argmax(location.detection.concept_scores, axis=1)
    peaks = np.column_stack(np.unravel_index(positions, grid_shape))
    return peaks[:, None] + _find_extent(
        concept[located] - origin, negatives[clean] - origin, peaks[located]
    )


def is_confined(location: Location, grid_shape: Sequence[int], regions: Array) -> bool:
    """Return whether the examples are about like the negatives outside their `regions`.

    An edit of the whole image also has a strongest position. It shows outside too: either to the
    detector, or to a new discriminant that is about as good as the detector.
    """
    cells = np.indices(grid_shape).reshape(2, -1).T
    distances = np.maximum(regions[:, :1] - cells, cells - regions[:, 1:]).max(axis=2)
    has_room = np.mean(distances > _MARGIN) >= 0.5  # a coarse grid has none for the margin
    is_outside = distances > _MARGIN * has_room
    detection, peaks, means = location.detection, [], []
    shape = -1, len(cells), location.concept.rows.shape[1]
    origin = location.negatives.rows.reshape(shape).mean(axis=0)
    for bags, scores in (
        (location.concept, detection.concept_scores),
        (location.negatives, detection.negative_scores),
    ):
        mask = np.resize(is_outside, (len(scores), len(cells)))  # negatives lose the same cells
        peaks.append(np.max(scores, axis=1, where=mask, initial=-1))
        weights = safe_divide(mask, mask.sum(axis=1, keepdims=True), 0.0).astype(np.float32)
        means.append(np.einsum("bp,bpc->bc", weights, bags.rows.reshape(shape)) - weights @ origin)
    outside = compute_discriminant_scores(*means)
    max_separation = _MAX_OUTSIDE_SEPARATION_SHARE * compute_separation(*detection.get_peaks())
    differs_outside = (
        compute_auc(*outside) >= MIN_AUC and compute_separation(*outside) > max_separation
    )
    return bool(compute_auc(*peaks) <= _MAX_OUTSIDE_AUC and not differs_outside)
