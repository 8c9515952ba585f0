"""Fitting the projection that removes a concept from a layer with the least change to other inputs.

This is least-squares concept erasure (Belrose and others, NeurIPS 2023). It is extended from the
concept's shift to the axes along which the concept's examples vary more than their negatives.
"""

import numpy as np
from scipy.linalg import eigh

from cavcore.concepts.shift import Eraser
from cavcore.utils.arrays import Array, safe_divide

MAX_RESIDUAL_SHARE = 0.2  # the share of a concept's effect that a pooled layer's eraser may leave
_MAX_WHITENED_AXIS_COUNT, _MIN_ROWS_PER_WHITENED_AXIS = 512, 4
_MAX_CONCEPT_AXIS_COUNT, _MIN_CHANNELS_PER_CONCEPT_AXIS = 16, 8
# Relative to the mean variance. Pooled rows only approximate the covariance of single positions.
_RIDGE, _POOLED_RIDGE = 0.01, 1.0
_MIN_SIGNAL_TO_NOISE = 3  # a vector's squared norm divided by that of its sampling error
_MIN_VARIANCE_RATIO = 3  # the concept's variance along an axis divided by that of its negatives
_EIGENVALUE_TOLERANCE = 1e-6  # relative to the largest eigenvalue
_RESIDUAL_TOLERANCE = 1e-3  # relative to the norm of the shift


def _compute_principal_axes(rows: Array, max_count: int) -> tuple[Array, Array]:
    """Return the largest uncentered variances (axes,) of `rows`, and their axes (axes, columns)."""
    is_wide = rows.shape[1] > len(rows)
    gram = (rows @ rows.T if is_wide else rows.T @ rows).astype(float)
    eigenvalues, eigenvectors = eigh(gram, driver="evd")
    nonzero = np.flatnonzero(eigenvalues > _EIGENVALUE_TOLERANCE * eigenvalues[-1])
    largest = nonzero[::-1][:max_count]
    eigenvalues, axes = eigenvalues[largest], eigenvectors[:, largest].T
    if is_wide:
        axes = axes @ rows / np.sqrt(eigenvalues)[:, None]
    return eigenvalues / len(rows), axes


class Whitener:
    """A low-rank, regularized model of the covariance of a layer's channels.

    It is fitted to centered `rows` (samples, channels). `is_pooled` selects a larger ridge.
    """

    def __init__(self, rows: Array, is_pooled: bool) -> None:
        row_count, channel_count = rows.shape
        axis_count = min(_MAX_WHITENED_AXIS_COUNT, max(1, row_count // _MIN_ROWS_PER_WHITENED_AXIS))
        variances, axes = _compute_principal_axes(rows, axis_count)
        total = np.einsum("ij,ij->", rows, rows, dtype=float) / row_count or 1.0
        tail_variance = max(0.0, total - variances.sum()) / max(1, channel_count - len(axes))
        ridge = (_POOLED_RIDGE if is_pooled else _RIDGE) * total / channel_count
        self._axes = axes.astype(rows.dtype)
        self._scales = np.sqrt((variances + ridge) / (tail_variance + ridge))

    def transform(self, rows: Array, power: int = -1) -> Array:
        """Multiply `rows` by the covariance raised to `power / 2`, up to a constant factor.

        The default whitens them, and `power=1` reverses that.
        """
        changes = (self._scales**power - 1).astype(rows.dtype)
        return rows + (rows @ self._axes.T * changes) @ self._axes


def _find_high_variance_axes(whitener: Whitener, concept: Array, negatives: Array) -> Array:
    """Return the whitened axes along which `concept` varies much more than `negatives`.

    Both are (samples, channels). One half of `concept` gives the axes, and the other tests them.
    """
    fitted, held_out = np.array_split(concept, 2)
    axis_count = min(_MAX_CONCEPT_AXIS_COUNT, concept.shape[1] // _MIN_CHANNELS_PER_CONCEPT_AXIS)
    _, axes = _compute_principal_axes(whitener.transform(fitted), axis_count)
    detectors = whitener.transform(axes).astype(concept.dtype)  # cheaper than whitening all rows
    concept_variances = np.square(held_out @ detectors.T).mean(axis=0)
    negative_variances = np.square(negatives @ detectors.T).mean(axis=0)
    return axes[concept_variances > _MIN_VARIANCE_RATIO * negative_variances]


def _exceeds_noise(rows: Array, errors: Array) -> Array:
    """Return, for each row, whether its norm is clearly larger than that of its sampling error."""
    noise = np.square(errors).sum(axis=1)
    return np.square(rows).sum(axis=1) > _MIN_SIGNAL_TO_NOISE * np.maximum(noise, noise.mean())


def _prepend_axis(vector: Array, axes: Array) -> Array:
    return np.vstack([safe_divide(vector, np.linalg.norm(vector), 0.0), axes])


def fit_eraser(
    whitener: Whitener,
    shift: Array,
    shift_error: Array,
    concept: Array,
    negatives: Array,
    required_direction: Array | None = None,
) -> Eraser:
    """Fit the eraser of a concept.

    `shift` and its sampling error are (positions, channels). `concept` and `negatives` are
    (examples, positions, channels), centered on the negatives' mean. `required_direction`
    (channels,) is always erased. Other components of `shift` are kept if sampling error explains
    them, since that error lies along directions that the model needs.
    """
    position_count, channel_count = shift.shape
    axes = _find_high_variance_axes(
        whitener, concept.reshape(-1, channel_count), negatives.reshape(-1, channel_count)
    )
    means = whitener.transform(np.array([shift.mean(axis=0), shift_error.mean(axis=0)]))
    mean_residual, mean_error = np.split(means - means @ axes.T @ axes, 2)
    if position_count == 1 or not len(axes) or _exceeds_noise(mean_residual, mean_error).item():
        axes = _prepend_axis(means[0], axes)
    if required_direction is not None:
        axes = _prepend_axis(whitener.transform(required_direction), axes)
    _, basis = _compute_principal_axes(axes, len(axes))
    detectors, directions = whitener.transform(basis), whitener.transform(basis, power=1)

    residual = shift - shift @ detectors.T @ directions
    residual_error = shift_error - shift_error @ detectors.T @ directions
    residual = residual * _exceeds_noise(residual, residual_error)[:, None]
    norm = np.linalg.norm(residual)
    rest = residual / norm if norm > _RESIDUAL_TOLERANCE * np.linalg.norm(shift) else 0 * residual
    return Eraser(*(values.astype(np.float32) for values in (detectors, directions, rest)))


def fit_position_eraser(
    concept: Array, negatives: Array, pooled_shift: Array
) -> tuple[Array, Array, Eraser]:
    """Fit an eraser to unpooled activations (examples, positions, channels).

    Return the shift and the negatives' mean, both (positions, channels), and the eraser. It
    always erases `pooled_shift` (channels,).
    """
    origin = negatives.mean(axis=0)
    concept, negatives = concept - origin, negatives - origin
    shift = concept.mean(axis=0)
    error = concept[::2].mean(axis=0) - negatives[::2].mean(axis=0) - shift  # split-half estimate
    whitener = Whitener(negatives.reshape(-1, origin.shape[1]), is_pooled=False)
    return shift, origin, fit_eraser(whitener, shift, error, concept, negatives, pooled_shift)
