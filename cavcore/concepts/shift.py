"""The records that steering, erasing and locating need for one concept at one layer.

The field names of `Eraser` and `Locator` are part of the format of `cavs/<layer>.h5`.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from cavcore.extraction.metadata import Site
from cavcore.extraction.pooling import Pooler, make_channel_axis_error, reshape_to_grid
from cavcore.utils.arrays import Array
from cavcore.utils.errors import InputError


def reshape_pooled_rows(pooler: Pooler, rows: Array) -> Array:
    """Reshape the pooled rows of one or more examples to (examples, positions, channels).

    Only a flattened layer has more than one position.
    """
    channel_axis = pooler.channel_axis if pooler.pooling == "flatten" else None
    return reshape_to_grid(rows.reshape(-1, *pooler.shape), channel_axis)


@dataclass(frozen=True)
class Shift:
    """The mean difference between a concept's examples and its negatives at a layer."""

    vector: Array  # in the pooled layer's shape
    negatives_mean: Array  # in the same shape
    pooler: Pooler
    site: Site | None  # None in a study of stored activations

    @property
    def vector_grid(self) -> Array:
        """`vector` as (positions, channels)."""
        return reshape_pooled_rows(self.pooler, self.vector)[0]

    @property
    def negatives_mean_grid(self) -> Array:
        """`negatives_mean` as (positions, channels)."""
        return reshape_pooled_rows(self.pooler, self.negatives_mean)[0]


class Eraser(NamedTuple):
    """A projection that removes a concept.

    With x the channels at a position minus the negatives' mean, it subtracts
    `x @ detectors.T @ directions`. It then projects `rest` out of all positions jointly.
    """

    detectors: Array  # (rank, channels)
    directions: Array  # (rank, channels)
    rest: Array  # (positions, channels): the shift's residual after the first step; norm 1 or 0


class Erasure(NamedTuple):
    """An eraser, with the shift that defines its origin and the positions that it edits."""

    shift: Shift
    eraser: Eraser


class Locator(NamedTuple):
    """A linear probe for a concept's strength at each position: `channels @ weights - offset`.

    The mean over the positions is 0 for the negatives, and 1 for the concept's examples.
    """

    weights: Array  # (channels,)
    offsets: Array  # (positions,), or (1,) for a pooled layer

    def compute_strength_map(self, pooler: Pooler, values: Array, mask: Array | None) -> Array:
        """Return the strengths (examples, *positions) for a batch of unpooled activations.

        The strength is 0 where `mask` (examples, positions) is false. Raise `InputError` if the
        layer has no positions, or if its channel axis is unknown.
        """
        if pooler.channel_axis is None:
            if values.ndim > 2:
                raise make_channel_axis_error(pooler.name, values.shape[1:])
            raise InputError(f"The layer {pooler.name!r} has no positions. Use an earlier layer.")
        grid = reshape_to_grid(values, pooler.channel_axis)
        _, position_count, channel_count = grid.shape
        if channel_count != len(self.weights):
            pooler.check_shape(values.shape[1:])
        offsets = self.offsets if len(self.offsets) == position_count else self.offsets.mean()
        strengths = grid @ self.weights - offsets
        if mask is not None and mask.shape == strengths.shape:
            strengths *= mask
        return strengths.reshape(np.delete(values.shape, pooler.channel_axis + 1))
