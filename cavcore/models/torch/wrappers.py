"""Looking through wrapper modules: their layer names, their inputs and their outputs."""

import inspect
from collections.abc import Callable, Iterable
from contextlib import ExitStack, suppress
from typing import Any

import torch
from torch import Tensor, nn

from cavcore.extraction.outputs import get_float_tensors
from cavcore.models.torch._compat import WRAPPER_ATTRIBUTES
from cavcore.models.torch.calling import call_model, copy_inputs, get_named_inputs
from cavcore.models.torch.patching import wrap_forward
from cavcore.utils.errors import InputError, suggest_choices

_PARALLEL_TYPES = nn.DataParallel, nn.parallel.DistributedDataParallel  # child: `module`


@torch.no_grad()
def returns_output_of(wrapper: nn.Module, inner: nn.Module, batch: Any) -> bool:
    """Return whether `wrapper` returns the output or the logits of `inner` unchanged."""
    inner_outputs: list[Any] = []

    def record_output(run: Callable[[], Any]) -> Any:
        inner_outputs.append(run())
        return inner_outputs[-1]

    with wrap_forward(inner, record_output):  # not a hook, since PEFT calls `forward` directly
        output = call_model(wrapper, copy_inputs(wrapper, batch))
    if len(inner_outputs) != 1:
        return False
    if output is inner_outputs[0]:
        return True
    logits = getattr(inner_outputs[0], "logits", None)
    return isinstance(logits, Tensor) and any(map(logits.equal, get_float_tensors(output).values()))


def _has_parameter(module: nn.Module, parameter: str) -> bool:
    with suppress(ValueError):  # a built-in function has no signature
        return parameter in inspect.signature(module.forward).parameters
    return False


@torch.no_grad()
def trace_input_name(model: nn.Module, batch: Any, parameter: str) -> str | None:
    """Return the name of the input that `model` passes to a submodule as `parameter`, if any."""
    names = get_named_inputs(model, batch)
    if len(names) < 2 or parameter in names:
        return None
    receivers = [module for module in model.modules() if _has_parameter(module, parameter)]
    if not receivers:
        return None
    inputs, received_values = copy_inputs(model, batch), []

    def record_argument(module: nn.Module, arguments: Any, keywords: dict[str, Any]) -> None:
        received_values.append((get_named_inputs(module, arguments) | keywords).get(parameter))

    with ExitStack() as hooks:
        for module in receivers:
            hooks.enter_context(module.register_forward_pre_hook(record_argument, with_kwargs=True))
        call_model(model, inputs)
    parts = get_named_inputs(model, inputs).items()
    return next((name for name, part in parts if id(part) in map(id, received_values)), None)


def _is_wrapper(module: nn.Module) -> bool:
    has_wrapped_child = any(name in WRAPPER_ATTRIBUTES for name, _ in module.named_children())
    return has_wrapped_child or isinstance(module, _PARALLEL_TYPES)


def unwrap_module(module: nn.Module) -> nn.Module:
    """Return the module inside any wrappers of torch.compile, FSDP, checkpointing or DDP."""
    while _is_wrapper(module):
        module = next(module.children())
    return module


def list_layer_names(model: nn.Module) -> list[str]:
    """Return the qualified name of each submodule, with all names of a shared one."""
    return [name for name, _ in model.named_modules(remove_duplicate=False) if name]


def make_unknown_layer_error(name: str, layer_names: Iterable[str]) -> InputError:
    """Return the error for a `name` that is not among the model's `layer_names`."""
    return InputError(f"The model has no layer {name!r}. {suggest_choices(name, layer_names)}")


def _strip_wrappers(name: str) -> list[str]:
    return [p for p in name.split(".") if p not in (*WRAPPER_ATTRIBUTES, "module")]


def match_layer_name(name: str, candidates: Iterable[str]) -> str | None:
    """Return `name` if it is a candidate, or else the one that differs from it only by wrappers."""
    names = list(candidates)
    if name in names:
        return name
    parts = _strip_wrappers(name)
    # A wrapper and its module both match, and return the same output.
    return next((other for other in names if parts and _strip_wrappers(other) == parts), None)


def resolve_layer_name(model: nn.Module, name: str) -> str:
    """Return the name in `model` of the layer that a study calls `name`, or raise an InputError."""
    names = list_layer_names(model)
    if (match := match_layer_name(name, names)) is None:
        raise make_unknown_layer_error(name, names)
    return match


def find_layer_path(model: nn.Module, name: str) -> list[nn.Module]:
    """Return the modules from the root down to the layer `name`, without wrappers.

    Raises an InputError if there is no such layer, or if it is compiled by TorchScript.
    """
    parts = resolve_layer_name(model, name).split(".")
    modules = (model.get_submodule(".".join(parts[:depth])) for depth in range(len(parts) + 1))
    path = list(dict.fromkeys(map(unwrap_module, modules)))
    if any(isinstance(module, torch.jit.ScriptModule) for module in path):
        raise InputError(
            f"The layer {name!r} is compiled by TorchScript, so it cannot be edited. Pass the "
            "original module."
        )
    return path
