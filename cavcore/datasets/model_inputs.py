"""The structure of model inputs, and the parameters that a model accepts.

An input is an array, or a nested dict or tuple of arrays. Its arrays are called its parts.
"""

import inspect
import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple


def map_parts(function: Callable[..., Any], *inputs: Any) -> Any:
    """Apply `function` to the corresponding parts of `inputs`, which share one structure."""
    first = inputs[0]
    if isinstance(first, Mapping):
        return {key: map_parts(function, *(item[key] for item in inputs)) for key in first}
    if isinstance(first, tuple):
        return tuple(map_parts(function, *parts) for parts in zip(*inputs, strict=True))
    return function(*inputs)


def list_parts(inputs: Any) -> list[Any]:
    """Return the parts of `inputs` as a flat list."""
    parts: list[Any] = []
    map_parts(parts.append, inputs)
    return parts


def _get_wrapped_module(module: Any) -> Any:
    """Return the only child of `module` that has parameters, or None."""
    children = module.children() if hasattr(module, "children") else []
    trainable = [child for child in children if next(child.parameters(), None) is not None]
    return trainable[0] if len(trainable) == 1 else None


def get_forward_signature(module: Any) -> inspect.Signature:
    """Return the signature of `module.forward`.

    The `*args` and `**kwargs` of a wrapper are replaced by the parameters of the wrapped module.
    """
    signature = inspect.signature(module.forward)
    kinds = {parameter.kind for parameter in signature.parameters.values()}
    if inspect.Parameter.VAR_KEYWORD not in kinds:
        return signature
    wrapped = _get_wrapped_module(module)
    # A built-in layer or container is a component of the model, not a wrapped model.
    is_variadic = kinds == {inspect.Parameter.VAR_POSITIONAL, inspect.Parameter.VAR_KEYWORD}
    if wrapped is None or (type(wrapped).__module__.startswith("torch.nn.m") and not is_variadic):
        return signature
    parameters = {
        name: parameter
        for name, parameter in signature.parameters.items()
        if parameter.kind not in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD)
    }
    wrapped_parameters = list(get_forward_signature(wrapped).parameters.values())
    positional_count = sum(p.kind <= p.POSITIONAL_OR_KEYWORD for p in parameters.values())
    for index, parameter in enumerate(wrapped_parameters):
        is_positional = parameter.kind <= parameter.VAR_POSITIONAL
        if is_positional and index < positional_count and parameter.default is parameter.empty:
            continue  # the wrapper declares it under another name
        if is_positional and inspect.Parameter.VAR_POSITIONAL not in kinds:
            if parameter.kind == parameter.VAR_POSITIONAL:
                continue
            parameter = parameter.replace(kind=parameter.KEYWORD_ONLY, default=None)
        parameters.setdefault(parameter.name, parameter)
    try:
        return inspect.Signature(sorted(parameters.values(), key=lambda p: p.kind))
    except ValueError:  # the two parameter lists cannot be merged
        return signature


class ModelArguments(NamedTuple):
    """A summary of a model's call signature. The defaults describe an unknown model."""

    required_count: int = 1
    max_positional_count: float = math.inf
    names: tuple[str, ...] = ()
    input_ndim: int | None = None  # of the first input, with its batch axis, if it is declared
    accepts_any_keyword: bool = False

    @classmethod
    def from_module(cls, module: Any) -> "ModelArguments":
        """Summarize the signature of `module.forward`."""
        parameters = get_forward_signature(module).parameters.values()
        positional = [p for p in parameters if p.kind <= p.POSITIONAL_OR_KEYWORD]
        is_variadic = any(p.kind == p.VAR_POSITIONAL for p in parameters)
        return cls(
            required_count=max(1, sum(p.default is p.empty for p in positional)),
            max_positional_count=math.inf if is_variadic else len(positional),
            names=tuple(p.name for p in parameters),
            accepts_any_keyword=any(p.kind == p.VAR_KEYWORD for p in parameters),
        )
