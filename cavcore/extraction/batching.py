"""Grouping model inputs into batches without padding them."""

import math
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from operator import itemgetter
from typing import Any

import numpy as np

from cavcore.datasets.model_inputs import list_parts, map_parts
from cavcore.utils.arrays import Array
from cavcore.utils.threads import make_slices

Shape = tuple[int, ...]

_MAX_BUFFERED_VALUE_COUNT = 1 << 25  # input values in incomplete batches, before all are flushed


def count_values(inputs: Any) -> int:
    """Return the total number of elements in the tensors of `inputs`."""
    return sum(math.prod(tensor.shape) for tensor in list_parts(inputs))


def get_largest_part(inputs: Any) -> Any:
    """Return the tensor of `inputs` that has the most elements."""
    return max(list_parts(inputs), key=count_values)


def get_shapes(inputs: Any) -> tuple[Shape, ...]:
    """Return the shape of each tensor of `inputs`."""
    return tuple(tuple(tensor.shape) for tensor in list_parts(inputs))


def stack_inputs(inputs: Any) -> Any:
    """Return an encoder's result as one batch. A list of examples is stacked along a new axis."""
    if not isinstance(inputs, list):
        return inputs
    is_torch = hasattr(list_parts(inputs[0])[0], "detach")
    stack = sys.modules["torch"].stack if is_torch else np.stack
    return map_parts(lambda *tensors: stack(tensors), *inputs)


def select_examples(batch: Any, index: int | slice | list[int] | Array) -> Any:
    """Return `batch` with each of its tensors indexed by `index` on axis 0."""
    return map_parts(itemgetter(index), batch)


def unstack_examples(examples: Any) -> Any:
    """Split a dict or tuple of batched tensors into a list of examples. Return others unchanged."""
    if not isinstance(examples, dict | tuple):
        return examples
    return [select_examples(examples, index) for index in range(len(list_parts(examples)[0]))]


def repeat_first_example(batch: Any, copy_count: int) -> Any:
    """Return a batch of `copy_count` copies of the first example of `batch`."""
    return select_examples(batch, [0] * copy_count)


def iterate_batches(
    chunks: Sequence[slice],
    encoded_chunks: Iterable[Any],
    get_batch_size: Callable[[int], int],
    get_key: Callable[[Any], str] = lambda _example: "",
) -> Iterator[tuple[Array, Any]]:
    """Yield the example indices and the inputs of each batch.

    `encoded_chunks` has the inputs for each slice of `chunks`, either stacked or as a list of
    examples. Examples in a list share a batch only if their shapes and their `get_key` are equal.
    `get_batch_size` takes the number of input values in one example.
    """
    buckets: dict[tuple[tuple[Shape, ...], str], dict[int, Any]] = {}
    buffered_count = 0

    def pop_batch(key: tuple[tuple[Shape, ...], str]) -> tuple[Array, Any]:
        nonlocal buffered_count
        bucket = buckets.pop(key)
        batch = stack_inputs(list(bucket.values()))
        buffered_count -= count_values(batch)
        return np.array(list(bucket)), batch

    for chunk, inputs in zip(chunks, encoded_chunks, strict=True):
        indices = np.arange(chunk.start, chunk.stop)
        if not isinstance(inputs, list):
            batch_size = get_batch_size(count_values(inputs) // len(indices))
            for rows in make_slices(len(indices), batch_size):
                yield indices[rows], select_examples(inputs, rows)
            continue
        for index, example in zip(indices, inputs, strict=True):
            key, value_count = (get_shapes(example), get_key(example)), count_values(example)
            buckets.setdefault(key, {})[index] = example
            buffered_count += value_count
            if buffered_count > _MAX_BUFFERED_VALUE_COUNT:
                yield from map(pop_batch, list(buckets))
            elif len(buckets[key]) >= get_batch_size(value_count):
                yield pop_batch(key)
    yield from map(pop_batch, list(buckets))
