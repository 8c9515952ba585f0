"""Rewriting a model for speed: folded batch norms, bfloat16, and direct oneDNN calls on the CPU.

By default, torch uses slower kernels than oneDNN's for small batches on one thread, and reorders
the weights on every call.
"""

import copy
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.fusion import fuse_conv_bn_weights

from cavcore.models.torch import _compat
from cavcore.models.torch._compat import ConvolutionGeometry
from cavcore.models.torch.patching import add_forward_hooks

OutputFunction = Callable[[nn.Module], Tensor]  # from a model to its outputs for one fixed batch
_TOLERANCE, _BFLOAT16_TOLERANCE = 1e-4, 0.1  # relative to the norm of the outputs
Forward = Callable[[Tensor], Tensor]
ONEDNN_NODE_PREFIX = "_OneDnn"  # autograd names its nodes after the two autograd functions below
_PACKING_BATCH_SIZE = 8  # for which oneDNN chooses the layout of a weight
_MAX_PACKED_SHAPE_COUNT = 2


def _matches_outputs(model: nn.Module, compute_outputs: OutputFunction, expected: Tensor) -> bool:
    """Return whether the rewritten `model` runs, and gives the `expected` outputs to rounding."""
    tolerance = _BFLOAT16_TOLERANCE if expected.dtype == torch.bfloat16 else _TOLERANCE
    with suppress(RuntimeError, AttributeError):
        return bool((compute_outputs(model) - expected).norm() <= tolerance * expected.norm())
    return False


def _find_fusable_pairs(
    model: nn.Module,
    compute_outputs: OutputFunction,
    is_fusable: Callable[[Any, Any, Any, Any], bool],
    layer_names: Sequence[str] = (),
) -> tuple[list[tuple[Any, Any]], Tensor]:
    """Return the pairs of a convolution and a module that consumes its output, and the outputs.

    `is_fusable` takes a module, its inputs, its output and the latest convolution's output. Both
    modules must run only once, and no layer of `layer_names` may finish between them.
    """
    pairs, call_counts = list[tuple[Any, Any]](), Counter[nn.Module]()
    layers = set(map(model.get_submodule, layer_names))
    conv = conv_output = None

    def record_call(module: nn.Module, inputs: Any, output: Any) -> None:
        nonlocal conv, conv_output
        call_counts[module] += 1
        if conv is not None and is_fusable(module, inputs, output, conv_output):
            pairs.append((conv, module))
        if module in layers:
            conv = conv_output = None
        elif isinstance(module, nn.Conv2d):
            conv, conv_output = module, output

    with add_forward_hooks(model.modules(), record_call):
        outputs = compute_outputs(model)
    return [pair for pair in pairs if call_counts[pair[0]] == call_counts[pair[1]] == 1], outputs


def _is_foldable_norm(module: nn.Module, inputs: Any, _output: Any, conv_output: Tensor) -> bool:
    is_norm = isinstance(module, nn.BatchNorm2d) and module.affine and module.track_running_stats
    return is_norm and inputs[0] is conv_output


def _is_fusable_relu(module: nn.Module, _inputs: Any, output: Any, conv_output: Tensor) -> bool:
    """Return whether `module` is an in-place ReLU that is the first to overwrite `conv_output`."""
    is_inplace_relu = type(module) is nn.ReLU and output is conv_output
    return is_inplace_relu and _compat.count_inplace_writes(output) == 1


@torch.no_grad()
def fold_batch_norms(
    model: nn.Module, compute_outputs: OutputFunction, layer_names: Sequence[str]
) -> nn.Module:
    """Return a channels-last copy of `model` whose batch norms are folded into the convolutions.

    A convolution whose output is that of a layer in `layer_names` is left unchanged. Returns
    `model` itself if it has no batch norm, or if the copy gives different outputs.
    """
    if not any(isinstance(module, nn.BatchNorm2d) for module in model.modules()):
        return model
    folded = copy.deepcopy(model)
    pairs, expected = _find_fusable_pairs(folded, compute_outputs, _is_foldable_norm)
    layers = [set(folded.get_submodule(name).modules()) for name in layer_names]
    for conv, norm in pairs:
        if any(conv in layer and norm not in layer for layer in layers):
            continue
        statistics = norm.running_mean, norm.running_var, norm.eps
        conv.weight, conv.bias = fuse_conv_bn_weights(
            conv.weight, conv.bias, *statistics, norm.weight, norm.bias
        )
        # timm's batch norms include their activation, as `act`.
        norm.forward = getattr(norm, "act", nn.Identity()).forward
    folded.requires_grad_(False).to(memory_format=torch.channels_last)
    return folded if _matches_outputs(folded, compute_outputs, expected) else model


def _is_runnable(model: nn.Module, compute_outputs: OutputFunction) -> bool:
    with suppress(RuntimeError):  # an operator got mixed dtypes
        compute_outputs(model)
        return True
    return False


@torch.no_grad()
def convert_to_bfloat16(model: nn.Module, compute_outputs: OutputFunction) -> None:
    """Convert the parameters in place. Buffers stay float32 wherever the model runs with that.

    Rounded rotary frequencies would shift late positions by whole radians.
    """
    # By module type and buffer name: each module with its float32 buffer.
    groups = defaultdict[tuple[type, str], list[tuple[nn.Module, Tensor]]](list)
    for module in model.modules():
        for name, buffer in module.named_buffers(recurse=False):
            if buffer.is_floating_point():
                groups[type(module), name].append((module, buffer))

    def set_buffers(keys: Iterable[tuple[type, str]], use_bfloat16: bool) -> None:
        for module_type, name in keys:
            for module, original in groups[module_type, name]:
                setattr(module, name, original.bfloat16() if use_bfloat16 else original)

    model.to(torch.bfloat16)
    set_buffers(groups, use_bfloat16=False)
    if not groups or _is_runnable(model, compute_outputs):
        return
    set_buffers(groups, use_bfloat16=True)
    for key in groups:
        set_buffers([key], use_bfloat16=False)
        if not _is_runnable(model, compute_outputs):
            set_buffers([key], use_bfloat16=True)


class _OneDnnConvolution(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, inputs: Tensor, convolve: Forward, backpropagate: Forward) -> Tensor:
        context.backpropagate = backpropagate
        return convolve(inputs)

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> tuple[Tensor, None, None]:
        gradient = gradients[0].contiguous(memory_format=torch.channels_last)
        return context.backpropagate(gradient), None, None


class _OneDnnLinear(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, inputs: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        context.weight = weight
        return _compat.run_onednn_linear(inputs, weight, bias)

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> tuple[Tensor, None, None]:
        return _compat.run_onednn_linear(gradients[0], context.weight.T, None), None, None


def _make_packed_convolution(
    get_weight: Callable[[], Tensor],
    bias: Tensor | None,
    geometry: ConvolutionGeometry,
    relu: bool = False,
) -> Forward:
    """Return a convolution that packs its weight on first use, once for each input shape."""

    @lru_cache(maxsize=_MAX_PACKED_SHAPE_COUNT)
    def pack_weight(example_shape: tuple[int, ...]) -> Tensor:
        input_shape = [_PACKING_BATCH_SIZE, *example_shape]
        return _compat.pack_onednn_weight(get_weight(), geometry, input_shape)

    return lambda inputs: _compat.run_packed_convolution(
        inputs, pack_weight(inputs.shape[1:]), bias, geometry, relu
    )


def _make_convolution_forward(conv: Any, relu: bool) -> Forward:
    """Return a replacement for `conv.forward`, which also applies a ReLU if `relu` is set."""
    geometry = ConvolutionGeometry(conv.padding, conv.stride, conv.dilation, conv.groups)
    convolve = _make_packed_convolution(lambda: conv.weight, conv.bias, geometry)
    convolve_fused = _make_packed_convolution(lambda: conv.weight, conv.bias, geometry, relu)
    # With a stride of 1, the input gradient is a convolution with the flipped kernel.
    options_by_axis = zip(conv.kernel_size, conv.dilation, conv.padding, strict=True)
    backward_padding = [dilation * (size - 1) - pad for size, dilation, pad in options_by_axis]
    has_packed_backward = conv.stride == (1, 1) and conv.groups == 1 and min(backward_padding) >= 0
    backpropagate = _make_packed_convolution(
        lambda: conv.weight.flip(2, 3).transpose(0, 1).contiguous(),
        None,
        geometry._replace(padding=backward_padding),
    )

    def forward(inputs: Tensor) -> Tensor:
        if not inputs.requires_grad:
            return convolve_fused(inputs)
        if has_packed_backward:
            output = _OneDnnConvolution.apply(inputs, convolve, backpropagate)
        else:
            output = _compat.run_onednn_convolution(inputs, conv.weight, conv.bias, geometry)
        return output.relu_() if relu else output

    return forward


def _make_linear_forward(weight: Tensor, bias: Tensor | None) -> Forward:
    return lambda inputs: _OneDnnLinear.apply(inputs, weight, bias)


@torch.no_grad()
def use_onednn(
    model: nn.Module, compute_outputs: OutputFunction, layer_names: Sequence[str]
) -> None:
    """Replace the `forward` of the model's convolutions and linear layers, in place.

    The layers in `layer_names` keep their outputs. The change is reverted if this build of torch
    then fails or gives different outputs.
    """
    pairs, expected = _find_fusable_pairs(model, compute_outputs, _is_fusable_relu, layer_names)
    relus = dict(pairs)
    replacements: dict[nn.Module, Forward] = {}
    module: Any
    for module in model.modules():
        if type(module) is nn.Linear:
            replacements[module] = _make_linear_forward(module.weight, module.bias)
        elif type(module).__name__ == "Conv1D":  # GPT-2's linear layer
            replacements[module] = _make_linear_forward(module.weight.T, module.bias)
        elif type(module) is nn.Conv2d:
            if module.padding_mode != "zeros" or isinstance(module.padding, str):
                continue
            replacements[module] = _make_convolution_forward(module, relu=module in relus)
            if module in relus:
                replacements[relus[module]] = lambda inputs: inputs
    for module, forward in replacements.items():
        module.forward = forward
    if not _matches_outputs(model, compute_outputs, expected):
        for module in replacements:
            del module.forward
