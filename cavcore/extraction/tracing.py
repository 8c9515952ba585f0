"""The layer calls of a traced forward pass in any framework, and the layouts derived from them."""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from contextlib import suppress
from numbers import Integral
from typing import Any, NamedTuple

from cavcore.config.inputs import Layer
from cavcore.extraction.metadata import Site
from cavcore.extraction.source import Layout
from cavcore.utils.errors import InputError, format_values

TRACE_BATCH_SIZE = 2


class TracedTensor(NamedTuple):
    """A tensor that a layer returned. `shape` and `channel_axis` include the batch axis."""

    shape: tuple[int, ...]
    channel_axis: int | None
    depth: int  # the number of layer calls that had finished, including this one


TracedOutput = dict[int | str, TracedTensor]  # by the keys of `get_float_tensors`
TracedCalls = dict[str, list[TracedOutput]]  # by layer name; the model itself may be ""


def resolve_layer_index(index: Any, child_names: Sequence[str]) -> str:
    """Return `child_names[index]`. Raise `InputError` unless `index` is an integer in range."""
    if not isinstance(index, Integral) or isinstance(index, bool):
        raise InputError(f"A layer must be a name, an index or a layer object, not {index!r}.")
    if not -len(child_names) <= int(index) < len(child_names):
        raise InputError(f"There is no layer {index}: the model has {len(child_names)} children.")
    return child_names[int(index)]


class LayerTrace(ABC):
    """The layer calls for a batch of two copies of an example. Call numbers are 1-based."""

    def __init__(self, calls: TracedCalls) -> None:
        self._calls = calls
        self.requested_names: list[str] = []  # of the layouts that `get_layout` has returned

    @abstractmethod
    def _resolve_name(self, name_or_index: str | int) -> str:
        """Return the full name of a layer. Raise `InputError` unless the model calls it."""

    @abstractmethod
    def _select_output(self, name: str, call: int) -> int | str:
        """Return the key of the default tensor of a call that returns several."""

    @abstractmethod
    def _find_axes(self, name: str, call: int, key: int | str) -> tuple[int | None, int | None]:
        """Return the batch axis and the channel axis of a tensor, or None for an unknown one."""

    def get_call_counts(self) -> dict[str, int]:
        """Return the number of calls in one forward pass, by layer name."""
        return {name: len(calls) for name, calls in self._calls.items() if name}

    def compute_max_output_size(self) -> int:
        """Return the number of values per example in the largest traced tensor."""
        outputs = (output for calls in self._calls.values() for output in calls)
        sizes = (math.prod(tensor.shape) for output in outputs for tensor in output.values())
        return max(sizes, default=TRACE_BATCH_SIZE) // TRACE_BATCH_SIZE

    def list_plain_layouts(self) -> list[Layout]:
        """Return the layouts of the layers that are called once and return one tensor."""
        layouts = []
        for name, calls in self._calls.items():
            if name and len(calls) == len(calls[0]) == 1:
                with suppress(InputError):  # it has no batch axis
                    layouts.append(self._build_layout(Layer(name=name)))
        return layouts

    def get_layout(self, layer: Layer) -> Layout:
        """Return the layout of `layer`. Raise `InputError` if it cannot be captured."""
        layout = self._build_layout(layer)
        self.requested_names.append(layout.name)
        return layout

    def _build_layout(self, layer: Layer) -> Layout:
        name = self._resolve_name(layer.name)
        call, call_count = layer.call or 1, len(self._calls[name])
        if (layer.call is None and call_count > 1) or not 1 <= call <= call_count:
            raise InputError(
                f"The layer {name!r} is called {call_count} times in one forward pass. "
                f"Say which with `call`, from 1 to {call_count}."
            )
        tensors, key = self._calls[name][call - 1], layer.output
        if not tensors or (key is not None and key not in tensors):
            detail = f" as output {key!r}, only as {format_values(tensors)}" if tensors else ""
            raise InputError(f"The layer {name!r} returns no floating-point tensor{detail}.")
        if key is None:
            key = self._select_output(name, call) if len(tensors) > 1 else next(iter(tensors))
        batch_axis, channel_axis = self._find_axes(name, call, key)
        if batch_axis is None:
            raise InputError(f"The layer {name!r} has no batch axis. Select another layer.")
        shape, _, depth = tensors[key]
        axes = [axis for axis in range(len(shape)) if axis != batch_axis]
        channel_axis = axes.index(channel_axis) if channel_axis in axes else None
        site = Site(module=name, call=call, calls=call_count, output=key, batch_axis=batch_axis)
        return Layout(name, tuple(shape[axis] for axis in axes), channel_axis, depth, site)
