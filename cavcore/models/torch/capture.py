"""Forward passes of a torch model that capture activations or gradients, or shift a layer."""

import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, suppress
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from cavcore.extraction.metadata import Site
from cavcore.extraction.network import ForwardOptions, ForwardResult
from cavcore.models.recording import CallRecorder, StopForward, check_gradients
from cavcore.models.torch.outputs import OutputReader
from cavcore.models.torch.patching import add_forward_hooks, override_attribute, wrap_forward
from cavcore.utils.arrays import Array, to_numpy


def copy_to_host(tensor: Tensor) -> Array:
    """Return a contiguous copy of `tensor` as an array of at least float32 precision."""
    dtype = torch.promote_types(tensor.dtype, torch.float32)
    # A copy from a GPU to pinned memory is several times faster.
    buffer = torch.empty(tensor.shape, dtype=dtype, device="cpu", pin_memory=tensor.is_cuda)
    return to_numpy(buffer.copy_(tensor.detach()))


def _iterate_callable_children(module: nn.Module) -> Iterator[nn.Module]:
    for child in module.children():
        if isinstance(child, nn.ModuleList | nn.ModuleDict):
            yield from _iterate_callable_children(child)
        else:
            yield child


def find_skippable_modules(model: nn.Module, sites: Sequence[Site]) -> set[nn.Module]:
    """Return the children of each ancestor of a layer.

    Nearly all computation before a layer is in their calls, which a shifted pass can replay.
    """
    paths = [site.module.split(".") for site in sites]
    ancestor_names = {".".join(path[:depth]) for path in paths for depth in range(len(path))}
    ancestors = map(model.get_submodule, ancestor_names)
    return {child for ancestor in ancestors for child in _iterate_callable_children(ancestor)}


class _ThreadState(threading.local):
    """The forward pass of the current thread. `recorder` is None if it captures no layer."""

    recorder: CallRecorder | None = None


class LayerCapture(ExitStack):
    """Keeps hooks on the layers at `sites` until it is closed. Threads can share it."""

    def __init__(
        self, model: nn.Module, reader: OutputReader, sites: Sequence[Site], options: ForwardOptions
    ) -> None:
        super().__init__()
        self._compute_outputs = partial(reader.compute_outputs, model)
        self._sites, self._options = sites, options
        self._layers = [(model.get_submodule(site.module), site) for site in sites]
        self._state = _ThreadState()
        layer_modules = {module for module, _ in self._layers}
        self.enter_context(add_forward_hooks(layer_modules, self._handle_output))
        if options.use_replay:
            for module in find_skippable_modules(model, sites):
                self.enter_context(wrap_forward(module, partial(self._handle_call, module)))

    def _handle_call(self, module: nn.Module, run: Callable[[], Any]) -> Any:
        recorder = self._state.recorder
        return recorder.run_call(module, run) if recorder else run()

    def _handle_output(self, module: nn.Module, _inputs: Any, output: Any) -> Any:
        recorder = self._state.recorder
        return recorder.finish_call(module, output) if recorder else output

    def _run_model(self, batch: Any, recorder: CallRecorder) -> Tensor:
        with override_attribute(self._state, "recorder", recorder):
            return self._compute_outputs(batch)

    @torch.no_grad()
    def _forward_with_shift(
        self, batch: Any, first_pass: CallRecorder, layer_index: int, shift: Array
    ) -> Array:
        """Return the outputs with `shift`, whose first axis is the batch, added to one layer."""
        offset = torch.as_tensor(shift).movedim(0, self._sites[layer_index].batch_axis)
        recorder = first_pass.make_shifted_pass(layer_index, lambda x: x + offset.to(x))
        return copy_to_host(self._run_model(batch, recorder))

    def _reduce_and_copy(self, layer_index: int, tensor: Tensor, is_padded: bool) -> Array:
        """Return a layer's values, batch first. They are reduced on the device, to copy less."""
        options = self._options
        tensor = tensor.detach().movedim(self._sites[layer_index].batch_axis, 0)
        axes = [0] if options.sum_over_batch and options.sum_over_batch[layer_index] else []
        if options.pooled_channel_axes and not is_padded:
            channel_axis = options.pooled_channel_axes[layer_index]
            if channel_axis is not None:
                axes += [axis for axis in range(1, tensor.ndim) if axis != channel_axis + 1]
        if axes:
            reduce = torch.sum if options.needs_gradients else torch.mean
            dtype = torch.promote_types(tensor.dtype, torch.float32)
            tensor = reduce(tensor, axes, keepdim=True, dtype=dtype)
        return copy_to_host(tensor)

    def _compute_gradients(
        self, outputs: Tensor, tensors: list[Tensor], is_padded: bool, output_gradients: Array
    ) -> list[Array]:
        """Backpropagate `output_gradients`, shaped like `outputs`, to each layer's tensor."""
        gradients: Sequence[Any] = [None] * len(tensors)
        if outputs.requires_grad:
            # A scalar target, because torch imports SymPy to validate `grad_outputs`.
            with torch.enable_grad():
                target = (outputs * torch.from_numpy(output_gradients).to(outputs)).sum()
            gradients = torch.autograd.grad(target, tensors, retain_graph=True, allow_unused=True)
        check_gradients(self._sites, gradients)
        return [self._reduce_and_copy(k, tensor, is_padded) for k, tensor in enumerate(gradients)]

    def run_forward(self, batch: Any, is_padded: bool) -> ForwardResult:
        """Run one batch. If `is_padded`, the caller pools the positions, since it has the mask."""
        options, layer_count = self._options, len(self._sites)
        values: list[Any] = [None] * layer_count  # activations, or the tensors that get gradients
        shapes: list[tuple[int, ...]] = [()] * layer_count

        def capture_tensor(layer_index: int, tensor: Tensor) -> Tensor:
            batch_axis = self._sites[layer_index].batch_axis
            shapes[layer_index] = tuple(tensor.movedim(batch_axis, 0).shape)
            if options.needs_gradients:
                tensor = tensor if tensor.requires_grad else tensor.detach().requires_grad_()
                values[layer_index] = tensor
            if options.needs_gradients or options.needs_shifts:
                return tensor.clone()  # an in-place operation may overwrite it
            values[layer_index] = self._reduce_and_copy(layer_index, tensor, is_padded)
            if not options.needs_outputs and all(shapes):
                raise StopForward
            return tensor

        recorder = CallRecorder(self._layers, capture_tensor, options.use_replay)
        outputs = torch.empty(0)
        with suppress(StopForward), torch.set_grad_enabled(options.needs_gradients):
            outputs = self._run_model(batch, recorder)
        recorder.check_all_reached()
        return ForwardResult(
            values=values,
            shapes=shapes,
            outputs=copy_to_host(outputs),
            masks=[None] * layer_count,
            backward=partial(self._compute_gradients, outputs, values, is_padded),
            forward_with_shift=partial(self._forward_with_shift, batch, recorder),
        )
