"""Calling an arbitrary torch model: its inputs, its evaluation mode and its numeric precision."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

import numpy as np
import torch
import torch.utils.checkpoint
from torch import Tensor, nn

from cavcore.datasets.model_inputs import get_forward_signature, map_parts
from cavcore.models.torch._compat import get_checkpoint_overrides, is_compiler_imported
from cavcore.models.torch.patching import override_attribute


def to_tensor(values: Any) -> Tensor:
    """Return a tensor unchanged, and a list or an array as a new tensor."""
    if isinstance(values, Tensor):
        return values
    if isinstance(values, list):
        return torch.tensor(values)
    return torch.from_numpy(np.array(values, order="C"))


@contextmanager
def _disable_tf32() -> Iterator[None]:
    """Set torch's old and new precision flags alike: reading one raises if the two disagree."""
    backends: Any = torch.backends
    cudnn, onednn = backends.cudnn, backends.mkldnn
    kernels = cudnn.conv, cudnn.rnn, backends.cuda.matmul, onednn.conv, onednn.matmul
    with ExitStack() as undo:
        # An unset kernel precision reads as its parent's value, which must not be written back.
        with (
            override_attribute(backends, "fp32_precision", "none"),
            override_attribute(cudnn, "fp32_precision", "none"),
        ):
            for kernel in kernels:
                undo.callback(setattr, kernel, "fp32_precision", kernel.fp32_precision)
        with suppress(RuntimeError):  # the caller's flags disagree already
            undo.enter_context(override_attribute(cudnn, "allow_tf32", False))
        with suppress(RuntimeError):
            undo.callback(torch.set_float32_matmul_precision, torch.get_float32_matmul_precision())
            torch.set_float32_matmul_precision("highest")
        for kernel in kernels:
            kernel.fp32_precision = "ieee"
        yield


@contextmanager
def disable_fused_attention() -> Iterator[None]:
    """Turn off the fast path of torch's transformer layers, which skips submodules and hooks."""
    attention = torch.backends.mha
    with ExitStack() as undo:
        undo.callback(attention.set_fastpath_enabled, attention.get_fastpath_enabled())
        attention.set_fastpath_enabled(False)
        yield


@contextmanager
def use_evaluation_mode(model: nn.Module) -> Iterator[None]:
    """Run `model` in evaluation mode, in full float32 precision and without parameter gradients.

    Whatever would bypass forward hooks is disabled too. The state of `model` and torch's global
    settings are restored on exit.
    """
    with ExitStack() as undo, torch.inference_mode(False):

        def override(owner: Any, name: str, value: Any) -> None:
            undo.enter_context(override_attribute(owner, name, value))

        for module in model.modules():
            undo.callback(setattr, module, "training", module.training)
            if isinstance(module, nn.DataParallel):
                # Without devices, it calls its module directly, in the thread of the hooks.
                override(module, "device_ids", [])
        model.eval()
        for tensor in (*model.parameters(), *model.buffers()):
            if tensor.requires_grad:
                undo.callback(tensor.requires_grad_, True)
                tensor.requires_grad_(False)
            if tensor.dtype in (torch.float16, torch.bfloat16):
                override(tensor, "data", tensor.data.float())
        # cuDNN has no backward pass for an RNN in evaluation mode.
        has_rnn = any(isinstance(module, nn.RNNBase) for module in model.modules())
        override(torch.backends.cudnn, "enabled", not has_rnn)
        override(torch.backends.cudnn, "deterministic", True)
        for name, value in get_checkpoint_overrides().items():
            override(torch.utils.checkpoint, name, value)
        undo.enter_context(disable_fused_attention())
        undo.enter_context(_disable_tf32())
        if is_compiler_imported():  # a compiled graph skips new hooks
            undo.enter_context(torch.compiler.set_stance("force_eager"))
        undo.enter_context(torch.autocast("cpu", enabled=False))
        if any(parameter.is_cuda for parameter in model.parameters()):
            undo.enter_context(torch.autocast("cuda", enabled=False))
        yield


def copy_inputs(model: nn.Module, inputs: Any) -> Any:
    """Return a copy of `inputs` on the device of `model`, with floats in its dtype."""
    weight = next((p for p in model.parameters() if p.is_floating_point()), torch.empty(0))

    def copy_tensor(tensor: Tensor) -> Tensor:
        dtype = weight.dtype if tensor.is_floating_point() else tensor.dtype
        if weight.is_cuda and tensor.is_cpu:
            return tensor.detach().pin_memory().to(weight.device, dtype, non_blocking=True)
        # A copy, since a model may write to its input.
        return tensor.detach().to(weight.device, dtype, copy=True)

    return map_parts(copy_tensor, inputs)


def call_model(model: nn.Module, inputs: Any, **options: Any) -> Any:
    """Return the output of `model`, with `options` as further keyword arguments.

    A tuple of `inputs` becomes positional arguments, and a dict becomes keyword arguments if
    `forward` accepts them.
    """
    if isinstance(inputs, tuple):
        return model(*inputs, **options)
    if isinstance(inputs, dict):
        try:
            get_forward_signature(model).bind(**inputs)
        except TypeError:
            return model(inputs, **options)
        return model(**options | inputs)
    return model(inputs, **options)


def get_named_inputs(module: nn.Module, inputs: Any) -> dict[str, Any]:
    """Return the parts of a batch by the name of their parameter; none for a single tensor."""
    if not isinstance(inputs, tuple):
        return inputs if isinstance(inputs, dict) else {}
    names = [*get_forward_signature(module).parameters, *map(str, range(len(inputs)))]
    return dict(zip(names, inputs, strict=False))
