"""Content digests of a loaded model's weights, settings and inputs."""

import hashlib
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np

from cavcore.utils.arrays import to_numpy


def _iterate_bytes(value: Any, max_depth: int = 5) -> Iterator[bytes | memoryview]:
    """Yield the bytes of tensors, arrays, numbers, strings and their containers; skip others."""
    if hasattr(value, "is_quantized"):  # a torch tensor
        if not (value.is_meta or type(value).__name__.startswith("Uninitialized")):
            dense = value.dequantize() if value.is_quantized else value.detach().to_dense()
            yield from _iterate_bytes(to_numpy(dense))
    elif isinstance(value, np.ndarray) and value.dtype != object:
        yield f"{value.dtype}{value.shape}".encode()
        yield np.ascontiguousarray(value).reshape(-1).view(np.uint8).data
    elif isinstance(value, str | int | float | np.number):
        yield repr(value).encode()
    elif max_depth and isinstance(value, Mapping):
        yield from _iterate_bytes(sorted(value.items(), key=lambda item: str(item[0])), max_depth)
    elif max_depth and isinstance(value, list | tuple):
        for item in value:
            yield from _iterate_bytes(item, max_depth - 1)


def compute_content_digest(values: Iterable[Any]) -> str:
    """Return the first 12 hexadecimal digits of the SHA-256 digest of all `values`."""
    digest = hashlib.sha256()
    for value in values:
        for chunk in _iterate_bytes(value):
            digest.update(chunk)
    return digest.hexdigest()[:12]
