"""Reducing a layer's output to one vector per example."""

import math
from dataclasses import dataclass
from typing import Self

import numpy as np

from cavcore.config.inputs import Layer
from cavcore.extraction.metadata import SetMetadata
from cavcore.extraction.source import Layout
from cavcore.utils.arrays import Array
from cavcore.utils.errors import InputError


def fit_mask(mask: Array | None, example_count: int, position_count: int) -> Array:
    """Return a layer's (examples, positions) token mask, which is all true if `mask` is None.

    Trailing padding is cropped, because a model may drop the padding that it added itself.
    """
    if mask is None or position_count == 1:
        return np.ones((example_count, position_count), bool)
    return mask if mask[:, position_count:].any() else mask[:, :position_count]


def reshape_to_grid(values: Array, channel_axis: int | None) -> Array:
    """Return a batch as (examples, positions, channels), with one position if the axis is None."""
    if channel_axis is None or values.ndim <= channel_axis + 1:
        return values.reshape(len(values), 1, -1)
    grid = np.moveaxis(values, channel_axis + 1, -1)
    return grid.reshape(len(grid), -1, grid.shape[-1])


@dataclass(frozen=True)
class Pooler:
    """Converts a batch of one layer's values to float32 rows."""

    name: str  # of the layer
    pooling: str
    channel_axis: int | None  # of one example; may be None for a flattened layer
    shape: tuple[int, ...]  # of one example, after pooling

    @classmethod
    def from_metadata(cls, metadata: SetMetadata) -> Self:
        """Return the pooler that produced the rows which `metadata` describes."""
        return cls(metadata.layer, metadata.pooling, metadata.channel_axis, metadata.shape)

    @property
    def width(self) -> int:
        """The number of values in a row."""
        return math.prod(self.shape)

    @property
    def pooled_channel_axis(self) -> int | None:
        """The channel axis under mean pooling, and None otherwise."""
        return self.channel_axis if self.pooling == "mean" else None

    def __call__(self, values: Array, mask: Array | None, gradients: bool) -> Array:
        """Return the (examples, width) rows of `values`, excluding the padding of `mask`.

        If `values` are `gradients`, they are summed over the pooled positions. That gives the
        derivative for adding a CAV at each of those positions.
        """
        if self.pooling != "flatten":
            values = self._pool_grid(reshape_to_grid(values, self.channel_axis), mask, gradients)
        self.check_shape(values.shape[1:])
        with np.errstate(over="ignore"):
            return np.ascontiguousarray(values.reshape(len(values), -1), np.float32)

    def check_shape(self, shape: tuple[int, ...]) -> None:
        """Raise `InputError` unless `shape` is the expected shape of one pooled example."""
        if shape != self.shape:
            raise InputError(
                f"The layer {self.name!r} has the shape {shape} for one example and "
                f"{self.shape} for another. Examples of different sizes need pooling: mean, max, "
                "cls or last; and all sets must come from the same model."
            )

    def select_positions(
        self, example_count: int, position_count: int, mask: Array | None
    ) -> Array:
        """Return a boolean (examples, positions) array of the positions that are pooled."""
        mask = fit_mask(mask, example_count, position_count)
        if self.pooling in ("cls", "last"):
            return np.arange(position_count) == self._find_token(mask)[:, None] % position_count
        return mask

    def broadcast_shift(self, shift: Array, shape: tuple[int, ...], mask: Array | None) -> Array:
        """Return the array to add to a batch of `shape` so that its rows change by `shift`."""
        if self.pooling == "flatten" or self.channel_axis is None:
            return shift.reshape(1, *self.shape)
        grid_shape = list(shape)
        del grid_shape[self.channel_axis + 1]
        is_pooled = self.select_positions(grid_shape[0], math.prod(grid_shape[1:]), mask)
        channels_last = (is_pooled[:, :, None] * shift).reshape(*grid_shape, -1)
        return np.moveaxis(channels_last, -1, self.channel_axis + 1)

    def _find_token(self, mask: Array) -> Array:
        """Return the index of each example's first token, or the negative index of its last."""
        return mask.argmax(axis=1) if self.pooling == "cls" else -1 - mask[:, ::-1].argmax(axis=1)

    def _pool_grid(self, grid: Array, mask: Array | None, is_gradient: bool) -> Array:
        mask = fit_mask(mask, *grid.shape[:2])
        if mask.shape != grid.shape[:2]:
            raise InputError(
                f"The layer {self.name!r} has {grid.shape[1]} positions but the attention mask has "
                f"{mask.shape[1]}, so padding cannot be excluded. Do not pad in `preprocess`."
            )
        if self.pooling in ("cls", "last"):
            return grid[np.arange(len(grid)), self._find_token(mask)]
        is_token = True if mask.all() else mask[:, :, None]
        if self.pooling == "max" and not is_gradient:
            return np.max(grid.astype(np.float32, copy=False), 1, where=is_token, initial=-np.inf)
        total = grid.sum(axis=1, where=is_token, dtype=np.float64)
        return total if is_gradient else total / mask.sum(axis=1, keepdims=True)


def make_channel_axis_error(layer_name: str, shape: tuple[int, ...]) -> InputError:
    """Return the error for a layer whose channel axis is needed but unknown."""
    return InputError(
        f"The channel axis of the layer {layer_name!r}, of shape {('batch', *shape)}, is "
        f"ambiguous. Write the layer as {{name: {layer_name}, channel_axis: 1}}, or use -1 if the "
        "channels are last."
    )


def resolve_pooling(layer: Layer, shape: tuple[int, ...], example_kind: str) -> str:
    """Return the layer's configured or default pooling. A vector is never pooled."""
    if len(shape) < 2:
        return "flatten"
    return layer.pooling or ("mean" if example_kind == "texts" else "flatten")


def make_pooler(layer: Layer, layout: Layout, example_kind: str) -> Pooler:
    """Return the pooler for `layer`. Raise `InputError` if its options do not fit `layout`."""
    shape, axis = layout.shape, layout.channel_axis
    if len(shape) < 2:
        return Pooler(layout.name, "flatten", None, shape)
    pooling = resolve_pooling(layer, shape, example_kind)
    description = f"the layer {layout.name!r}, of shape {('batch', *shape)}"
    if layer.channel_axis is not None:
        if not 1 <= abs(layer.channel_axis) <= len(shape):
            raise InputError(
                f"channel_axis={layer.channel_axis} is not an axis after the batch axis of "
                f"{description}."
            )
        axis = layer.channel_axis % (len(shape) + 1) - 1
    if pooling == "flatten":
        return Pooler(layout.name, pooling, axis, shape)
    if axis is None:
        raise make_channel_axis_error(layout.name, shape)
    if pooling in ("cls", "last") and len(shape) != 2:
        raise InputError(f"pooling={pooling!r} needs a sequence of tokens, not {description}.")
    return Pooler(layout.name, pooling, axis, (shape[axis],))
