"""Reading the `inputs` argument of `Tcav` and `Results.locate`, and merging per-batch results."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from cavcore.datasets.example_set import Examples
from cavcore.datasets.in_memory import get_model_arguments, read_contents
from cavcore.utils.arrays import Array
from cavcore.utils.errors import InputError, prefix_errors

Preprocess = Callable[[Any], Any] | None
BatchResult = tuple[Array, Array]  # the indices of a batch's examples, and a value for each


def check_preprocess(preprocess: object) -> None:
    """Raise `InputError` unless `preprocess` is callable or None."""
    if not (preprocess is None or callable(preprocess)):
        raise InputError(f"preprocess must be a function or a tokenizer, not {preprocess!r}.")


def read_inputs(inputs: Any, model: Any, preprocess: Preprocess) -> Examples:
    """Return `inputs` as an example set for `preprocess`, or for `model` if that is None."""
    with prefix_errors("inputs"):
        arguments = get_model_arguments(None if preprocess else model)
        return Examples.from_contents("inputs", read_contents(inputs, "inputs", arguments))


def merge_batches(batches: Sequence[BatchResult]) -> Array:
    """Return the values of all batches in example order, padded with zeros to the largest shape."""
    example_count = sum(len(indices) for indices, _ in batches)
    shape = np.max([values.shape[1:] for _, values in batches], axis=0)
    merged = np.zeros((example_count, *shape), batches[0][1].dtype)
    for indices, values in batches:
        region: Any = indices, *map(slice, values.shape[1:])
        merged[region] = values
    return merged
