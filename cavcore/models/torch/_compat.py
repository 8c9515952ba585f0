"""Every use of torch's private or undocumented API, each with the reason that it is needed.

tests/integration/models/test_torch_compat.py fails when torch changes any of them.
"""

import inspect
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch
import torch.utils.checkpoint
from torch import Tensor, nn

# The attributes under which torch.compile, FSDP and checkpoint_wrapper hold the wrapped module.
# They are part of the qualified names of its layers, and no public function unwraps all three.
WRAPPER_ATTRIBUTES = ("_orig_mod", "_fsdp_wrapped_module", "_checkpoint_wrapped_module")

# The method with which DataParallel copies a module for each device. There is no hook for it.
REPLICATE_METHOD = "_replicate_for_data_parallel"

# Name prefixes of the autograd nodes of layers that have weights. A node has no public type, and
# its name is the only record of the operator that a model called as a function.
WEIGHTED_NODE_PREFIXES = ("Addm", "Mm", "Mv", "Bmm", "Conv", "Mkldnn", "Cudnn", "Native")

_CHECKPOINT_GENERATOR = "_checkpoint_without_reentrant_generator"
_AXIS_PRESERVING_FILES = ("activation", "dropout", "pooling", "batchnorm", "instancenorm")
_AXIS_PRESERVING_MODULES = {f"torch.nn.modules.{name}" for name in _AXIS_PRESERVING_FILES}


def is_in_backward() -> bool:
    """Return whether the calling thread is inside a backward pass.

    Gradient checkpointing recomputes layers there, and no public API tells such a call from one in
    a forward pass.
    """
    return torch._C._current_graph_task_id() != -1


def is_in_checkpoint() -> bool:
    """Return whether the caller runs under `checkpoint()`, which only the call stack shows."""
    frame = inspect.currentframe()
    while frame and frame.f_globals is not vars(torch.utils.checkpoint):
        frame = frame.f_back
    return frame is not None


def _skip_recomputation(*_arguments: Any, **_keywords: Any) -> Iterator[None]:
    yield


def get_checkpoint_overrides() -> dict[str, Any]:
    """Return attributes of `torch.utils.checkpoint` that make `checkpoint()` a plain call.

    torch has no switch for this. The reentrant variant hides its layers from autograd, and the
    non-reentrant variant runs their hooks twice.
    """
    plain_call = SimpleNamespace(apply=lambda function, _preserve_rng, *inputs: function(*inputs))
    overrides: dict[str, Any] = {"CheckpointFunction": plain_call}
    for name in (_CHECKPOINT_GENERATOR, f"{_CHECKPOINT_GENERATOR}_impl"):  # depends on the version
        if hasattr(torch.utils.checkpoint, name):
            overrides[name] = _skip_recomputation
    return overrides


def is_compiler_imported() -> bool:
    """Return whether anything can have been compiled. `torch.compiler` takes seconds to tell."""
    return "torch._dynamo" in sys.modules


def is_exported(module: nn.Module) -> bool:
    """Return whether `module` came from `torch.export`, which has no public class for it."""
    return isinstance(module, torch.fx.GraphModule) and "_in_spec" in vars(module)


def preserves_channel_axis(module: nn.Module) -> bool:
    """Return whether `module` is an activation, dropout, pooling, batch or instance norm of torch.

    These groups have no public base classes, so the file that defines the class identifies them.
    """
    return type(module).__module__ in _AXIS_PRESERVING_MODULES


def get_view_base(tensor: Tensor) -> Tensor:
    """Return the tensor object that `tensor` is a view of, or else `tensor` itself."""
    return tensor if tensor._base is None else tensor._base


def count_inplace_writes(tensor: Tensor) -> int:
    """Return autograd's version counter, the only record that an operator overwrote `tensor`."""
    return tensor._version


def iterate_persistent_buffers(module: nn.Module) -> Iterator[Tensor]:
    """Yield the direct buffers of `module` that `state_dict()` has, without running its hooks."""
    for name, buffer in module.named_buffers(recurse=False):
        if name not in module._non_persistent_buffers_set:
            yield buffer


def remove_state_dict_pre_hook(module: nn.Module, hook: Callable[..., Any]) -> None:
    """Remove `hook` from `module`. A deep copy inherits the hook, but no handle that removes it."""
    hooks = module._state_dict_pre_hooks
    for key in [key for key, registered in hooks.items() if registered is hook]:
        del hooks[key]


def copy_state_metadata(source: Mapping[str, Any], destination: Mapping[str, Any]) -> None:
    """Copy the layers' version numbers between two state dicts of the type OrderedDict.

    A rebuilt state dict lacks them, and MNASNet refuses to load one without them.
    """
    vars(destination)["_metadata"] = getattr(source, "_metadata", None)


# The oneDNN operators below are those that torch's compiler generates calls to. The public
# operators reorder the weights on every call, and are slower for small batches on one thread.


class ConvolutionGeometry(NamedTuple):
    """The options of a 2D convolution, in the order in which the oneDNN operators take them."""

    padding: Sequence[int]
    stride: Sequence[int]
    dilation: Sequence[int]
    groups: int


def pack_onednn_weight(
    weight: Tensor, geometry: ConvolutionGeometry, input_shape: Sequence[int]
) -> Tensor:
    """Return a convolution's `weight` in oneDNN's memory layout for `input_shape` (NCHW)."""
    return torch.ops.mkldnn._reorder_convolution_weight(weight, *geometry, input_shape)


def run_packed_convolution(
    inputs: Tensor, weight: Tensor, bias: Tensor | None, geometry: ConvolutionGeometry, relu: bool
) -> Tensor:
    """Convolve with a packed `weight`, and optionally a fused ReLU. It has no gradient."""
    activation = "relu" if relu else "none"
    return torch.ops.mkldnn._convolution_pointwise(
        inputs, weight, bias, *geometry, activation, [], ""
    )


def run_onednn_convolution(
    inputs: Tensor, weight: Tensor, bias: Tensor | None, geometry: ConvolutionGeometry
) -> Tensor:
    """Convolve in oneDNN with an unpacked `weight`. It is differentiable."""
    return torch.mkldnn_convolution(inputs, weight, bias, *geometry)


def run_onednn_linear(inputs: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """Return `inputs @ weight.T + bias` from oneDNN. It has no gradient."""
    return torch.ops.mkldnn._linear_pointwise(inputs, weight, bias, "none", [], "")
