"""Editing the image in a model input of any framework, after all preprocessing."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from cavcore.concepts.transplants.base import Box, Sample
from cavcore.datasets.example_set import Examples
from cavcore.datasets.in_memory import LazyItems
from cavcore.datasets.model_inputs import map_parts
from cavcore.extraction.batching import get_largest_part
from cavcore.extraction.image_layout import view_channels_last
from cavcore.utils.arrays import Array, to_numpy


def find_image(inputs: Any) -> Array | None:
    """Return a view (height, width, channels) of the image in one example's input, or None."""
    return view_channels_last(to_numpy(get_largest_part(inputs)))


def get_image(inputs: Any) -> Array:
    """Like `find_image`, for an input that is known to hold one."""
    image = find_image(inputs)
    assert image is not None
    return image


class Patch(NamedTuple):
    """Pixels (rows, columns, channels) to paste into `box`, and which of them if not all."""

    box: Box
    pixels: Array
    mask: Array | None = None

    def paste_into(self, inputs: Any) -> Any:
        """Return an edited copy of one example's model input."""
        original = get_largest_part(inputs)
        values = np.array(to_numpy(original))
        where = True if self.mask is None else self.mask[..., None]
        np.copyto(get_image(values)[self.box], self.pixels, "unsafe", where)
        edited = original.new_tensor(values) if hasattr(original, "new_tensor") else values
        return map_parts(lambda part: edited if part is original else part, inputs)


class ImageSample(NamedTuple):
    """Examples of one shape, with their model inputs."""

    sample: Sample
    inputs: list[Any]

    def _make_set(self, count: int, get_input: Callable[[int], Any]) -> Examples:
        items = LazyItems(count, get_input)
        return Examples(self.sample.examples.key, "encoded", items, np.arange(count))

    @property
    def encoded(self) -> Sample:
        """The sample, whose examples need not be decoded again."""
        examples = self._make_set(len(self.inputs), self.inputs.__getitem__)
        return self.sample._replace(examples=examples)

    @property
    def images(self) -> list[Array]:
        """Each example's image (height, width, channels)."""
        return list(map(get_image, self.inputs))

    def cut_patches(self, indices: Array, boxes: Sequence[Box]) -> list[Patch]:
        """Return the content of each of `boxes` in the example with the corresponding index."""
        pairs = zip(indices, boxes, strict=True)
        return [Patch(box, get_image(self.inputs[index])[box]) for index, box in pairs]

    def paste_patches(self, indices: Array, patches: Sequence[Patch]) -> Examples:
        """Return the examples at `indices`, each with its patch. They are made on demand."""
        return self._make_set(
            len(patches), lambda k: patches[k].paste_into(self.inputs[indices[k]])
        )
