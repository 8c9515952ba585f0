"""Recognizing model inputs as images, and a layer's positions as a grid over them."""

import math

import numpy as np

from cavcore.utils.arrays import Array

_MIN_IMAGE_SIZE = 5  # in pixels
_MAX_EXTRA_TOKEN_COUNT = 8  # a vision transformer's class and register tokens
_MIN_PATCH_COUNT = 4


def view_channels_last(values: Array) -> Array | None:
    """Return a view (height, width, 1 or 3) of a model input, or None if it is not an image."""
    if values.ndim != 3 or sorted(values.shape)[1] < _MIN_IMAGE_SIZE:
        return None
    values = np.moveaxis(values, 0, -1) if len(values) in (1, 3) else values
    return values if values.shape[2] in (1, 3) else None


def convert_to_pixels(values: Array) -> Array | None:
    """Return a model input as (height, width, 3), or None if it is not shaped like an image."""
    image = view_channels_last(values)
    return None if image is None else np.broadcast_to(image, (*image.shape[:2], 3))


def reshape_to_image(heat: Array | None, height: int, width: int) -> Array | None:
    """Return `heat` over the rows and columns of an image, also if it is a sequence of patches."""
    if heat is None or heat.ndim != 1:
        return heat if heat is not None and heat.ndim == 2 else None
    for extra_count in range(min(_MAX_EXTRA_TOKEN_COUNT, len(heat) - _MIN_PATCH_COUNT) + 1):
        row_count = round(math.sqrt((len(heat) - extra_count) * height / width))
        if row_count * round(row_count * width / height) == len(heat) - extra_count:
            return heat[extra_count:].reshape(row_count, -1)
    return None
