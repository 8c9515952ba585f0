"""Tracing a forward pass to find a torch model's layers: their call counts, shapes and axes."""

from contextlib import suppress
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn

from cavcore.datasets.model_inputs import list_parts, map_parts
from cavcore.extraction import tracing
from cavcore.extraction.batching import repeat_first_example
from cavcore.extraction.outputs import get_float_tensors, replace_tensor
from cavcore.extraction.tracing import TRACE_BATCH_SIZE, LayerTrace, TracedCalls, TracedTensor
from cavcore.models.torch._compat import is_exported, preserves_channel_axis
from cavcore.models.torch.outputs import OutputReader
from cavcore.models.torch.patching import add_forward_hooks
from cavcore.models.torch.wrappers import list_layer_names, make_unknown_layer_error
from cavcore.utils.errors import InputError, format_values

_CONVOLUTIONS = (nn.Conv1d, nn.Conv2d, nn.Conv3d, nn.ConvTranspose1d, nn.ConvTranspose2d)
_CHANNELS_FIRST = (*_CONVOLUTIONS, nn.BatchNorm2d, nn.BatchNorm3d, nn.GroupNorm)
_CHANNELS_LAST = (nn.Linear, nn.Embedding)
_RECURRENT = (nn.RNN, nn.LSTM, nn.GRU, nn.RNNCell, nn.LSTMCell, nn.GRUCell)
_AXIS_ATTRIBUTE = "cavcore_channel_axis"  # set on each traced tensor whose channel axis is known


def get_layer_name(model: nn.Module, layer: Any) -> str:
    """Return the qualified name of `layer`: a name, an index among the children, or a module.

    Raises an InputError if `model` has no such layer.
    """
    if isinstance(layer, nn.Module):
        for name, module in model.named_modules():
            if module is layer and name:
                return name
        raise InputError(f"The layer, a {type(layer).__name__}, is not part of the model.")
    names = list_layer_names(model)
    if not isinstance(layer, str):
        return tracing.resolve_layer_index(layer, [name for name in names if "." not in name])
    if layer not in names:
        raise make_unknown_layer_error(layer, names)
    return layer


def check_traceable(model: nn.Module) -> None:
    """Raise an InputError if `model` has a part whose submodules run no forward hooks."""
    if any(is_exported(m) or isinstance(m, torch.jit.ScriptModule) for m in model.modules()):
        raise InputError(
            "TorchScript and torch.export hide a model's layers. Use the original module."
        )


class _Tracer:
    """Records module outputs, and propagates the channel axis from the modules that define it."""

    def __init__(self) -> None:
        self.calls: dict[nn.Module, list[tracing.TracedOutput]] = {}
        self._depth = 0
        # By the number of axes: the shape and channel axis of the latest output that defined one.
        self._references: dict[int, tuple[torch.Size, int]] = {}

    def _infer_channel_axis(self, module: nn.Module, inputs: Any, tensor: Tensor) -> int | None:
        if isinstance(module, _CHANNELS_FIRST + _CHANNELS_LAST) or type(module) in _RECURRENT:
            axis = 1 if isinstance(module, _CHANNELS_FIRST) else tensor.ndim - 1
            self._references[tensor.ndim] = tensor.shape, axis
            return axis
        if hasattr(tensor, _AXIS_ATTRIBUTE):
            return getattr(tensor, _AXIS_ATTRIBUTE)
        if preserves_channel_axis(module) and inputs and hasattr(inputs[0], _AXIS_ATTRIBUTE):
            return getattr(inputs[0], _AXIS_ATTRIBUTE)
        if tensor.ndim not in self._references:
            return None
        shape, axis = self._references[tensor.ndim]
        differing_axes = [k for k in range(tensor.ndim) if tensor.shape[k] != shape[k]]
        if differing_axes == [axis]:
            return axis  # branches were concatenated along it
        # The tensor may have been transposed, so only a size that no other axis has is certain.
        matching_axes = [k for k, size in enumerate(tensor.shape) if size == shape[axis]]
        return matching_axes[0] if len(matching_axes) == 1 else None

    def record_output(self, module: nn.Module, inputs: Any, output: Any) -> None:
        """Record one call. This is a forward hook."""
        self._depth += 1
        tensors = {}
        for key, tensor in get_float_tensors(output).items():
            axis = self._infer_channel_axis(module, inputs, tensor) if tensor.ndim > 1 else None
            if axis is not None:
                setattr(tensor, _AXIS_ATTRIBUTE, axis)
            tensors[key] = TracedTensor(tuple(tensor.shape), axis, self._depth)
        self.calls.setdefault(module, []).append(tensors)


def _drop_last_token(batch: Any, length: int) -> Any:
    """Return `batch` with one token fewer in each part that has `length` tokens."""
    return map_parts(lambda part: part[:, :-1] if part.shape[1:2] == (length,) else part, batch)


class ModelTrace(LayerTrace):
    """The layers of `model`, from forward passes over `batch`, two copies of an example."""

    def __init__(self, model: nn.Module, batch: Any, reader: OutputReader) -> None:
        self._model, self._batch, self._reader = model, batch, reader
        self._modules = dict(model.named_modules(remove_duplicate=False))
        super().__init__(self._trace_calls(batch))
        self._shortened_calls: dict[int, TracedCalls] = {}  # by the length that was shortened

    @torch.no_grad()
    def _trace_calls(self, batch: Any) -> TracedCalls:
        tracer = _Tracer()
        with add_forward_hooks(self._model.modules(), tracer.record_output):
            self._reader.compute_outputs(self._model, batch)
        return {name: tracer.calls[m] for name, m in self._modules.items() if m in tracer.calls}

    @cached_property
    def _larger_batch_calls(self) -> TracedCalls:
        return self._trace_calls(repeat_first_example(self._batch, TRACE_BATCH_SIZE + 1))

    def _resolve_name(self, name_or_index: str | int) -> str:
        name = get_layer_name(self._model, name_or_index)
        if name not in self._calls:
            children = [other for other in self._modules if other.rpartition(".")[0] == name]
            advice = f"one inside it: {format_values(children)}" if children else "another layer"
            raise InputError(
                f"The layer {name!r} is never called, so no logit depends on it. Name {advice}."
            )
        return name

    @torch.enable_grad()
    def _select_output(self, name: str, call: int) -> int | str:
        """Return the key of the first of a call's tensors that the logits depend on.

        An LSTM, for example, may be read through its last state and not its sequence output.
        """
        calls: list[dict[int | str, Tensor]] = []

        def detach_output(_module: nn.Module, _inputs: Any, output: Any) -> Any:
            calls.append({key: part.detach() for key, part in get_float_tensors(output).items()})
            if len(calls) == call:
                for key, tensor in calls[-1].items():
                    output = replace_tensor(output, key, tensor.requires_grad_().clone())
            return output

        with self._modules[name].register_forward_hook(detach_output):
            total = self._reader.compute_outputs(self._model, self._batch).sum()
        tensors = calls[call - 1]
        if total.requires_grad:
            total.backward(inputs=list(tensors.values()))
        return min(tensors, key=lambda key: tensors[key].grad is None)

    def _find_axes(self, name: str, call: int, key: int | str) -> tuple[int | None, int | None]:
        shape, channel_axis, _ = self._calls[name][call - 1][key]
        if channel_axis is None:
            channel_axis = self._retrace_channel_axis(name, call, key)
        axes = [axis for axis, size in enumerate(shape) if size == TRACE_BATCH_SIZE]
        if axes != [0]:
            larger_shape = self._larger_batch_calls[name][call - 1][key].shape
            axes = [axis for axis in axes if larger_shape[axis] == TRACE_BATCH_SIZE + 1]
        return axes[0] if len(axes) == 1 else None, channel_axis

    def _retrace_channel_axis(self, name: str, call: int, key: int | str) -> int | None:
        """If there are as many tokens as channels, return the channel axis for one token fewer."""
        shape, batch = self._calls[name][call - 1][key].shape, self._batch
        token_ids = [p for p in list_parts(batch) if p.ndim == 2 and not p.is_floating_point()]
        for length in {ids.shape[1] for ids in token_ids if shape.count(ids.shape[1]) > 1}:
            if length not in self._shortened_calls:
                self._shortened_calls[length] = {}
                with suppress(Exception):  # the model requires this length
                    shortened_batch = _drop_last_token(batch, length)
                    self._shortened_calls[length] = self._trace_calls(shortened_batch)
            calls = self._shortened_calls[length].get(name, [])
            if len(calls) >= call:
                return calls[call - 1][key].channel_axis
        return None
