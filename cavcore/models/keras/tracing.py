"""Tracing a forward pass to find a Keras model's layers, their shapes and their channel axes."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack
from typing import Any

import keras

from cavcore.extraction import tracing
from cavcore.extraction.outputs import get_float_tensors
from cavcore.extraction.tracing import LayerTrace, TracedTensor
from cavcore.models.keras._compat import get_child_layers
from cavcore.models.keras.hooks import OutputActivation
from cavcore.utils.errors import InputError, format_values, suggest_choices


def _iterate_named_layers(model: Any, prefix: str = "") -> Iterator[tuple[str, Any]]:
    for layer in get_child_layers(model):
        yield prefix + layer.name, layer
        yield from _iterate_named_layers(layer, f"{prefix}{layer.name}.")


def get_layer_name(model: Any, layer: Any) -> str:
    """Return the name of `layer`, which is a name, an index into `model.layers` or a layer."""
    if isinstance(layer, str):
        return layer
    if isinstance(layer, keras.Layer):
        for name, candidate in _iterate_named_layers(model):
            if candidate is layer:
                return name
        raise InputError(f"The layer {layer.name!r} is not part of the model.")
    return tracing.resolve_layer_index(
        layer, [child.name for child in getattr(model, "layers", [])]
    )


class LayerTracer(LayerTrace):
    """A `LayerHook` that records each layer call in a forward pass of two examples.

    A nested layer is named `outer.inner`. Mixed precision is disabled until `cleanup` closes.
    `activations` is the list that `install_hooks` fills during the same pass.
    """

    def __init__(self, model: Any, cleanup: ExitStack, activations: list[OutputActivation]) -> None:
        for name, layer in _iterate_named_layers(model):
            if getattr(layer, "stateful", False):
                raise InputError(
                    f"The layer {name!r} is stateful, so its output depends on earlier inputs. "
                    "Build the model with stateful=False."
                )
        super().__init__({})
        self._model, self._cleanup, self._activations = model, cleanup, activations
        self._head: Any = None  # the last leaf layer that has weights
        self._activation_count_before_head = 0
        self._call_stack: list[str] = []
        self._depth = 0  # number of finished calls
        self._names_by_id: dict[int, str] = {}
        self._is_channels_last = True
        self.layers: dict[str, Any] = {}

    def _assign_name(self, layer: Any) -> str:
        if id(layer) not in self._names_by_id:
            name = ".".join(self._call_stack)
            if name in self._names_by_id.values():
                name += f"#{len(self._names_by_id)}"
            self._names_by_id[id(layer)] = name
        return self._names_by_id[id(layer)]

    def __call__(self, layer: Any, call: Callable[[], Any]) -> Any:
        """Run and record one layer call."""
        if layer.dtype_policy.name.startswith("mixed_"):
            self._cleanup.callback(setattr, layer, "dtype_policy", layer.dtype_policy)
            layer.dtype_policy = layer.variable_dtype
        if layer is self._model:
            return call()
        self._call_stack.append(layer.name)
        name = self._assign_name(layer)
        activation_count, depth_before = len(self._activations), self._depth
        output = call()
        self._call_stack.pop()
        if depth_before == self._depth and layer.weights:
            self._head, self._activation_count_before_head = layer, activation_count
        if data_format := getattr(layer, "data_format", None):
            self._is_channels_last = data_format == "channels_last"
        elif isinstance(layer, keras.layers.Permute | keras.layers.Dense):
            self._is_channels_last = isinstance(layer, keras.layers.Dense)
        self._depth += 1
        tensors = {}
        for key, tensor in get_float_tensors(output).items():
            axis = 1 if data_format == "channels_first" else None
            axis = len(tensor.shape) - 1 if self._is_channels_last else axis
            tensors[key] = TracedTensor(tuple(tensor.shape), axis, self._depth)
        self._calls.setdefault(name, []).append(tensors)
        self.layers[name] = layer
        return output

    @property
    def has_output_activation(self) -> bool:
        """Whether a softmax or sigmoid ran in or after the last layer that has weights."""
        if len(self._activations) > self._activation_count_before_head:
            return True
        name = getattr(getattr(self._head, "activation", None), "__name__", "")
        return name.startswith(("sigmoid", "softmax"))

    def _resolve_name(self, name_or_index: str | int) -> str:
        """Return a layer's full name. A nested layer's own name suffices if it is unique."""
        name = get_layer_name(self._model, name_or_index)
        if name in self.layers:
            return name
        matches = [full_name for full_name, layer in self.layers.items() if layer.name == name]
        if len(matches) > 1:
            choices = format_values(matches)
            raise InputError(f"Several layers are named {name!r}. Say which: {choices}.")
        if not matches:
            hint = suggest_choices(name, self.layers)
            raise InputError(f"The model calls no layer {name!r}. {hint}")
        return matches[0]

    def _select_output(self, name: str, call: int) -> int | str:
        keys = format_values(self._calls[name][call - 1])
        raise InputError(
            f"The layer {name!r} returns several tensors. Say which with `output`: {keys}."
        )

    def _find_axes(self, name: str, call: int, key: int | str) -> tuple[int | None, int | None]:
        shape, channel_axis, _ = self._calls[name][call - 1][key]
        return 0 if shape[:1] == (tracing.TRACE_BATCH_SIZE,) else None, channel_axis
