"""Reading a layer's output as a coarse grid over the image, for CNNs and vision transformers."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from cavcore.concepts.transplants.base import Sample
from cavcore.concepts.transplants.image_inputs import get_image
from cavcore.concepts.transplants.positions import (
    Location,
    limit_channels,
    select_layouts,
)
from cavcore.datasets.example_set import Examples
from cavcore.extraction.image_layout import reshape_to_image
from cavcore.extraction.pooling import reshape_to_grid
from cavcore.extraction.runner import ModelRunner
from cavcore.extraction.source import Layout
from cavcore.utils.arrays import Array

_MIN_GRID_SIZE, _MAX_GRID_SIZE = 3, 16  # cells along each axis
_MAX_CELL_ASPECT_RATIO = 1.5
# The last resort, for a model that has no grid or that discards the concept at once.
_INPUT_LAYOUT = Layout("input", (), None)
_SUBCELL_COUNT = 2  # along each axis of a cell of the input


def _count_cells(size: int) -> int:
    return math.ceil(size / math.ceil(size / _MAX_GRID_SIZE))


def _make_pooling_matrix(size: int, cell_count: int) -> Array:
    """Return the matrix (`cell_count`, `size`) that averages an axis into equal cells."""
    edges = np.linspace(0, size, cell_count + 1)[:, None]
    overlaps = np.minimum(edges[1:], np.arange(size) + 1) - np.maximum(edges[:-1], np.arange(size))
    return (overlaps.clip(0) * cell_count / size).astype(np.float32)


def _pool_grids(grids: Array, shape: Sequence[int]) -> Array:
    """Average `grids` (examples, rows, columns, channels) to `shape` (rows, columns)."""
    row_weights, column_weights = map(_make_pooling_matrix, grids.shape[1:3], shape)
    rows = row_weights @ grids.reshape(*grids.shape[:2], -1)
    return column_weights @ rows.reshape(len(grids), -1, *grids.shape[2:])


class GridReader:
    """Reads layers for images of the size `image_shape` (height, width)."""

    def __init__(self, runner: ModelRunner, image_shape: Sequence[int]) -> None:
        self._runner, self._image_shape = runner, image_shape
        self.grid_shapes: dict[str, tuple[int, ...]] = {}  # of the layers that have been read

    def _index_positions(self, shape: tuple[int, ...], channel_axis: int | None) -> Array | None:
        """Return the index of a layer's position at each row and column, or None."""
        if channel_axis is None or len(shape) < 2:
            return None
        position_shape = np.delete(shape, channel_axis)
        indices = np.arange(position_shape.prod()).reshape(position_shape)
        grid = reshape_to_image(indices, *self._image_shape)
        if grid is None or min(grid.shape) < _MIN_GRID_SIZE:
            return None
        # Attention may also have two axes of positions, which are not rows and columns.
        low, high = sorted(np.divide(self._image_shape, grid.shape))
        return grid if 1 <= low <= high < _MAX_CELL_ASPECT_RATIO * low else None

    def list_layouts(self) -> list[Layout]:
        """Return the layers to search."""
        layouts = self._runner.plain_layouts
        grids = [x for x in layouts if self._index_positions(x.shape, x.channel_axis) is not None]
        return [*select_layouts(grids), _INPUT_LAYOUT]

    def _pool_cells(self, layout: Layout, values: Array) -> Array | None:
        """Return a batch of a layer's output as (examples, cells, channels), or None."""
        if (positions := self._index_positions(values.shape[1:], layout.channel_axis)) is None:
            return None
        grids = reshape_to_grid(values, layout.channel_axis)[:, positions.flat[0] :]
        shape = self.grid_shapes[layout.name] = tuple(map(_count_cells, positions.shape))
        cells = _pool_grids(grids.reshape(len(grids), *positions.shape, -1), shape)
        return limit_channels(cells.reshape(len(grids), math.prod(shape), -1))

    def _pool_pixels(self, inputs: Any) -> Array:
        """Return the colors of the parts of each cell of an image, as (cells, channels)."""
        shape = tuple(_count_cells(size // _SUBCELL_COUNT) for size in self._image_shape)
        self.grid_shapes[_INPUT_LAYOUT.name] = shape
        (parts,) = _pool_grids(get_image(inputs)[None], np.multiply(shape, _SUBCELL_COUNT).tolist())
        cells = parts.reshape(shape[0], _SUBCELL_COUNT, shape[1], -1).swapaxes(1, 2)
        return limit_channels(cells.reshape(math.prod(shape), -1))

    def _read_cells(self, examples: Examples, layout: Layout) -> list[Array] | None:
        if layout is _INPUT_LAYOUT:
            return list(map(self._pool_pixels, examples.load_items()))
        bags: dict[int, Array] = {}
        for batch in self._runner.read_batches(examples, [layout], None):
            if (cells := self._pool_cells(layout, batch.values[0])) is None:
                return None
            bags.update(zip(batch.indices, cells, strict=True))
        return [bags[index] for index in sorted(bags)]

    def read_bags(self, sample: Sample, layout: Layout) -> list[Array] | None:
        """Return each encoded example's cells (cells, channels), or None without a grid."""
        return self._read_cells(sample.examples, layout)

    def score_examples(self, location: Location, examples: Examples) -> Array:
        """Return the detector's highest score in each of the encoded `examples`."""
        return location.score_bags(self._read_cells(examples, location.layout))

    def make_batch_scorer(self, location: Location) -> Callable[[Array], Array] | None:
        """Return the same for a batch of the layer's output. Pasted pixels need no such check."""
        if location.layout is _INPUT_LAYOUT:
            return None
        return lambda values: location.score_bags(self._pool_cells(location.layout, values))
