"""Fast checksums that detect a change to a model or to examples in memory."""

import zlib
from collections.abc import Iterator
from typing import Any

import numpy as np

from cavcore.datasets.example_set import Examples
from cavcore.datasets.in_memory import StackedInputs, is_keras_model
from cavcore.datasets.model_inputs import list_parts
from cavcore.extraction.identity import compute_content_digest
from cavcore.utils.arrays import to_numpy
from cavcore.utils.threads import make_slices

_EXAMPLES_PER_BLOCK = 256


def _checksum_array(values: Any) -> int:
    return zlib.crc32(np.ascontiguousarray(to_numpy(values)).reshape(-1).view(np.uint8).data)


def _checksum_tensor(tensor: Any) -> int | str:
    """Sum the bits along rows and columns on the tensor's device, so that little is copied."""
    import torch  # here, so that Keras models do not load it

    if torch.nn.parameter.is_lazy(tensor) or tensor.is_meta:
        return 0
    if not (tensor.is_floating_point() and tensor.ndim > 1 and tensor.layout == torch.strided):
        return compute_content_digest([tensor])
    dtype = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}[tensor.element_size()]
    bits = tensor.detach().view(dtype).flatten(1)
    return _checksum_array(torch.cat([bits.sum(axis, dtype=dtype) for axis in (0, 1)]))


def _iterate_torch_state(model: Any) -> Iterator[object]:
    # Imported here, so that Keras models do not load torch.
    from cavcore.models.torch._compat import iterate_persistent_buffers
    from cavcore.models.torch.interception import get_handlers

    # Not state_dict(), which raises inside steer() and erase().
    for module in model.modules():
        yield type(module).__qualname__, get_handlers(module)
        yield from map(_checksum_tensor, module.parameters(recurse=False))
        yield from map(_checksum_tensor, iterate_persistent_buffers(module))  # others are caches


def checksum_model(model: Any) -> list[object]:
    """Return a value that changes with any weight, and with the active steering or erasing."""
    if is_keras_model(model):
        return [_checksum_array(weight.numpy()) for weight in model.weights]
    return list(_iterate_torch_state(model))


def checksum_examples(examples: Examples) -> list[int]:
    """Return checksums of the examples that are rows of the caller's arrays."""
    if not isinstance(examples.items, StackedInputs):
        return []
    slices = make_slices(len(examples), _EXAMPLES_PER_BLOCK)
    blocks = (examples[rows].load_items() for rows in slices)
    return [_checksum_array(part) for block in blocks for part in list_parts(block)]
