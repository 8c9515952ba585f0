"""A layer's example sets as one matrix, which is read by rows or in slices of columns."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from cavcore.utils.arrays import Array, to_numpy
from cavcore.utils.errors import InputError

_MAX_CENTRING_ROW_COUNT = 128


@dataclass(frozen=True)
class RowBlock:
    """One example set, or the rows of it whose indices are `selected`."""

    name: str  # for error messages
    rows: Any  # two-dimensional and sliced like an array, such as an HDF5 dataset
    selected: Array | None = None

    def __len__(self) -> int:
        return self.rows.shape[0] if self.selected is None else len(self.selected)

    def get_source_index(self, index: int | slice) -> int | slice | Array:
        """Convert an index into the block to an index into `rows`."""
        return index if self.selected is None else self.selected[index]

    def read_slice(self, rows: slice = slice(None), columns: slice = slice(None)) -> Array:
        """Return the given rows and columns of the block."""
        return np.asarray(self.rows[self.get_source_index(rows), columns])


def flatten_examples(
    name: str, values: Any, expected_shape: tuple[int, ...] | None = None
) -> tuple[Any, tuple[int, ...]]:
    """Return the argument `name` as an (examples, width) array, and the shape of one example.

    A two-dimensional HDF5 dataset stays on disk. Raises InputError unless `values` holds real
    numbers and its examples have `expected_shape`; a flat shape matches any shape of its size.
    """
    if not (hasattr(values, "read_direct") and values.ndim == 2):
        try:
            values = to_numpy(values)
        except ValueError as error:
            raise InputError(f"The examples of {name} differ in shape; pool them first.") from error
    if values.dtype.kind not in "fiub":
        raise InputError(f"{name} must hold real numbers, not {values.dtype}.")
    if values.ndim < 2 or 0 in values.shape:
        raise InputError(f"{name} must have the shape (examples, ...), not {values.shape}.")
    shape = tuple(values.shape[1:])
    if expected_shape is not None and shape != expected_shape:
        is_either_flat = 1 in (len(shape), len(expected_shape))
        if not is_either_flat or np.prod(shape) != np.prod(expected_shape):
            raise InputError(
                f"One example of {name} has the shape {shape}, but one of the concept has "
                f"{expected_shape}. Take both from the same layer, with the same pooling."
            )
    return (values if values.ndim == 2 else values.reshape(len(values), -1)), shape


def select_centring_rows(pool_size: int) -> slice:
    """Return a sample of the pool, whose mean conditions the products as well as the full mean."""
    return slice(None, None, 1 + pool_size // _MAX_CENTRING_ROW_COUNT)


class RowStack:
    """Vertically stacked blocks. The first is the pool, on whose sample mean rows are centred."""

    def __init__(self, blocks: Sequence[RowBlock]) -> None:
        self.blocks = list(blocks)
        self.block_starts = np.cumsum([0, *map(len, blocks)])
        self.row_count = int(self.block_starts[-1])
        self.width: int = blocks[0].rows.shape[1]
        self.dtype = np.result_type(np.float32, *(block.rows.dtype for block in blocks))

    def get_block_indices(self, index: int) -> Array:
        """Return the row indices of the block at `index`."""
        return np.arange(self.block_starts[index], self.block_starts[index + 1])

    def _locate_rows(self, indices: Array) -> list[tuple[RowBlock, int | slice | Array]]:
        """Return each row's block and its index into that block's `rows`."""
        block_indices = np.searchsorted(self.block_starts, indices, side="right") - 1
        offsets = indices - self.block_starts[block_indices]
        return [
            (self.blocks[k], self.blocks[k].get_source_index(offset))
            for k, offset in zip(block_indices, offsets, strict=True)
        ]

    def read_rows(self, indices: Array) -> Array:
        """Return the uncentred rows, (len(indices), width)."""
        rows = np.empty((len(indices), self.width), self.dtype)
        for k, (block, source_index) in enumerate(self._locate_rows(indices)):
            rows[k] = block.rows[source_index]
        return rows

    def read_centred_columns(self, columns: slice, dtype: DTypeLike) -> Array:
        """Return the centred `columns`, (row_count + 1, columns). The last row is the origin."""
        centred = np.empty((self.row_count + 1, columns.stop - columns.start), dtype)
        for index, block in enumerate(self.blocks):
            values = block.read_slice(columns=columns)
            if index == 0:
                centre = values[select_centring_rows(len(values))].mean(axis=0, dtype=np.float64)
                centre = centre.astype(np.result_type(dtype, self.dtype))
                centred[-1] = -centre
            target = centred[self.block_starts[index] : self.block_starts[index + 1]]
            np.subtract(values, centre, out=target, casting="same_kind")
        return centred

    def check_finite(self, sketch: Array) -> None:
        """Raise an InputError that names the first invalid example, unless `sketch` is finite."""
        candidates = np.flatnonzero(~np.isfinite(sketch[: self.row_count]).all(axis=1))
        if len(candidates) == 0:
            return
        # One invalid row of the pool makes the centre, and so every row of the sketch, non-finite.
        locations = self._locate_rows(candidates)
        invalid = ((block, i) for block, i in locations if not np.isfinite(block.rows[i]).all())
        block, source_index = next(invalid, locations[0])  # if none is, a product has overflowed
        raise InputError(
            f"Row {source_index} of {block.name} holds NaN, infinite or overflowing values. "
            "Remove that example or fix what produced it."
        )
