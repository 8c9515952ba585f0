"""Helpers for NumPy arrays and random number generators."""

import zlib
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

Array = NDArray[Any]


def make_rng(seed: int, *labels: object) -> np.random.Generator:
    """Return a generator that depends only on `seed` and the text of `labels`.

    Each use has different labels, so its draws do not depend on any other job's. Changing a label
    changes the results.
    """
    return np.random.default_rng([seed, *(zlib.crc32(str(label).encode()) for label in labels)])


def to_numpy(values: Any) -> Array:
    """Convert an array or a tensor of any framework, on any device, to a NumPy array."""
    if hasattr(values, "detach"):
        tensor = values.detach().cpu()
        if "bfloat" in str(tensor.dtype) or "float8" in str(tensor.dtype):  # NumPy lacks these
            tensor = tensor.float()
        return tensor.resolve_conj().numpy()
    return np.asarray(values)


def compute_row_checksums(rows: Array) -> Array:
    """Return the sum modulo 2**32 of the bit patterns in each row of a float32 matrix.

    The checksums of blocks of columns add up to that of the whole row.
    """
    return rows.view(np.uint32).sum(axis=1, dtype=np.uint32)


def safe_divide(numerator: ArrayLike, denominator: ArrayLike, fill_value: float = np.nan) -> Array:
    """Divide elementwise, with `fill_value` wherever `denominator` is not positive."""
    numerator, denominator = np.broadcast_arrays(numerator, denominator)
    result = np.full(numerator.shape, fill_value)
    return np.divide(numerator, denominator, out=result, where=denominator > 0)


def compute_nanmean(values: Array, axis: int = 0) -> Array:
    """Return `np.nanmean`, without its warning where all values are NaN."""
    return safe_divide(np.nansum(values, axis), np.sum(~np.isnan(values), axis))


def compute_nanvar(values: Array, axis: int = 0) -> Array:
    """Return the variance (ddof 1) of the non-NaN values, or NaN if there are fewer than two."""
    values = values - np.fmin.reduce(values, axis, keepdims=True)  # equal values give exactly 0
    deviations = values - np.expand_dims(compute_nanmean(values, axis), axis)
    return safe_divide(np.nansum(deviations**2, axis), np.sum(~np.isnan(values), axis) - 1)
