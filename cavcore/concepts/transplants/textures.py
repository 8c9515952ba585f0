"""Recognizing textures, which fill their image, by the statistics of their pixels."""

from collections.abc import Sequence

import numpy as np

from cavcore.concepts.transplants.detector import MIN_AUC, compute_auc, compute_discriminant_scores
from cavcore.utils.arrays import Array, safe_divide

_BLOCK_COUNT = 4  # along each axis of an image
# The median heterogeneity is at most 0.11 for four classes of DTD, and 0.35 or more for photos.
_MAX_TEXTURE_HETEROGENEITY = 0.2
_FLAT_VARIANCE_SHARE = 0.02  # of the variance between images; it keeps plain colors homogeneous
_LAGS = (1, 2, 4)  # in pixels


def are_textures(images: Sequence[Array]) -> bool:
    """Return whether any large window of most `images` looks like the rest of its image.

    The heterogeneity of an image is the share of its variance that lies between large blocks.
    """
    floor = _FLAT_VARIANCE_SHARE * np.var([image.mean(axis=(0, 1)) for image in images], 0).sum()
    shares = []
    for image in images:
        height, width = (size // _BLOCK_COUNT for size in image.shape[:2])
        cropped = np.moveaxis(image[: height * _BLOCK_COUNT, : width * _BLOCK_COUNT], -1, 0)
        blocks = cropped.reshape(-1, _BLOCK_COUNT, height, _BLOCK_COUNT, width).swapaxes(2, 3)
        blocks = blocks.reshape(len(blocks), _BLOCK_COUNT**2, -1)
        means, deviations = blocks.mean(axis=2), blocks.std(axis=2)
        between = means.var(axis=1).sum()
        total = between + np.square(deviations).mean(axis=1).sum() + floor
        shares.append(safe_divide(between + deviations.var(axis=1).sum(), total, 0.0))
    return bool(np.median(shares) <= _MAX_TEXTURE_HETEROGENEITY)


def _describe_colors(image: Array) -> Array:
    return np.r_[image.mean(axis=(0, 1)), image.std(axis=(0, 1))]


def _describe_pattern(image: Array) -> Array:
    """Return autocorrelations, which a change of brightness, contrast or tint leaves alone."""
    centered = (image - image.mean(axis=(0, 1))).astype(np.float32)
    views = centered, centered.swapaxes(0, 1)
    products = [np.mean(view[lag:] * view[:-lag]) for view in views for lag in _LAGS]
    return safe_divide(products, centered.var(), 0.0)


def differ_only_in_color(concept: Sequence[Array], negatives: Sequence[Array]) -> bool:
    """Return whether brightness, contrast or tint separate two sets, and their patterns do not."""
    aucs = []
    for describe in (_describe_colors, _describe_pattern):
        sides = [np.array(list(map(describe, images)), float) for images in (concept, negatives)]
        aucs.append(compute_auc(*compute_discriminant_scores(*sides)))
    return bool(aucs[0] >= MIN_AUC > aucs[1])
