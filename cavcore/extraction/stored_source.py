"""The activation source for activations and gradients that were computed outside cavcore."""

import math
import re
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from cavcore.config.inputs import Layer, Setup
from cavcore.datasets.example_set import Examples
from cavcore.datasets.in_memory import StackedInputs
from cavcore.extraction.source import LayerBatch, Layout, ProvidedModel, expand_layer_patterns
from cavcore.utils.errors import InputError, format_values
from cavcore.utils.threads import make_slices

_MAX_BATCH_VALUE_COUNT = 1 << 23  # at the widest layer


def _check_stored(examples: Examples) -> None:
    if examples.kind != "stored":
        raise InputError(
            f"{examples.key}: with model.source='activations', a set must be an .npz or .h5 file."
        )


def _get_arrays(examples: Examples, layer_names: Sequence[str]) -> list[Any]:
    _check_stored(examples)
    return [examples.items.get_layer(name) for name in layer_names]


def _expand_patterns_in_order(layers: Sequence[Layer], stored: Any) -> list[Layer]:
    """Replace each pattern by its matches, ordered from the model's input to its output.

    The findings use the last layer, and there is no forward pass to show which that is. Names that
    differ only in their numbers are sorted numerically; others keep the order of the file.
    """
    expanded: list[Layer] = []
    for layer in layers:
        matches = expand_layer_patterns([layer], stored.layers)
        names = [str(match.name) for match in matches]
        if len({re.sub(r"\d+", "0", name) for name in names}) == 1:
            matches.sort(key=lambda match: list(map(int, re.findall(r"\d+", str(match.name)))))
        elif stored.in_memory is None and not str(stored.source).lower().endswith(".npz"):
            raise InputError(
                f"layers: {layer.name!r} matches {format_values(names)}, and {stored.source} "
                "does not keep their order. List them from the input to the output."
            )
        expanded += [match for match in matches if match not in expanded]
    return expanded


class StoredSource:
    """Reads layer values from stored arrays. Implements `ActivationSource`."""

    def __init__(self, setup: Setup, pool: Examples) -> None:
        _check_stored(pool)
        self._pool = pool
        self.layers = _expand_patterns_in_order(setup.layers, pool.items)
        self._layer_names = [str(layer.name) for layer in self.layers]
        self.layouts = self._read_layouts(self._layer_names)

    def _read_layouts(self, names: Sequence[str]) -> list[Layout]:
        arrays = zip(names, _get_arrays(self._pool, names), strict=True)
        return [Layout(name, tuple(array.shape[1:]), None) for name, array in arrays]

    def list_layouts(self) -> list[Layout]:
        """Return the layout of every array of the random pool."""
        return self._read_layouts(self._pool.items.layers)

    def check_examples(self, examples: Examples) -> None:
        """Raise `InputError` unless `examples` has a stored array for each layer."""
        _get_arrays(examples, self._layer_names)

    def read_batches(
        self,
        examples: Examples,
        layers: Sequence[int],
        class_index: int | None,
        include_outputs: bool = False,
        pooled_channel_axes: Sequence[int | None] = (),
    ) -> Iterator[LayerBatch]:
        """Yield the stored values, which are gradients for a class's set and else activations."""
        arrays = tuple(_get_arrays(examples, [self._layer_names[layer] for layer in layers]))
        max_width = max(math.prod(array.shape[1:]) for array in arrays)
        for rows in make_slices(len(examples), _MAX_BATCH_VALUE_COUNT // max_width):
            values = list(StackedInputs(arrays)[examples.indices[rows]])
            yield LayerBatch(np.arange(rows.start, rows.stop), values, [None] * len(values), None)

    def close(self) -> None:
        """Do nothing, because this source changes no state."""


def open_source(
    setup: Setup, pool: Examples, _provided: ProvidedModel, _functions: Any
) -> StoredSource:
    """Return the source for `model.source: activations`."""
    return StoredSource(setup, pool)
