"""Detection of rows that are the same example, up to the rounding error of a forward pass."""

from collections.abc import Callable

import numpy as np

from cavcore.utils.arrays import Array
from cavcore.utils.threads import make_slices

_SKETCH_SIZE = 4
_SKETCH_TOLERANCE = 1e-5
_ENTRY_TOLERANCE = 1e-3  # relative difference above which two entries differ
_MAX_DIFFERING_FRACTION = 0.02  # of the non-zero entries
_ROW_TOLERANCE = 2e-6  # relative L1 distance between two rows
_MAX_CHUNK_VALUE_COUNT = 1 << 22


def make_sketch_directions(width: int) -> Array:
    """Return the fixed random directions, (4, width), onto which a sketch projects the rows."""
    return np.random.default_rng(0).random((_SKETCH_SIZE, width), np.float32) - np.float32(0.5)


def _compare_rows(left: Array, right: Array) -> Array:
    """Return whether each row of `left` equals that of `right` within the tolerances."""
    magnitude, difference = np.abs(left) + np.abs(right), np.abs(left - right)
    differing_counts = (difference > _ENTRY_TOLERANCE * magnitude).sum(axis=1)
    has_equal_entries = differing_counts <= _MAX_DIFFERING_FRACTION * (magnitude > 0).sum(axis=1)
    return has_equal_entries & (difference.sum(axis=1) <= _ROW_TOLERANCE * magnitude.sum(axis=1))


def find_duplicates(sketch: Array, read_rows: Callable[[Array], Array], width: int) -> Array:
    """Return for each row the lowest index among itself and its duplicates.

    Neighbours in `sketch`, (rows, 4), are candidates. They are then compared entry by entry, since
    distinct rows have similar sketches if one feature dominates. `read_rows` maps indices to rows.
    """
    order = np.argsort(sketch[:, 0], kind="stable")
    sorted_sketch = sketch[order]
    scale = np.abs(sorted_sketch[1:]).max(axis=1) + np.abs(sorted_sketch).mean()
    equals_next = np.abs(np.diff(sorted_sketch, axis=0)).max(axis=1) <= _SKETCH_TOLERANCE * scale
    candidates = np.flatnonzero(equals_next)
    for chunk in make_slices(len(candidates), _MAX_CHUNK_VALUE_COUNT // width):
        pairs = candidates[chunk]
        equals_next[pairs] = _compare_rows(read_rows(order[pairs]), read_rows(order[pairs + 1]))
    group_starts = np.flatnonzero(np.concatenate([[True], ~equals_next]))
    group_sizes = np.diff(group_starts, append=len(order))
    duplicates = np.empty(len(order), np.int32)
    duplicates[order] = np.repeat(np.minimum.reduceat(order, group_starts), group_sizes)
    return duplicates
