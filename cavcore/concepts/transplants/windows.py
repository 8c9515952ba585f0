"""Windows of images: their geometry, their controls, and the concept's pixels within them."""

from collections.abc import Callable, Sequence

import numpy as np

from cavcore.concepts.transplants.base import Box
from cavcore.utils.arrays import Array, safe_divide

_LEVEL_COUNTS = {1: 32, 3: 8}  # per channel, by the number of channels
_MIN_COLOR_RATIO = 5  # a concept's color is this much more frequent in its windows than in controls
_MIN_COLOR_SHARE = 0.2  # of the windows that have it


def fit_color_model(parts: Sequence[Array], controls: Sequence[Array]) -> Callable[[Array], Array]:
    """Return a function that marks the pixels whose color many `parts` have and `controls` lack.

    The windows have the shape (rows, columns, channels), and their masks (rows, columns).
    """
    pixels = np.concatenate([part.reshape(-1, part.shape[2]) for part in (*parts, *controls)])
    low, level_count = pixels.min(axis=0).astype(float), _LEVEL_COUNTS[pixels.shape[1]]
    scale = safe_divide(level_count - 1, pixels.max(axis=0) - low, 0.0)
    digits, color_count = level_count ** np.arange(len(low)), level_count ** len(low)

    def quantize_colors(part: Array) -> Array:
        return np.rint((part - low) * scale).clip(0, level_count - 1).astype(int) @ digits

    def count_colors(windows: Sequence[Array]) -> Array:
        colors = (quantize_colors(window).ravel() for window in windows)
        return np.array([np.bincount(values, minlength=color_count) for values in colors])

    counts, control_counts = count_colors(parts), count_colors(controls)
    is_concept = counts.mean(axis=0) >= _MIN_COLOR_RATIO * control_counts.mean(axis=0)
    is_concept &= (counts > 0).mean(axis=0) >= _MIN_COLOR_SHARE
    return lambda window: is_concept[quantize_colors(window)]


def make_box(cells: Array, grid_shape: Sequence[int], image_shape: Sequence[int]) -> Box:
    """Return the pixels of the grid cells from `cells[0]` to `cells[1]`, within the image."""
    cell_size = np.divide(image_shape, grid_shape)
    starts = np.floor(cells[0] * cell_size).clip(0).astype(int).tolist()
    stops = np.minimum(np.ceil((cells[1] + 1) * cell_size), image_shape).astype(int).tolist()
    return slice(starts[0], stops[0]), slice(starts[1], stops[1])


def make_central_box(image_shape: Sequence[int]) -> Box:
    """Return the central quarter of an image."""
    rows, columns = (slice(size // 4, size - size // 4) for size in image_shape)
    return rows, columns


def compute_area_share(box: Box, image_shape: Sequence[int]) -> float:
    """Return the share of an image that `box` covers."""
    return float(np.prod([side.stop - side.start for side in box]) / np.prod(image_shape))


def find_control_window(box: Box, image_shape: Sequence[int]) -> tuple[Array, Array] | None:
    """Return the row and column indices of a window like `box` that does not overlap it.

    A mirror image is preferred, since it is as far from the image's center. Otherwise the window
    is next to `box`. The result is None if there is no room.
    """
    indices = [np.arange(side.start, side.stop) for side in box]
    options = []
    for axis in (1, 0):
        own, size = indices[axis], image_shape[axis]
        for moved in (size - 1 - own, own + len(own), own - len(own)):
            if moved.min() >= 0 and moved.max() < size and not np.isin(moved, own).any():
                distance = abs(abs(2 * moved.mean() - size + 1) - abs(2 * own.mean() - size + 1))
                window = (indices[0], moved) if axis else (moved, indices[1])
                options.append((distance, window))
    return min(options, key=lambda option: option[0])[1] if options else None
