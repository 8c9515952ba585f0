"""The interface of a source of activations and gradients: a model or stored arrays."""

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, Protocol

from cavcore.config.inputs import Layer
from cavcore.datasets.example_set import Examples
from cavcore.extraction.metadata import Site, TrainingMetadata
from cavcore.utils.arrays import Array
from cavcore.utils.errors import InputError, suggest_choices


class InMemoryModel(NamedTuple):
    """A model object that the caller passed to the Python API."""

    module: Any
    preprocess: Callable[[Any], Any] | None = None


class TrainedModel(NamedTuple):
    """A model that the study trained."""

    weights: Mapping[str, Array]
    training: TrainingMetadata


ProvidedModel = InMemoryModel | TrainedModel | None  # None if the model is loaded from the config


class Layout(NamedTuple):
    """The shape and location of a layer's output, without the batch axis."""

    name: str
    shape: tuple[int, ...]
    channel_axis: int | None  # None if unknown
    depth: int = 0  # rank of the layer in execution order
    site: Site | None = None  # None for stored arrays


class LayerBatch(NamedTuple):
    """The activations or gradients of one batch."""

    indices: Array  # of the examples in their set
    values: list[Array]  # for each layer, with the batch axis first
    masks: Sequence[Array | None]  # for each layer, the (examples, positions) token mask
    outputs: Array | None  # see `Targets.select_stored_outputs`; None for stored arrays


class ActivationSource(Protocol):
    """Provides the activations and gradients of a study's layers."""

    layers: list[Layer]  # the study's layers, after pattern expansion
    layouts: list[Layout]  # one for each of `layers`

    def list_layouts(self) -> list[Layout]:
        """Return the layout of every available layer, including those outside the study."""

    def check_examples(self, examples: Examples) -> None:
        """Raise `InputError` if this source cannot read `examples`."""

    def read_batches(
        self,
        examples: Examples,
        layers: Sequence[int],
        class_index: int | None,
        include_outputs: bool = False,
        pooled_channel_axes: Sequence[int | None] = (),
    ) -> Iterator[LayerBatch]:
        """Yield the gradients of the study's class `class_index`, or activations if it is None.

        `layers` are indices into `self.layers`. Without `include_outputs`, a forward pass may stop
        after the last of them. If a layer's entry in `pooled_channel_axes` is not None, the source
        may mean-pool all its other axes to size 1 before it copies the values from the device.
        """

    def close(self) -> Any:
        """Restore the state of the model and of the process."""


def expand_layer_patterns(layers: Sequence[Layer], names: Sequence[str]) -> list[Layer]:
    """Replace each pattern by the `names` that match it. A `*` matches any text without a dot.

    Raise `InputError` for a pattern without a match.
    """
    expanded: list[Layer] = []
    for layer in layers:
        if isinstance(layer.name, int) or "*" not in layer.name or layer.name in names:
            matches = [layer]
        else:
            pattern = re.compile("[^.]*".join(map(re.escape, re.split(r"\*+", layer.name))))
            matches = [layer.replace(name=name) for name in names if pattern.fullmatch(name)]
        if not matches:
            raise InputError(
                f"layers: no layer matches {layer.name!r}, in which * does not match a dot. "
                + suggest_choices(layer.name, names)
            )
        expanded += [match for match in matches if match not in expanded]
    return expanded
