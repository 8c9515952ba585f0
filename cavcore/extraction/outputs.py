"""Finding and replacing tensors in the output of a model or a layer, in any framework."""

import copy
import math
from collections.abc import Mapping
from types import ModuleType
from typing import Any

import numpy as np

from cavcore.utils.errors import InputError, format_values

_SAMPLED_VALUE_COUNT = 64


def _is_float_tensor(value: Any) -> bool:
    is_numpy = isinstance(value, np.ndarray | np.generic)
    return "float" in str(getattr(value, "dtype", "")) and not is_numpy


def get_float_tensors(output: Any) -> dict[Any, Any]:
    """Return the floating-point tensors of `output` by their key or index.

    A single tensor has the key 0. An LSTM's states, in a tuple at index 1, have "1.0" and "1.1".
    """
    sequence = output if isinstance(output, tuple | list) else [output]
    tensors = {}
    for key, value in output.items() if isinstance(output, Mapping) else enumerate(sequence):
        if _is_float_tensor(value):
            tensors[key] = value
        elif type(value) in (tuple, list):
            tensors |= {f"{key}.{k}": x for k, x in enumerate(value) if _is_float_tensor(x)}
    return tensors


def replace_tensor(output: Any, key: Any, tensor: Any) -> Any:
    """Return a shallow copy of `output` with `tensor` at `key`, a key of `get_float_tensors`."""
    if _is_float_tensor(output):
        return tensor
    if isinstance(key, str) and not (isinstance(output, Mapping) and key in output):
        key, _, inner_key = key.rpartition(".")
        key = key if isinstance(output, Mapping) else int(key)
        tensor = replace_tensor(output[key], int(inner_key), tensor)
    if isinstance(output, tuple):
        items = [tensor if index == key else item for index, item in enumerate(output)]
        return getattr(output, "_make", tuple)(items)  # preserves the type of a named tuple
    output = copy.copy(output)
    output[key] = tensor
    return output


def find_logits(output: Any, batch_size: int, key: Any, per_token: bool = False) -> Any:
    """Return the logits in a model's `output`. Raise `InputError` unless there is one candidate.

    `key` is the config's `model.output`. `per_token` also allows the shape (batch, tokens, logits).
    """

    def has_logit_shape(tensor: Any) -> bool:
        shape = tuple(tensor.shape)
        is_vector = sum(size > 1 for size in shape[1:]) <= 1
        return shape[:1] == (batch_size,) and (is_vector or (per_token and len(shape) == 3))

    if key is None:
        tensors = get_float_tensors(getattr(output, "logits", output))
        keys = [name for name in tensors if str(name).lower() in ("logits", "logit")]
        keys = keys or [name for name, tensor in tensors.items() if has_logit_shape(tensor)]
    else:
        tensors = get_float_tensors(output)
        keys = [name for name in tensors if str(name) == str(key)]
        if not keys:
            available = format_values(tensors)
            raise InputError(f"model.output: the model returns {available}, not {key!r}.")
    if len(keys) > 1:
        sizes = ", ".join(f"{k} has {math.prod(tensors[k].shape[1:])} values" for k in keys)
        raise InputError(
            f"The model returns several outputs that could be its logits: {sizes}. Say which "
            "with model.output, or with model_output= in Tcav."
        )
    if not keys or not has_logit_shape(tensors[keys[0]]):
        shapes = ", ".join(str(tuple(tensor.shape)) for tensor in tensors.values())
        raise InputError(
            f"For a batch of {batch_size}, the model must return logits of shape ({batch_size}, "
            f"classes), not {shapes or type(output).__name__}. Wrap it in a module that does, give "
            "each class a `function` of the output, or for a causal language model set the task "
            "to next_token."
        )
    return tensors[keys[0]]


def sample_output_values(output: Any, batch_size: int, ops: ModuleType) -> Any:
    """Return the first values of each batched tensor of `output`, as one (batch, values) matrix.

    They replace the logits in the determinism check. `ops` is `torch` or `keras.ops`.
    """
    tensors = [x for x in get_float_tensors(output).values() if tuple(x.shape)[:1] == (batch_size,)]
    samples = [ops.reshape(x, (batch_size, -1))[:, :_SAMPLED_VALUE_COUNT] for x in tensors]
    return ops.concatenate(samples, axis=1) if samples else ops.zeros((batch_size, 0))


def make_function_column(class_name: str, values: Any, batch_size: int, ops: ModuleType) -> Any:
    """Return the result of a class function with the shape (batch, 1), using the framework's `ops`.

    Raise `InputError` unless `values` are floating-point and hold `batch_size` elements in total.
    """
    tensors = list(values) if isinstance(values, list | tuple) else [values]
    if not all(map(_is_float_tensor, tensors)):
        actual = f"{type(values).__name__} {getattr(tensors[0], 'dtype', '')}".strip()
        raise InputError(
            f"classes.{class_name}: its function must return a floating-point tensor of the "
            f"model's framework, so that it has a gradient, not {actual}."
        )
    if sum(math.prod(tensor.shape) for tensor in tensors) != batch_size:
        raise InputError(
            f"classes.{class_name}: for a batch of {batch_size}, its function must return "
            f"{batch_size} numbers, not the shape {tuple(tensors[0].shape) if tensors else (0,)}. "
            "Reduce over every axis but the first."
        )
    return ops.concatenate([ops.reshape(tensor, (-1, 1)) for tensor in tensors])
