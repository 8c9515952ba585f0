"""Checks that a model is deterministic and batch-independent, and reporting of its exceptions."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any, TypeVar

import numpy as np

from cavcore.datasets.example_set import Examples
from cavcore.datasets.model_inputs import list_parts
from cavcore.extraction.batching import get_shapes, select_examples, stack_inputs
from cavcore.extraction.network import ForwardOptions, Network
from cavcore.extraction.source import Layout
from cavcore.utils.arrays import Array, make_rng
from cavcore.utils.errors import InputError

# Both tolerances are relative to the largest absolute output.
_ROUNDING_TOLERANCE = 2e-3
_REPLAY_TOLERANCE = 1e-5
_MAX_SEARCHED_EXAMPLE_COUNT = 32  # in the search for two different examples of one shape

Result = TypeVar("Result")


def is_gpu_memory_error(error: BaseException | None) -> bool:
    """Recognize it by its name, so that neither torch nor TensorFlow has to be imported."""
    return type(error).__name__ in ("OutOfMemoryError", "ResourceExhaustedError")


def wrap_model_errors(
    examples: Examples, function: Callable[[], Result], batch_size: int | None = None
) -> Result:
    """Return `function()`, and re-raise an exception as an `InputError` that names `examples`.

    `batch_size` is the value of `run.batch_size` in effect, if it applies to `function`.
    """
    try:
        return function()
    except (InputError, MemoryError):
        raise
    except Exception as error:
        if not is_gpu_memory_error(error):
            cause = f"{type(error).__name__}: {error}"
            message = f"The model fails on {examples.describe_example(0)}: {cause}"
        elif batch_size:
            message = (
                f"CUDA ran out of memory with run.batch_size={batch_size}. Set a smaller value."
            )
        else:
            message = f"CUDA ran out of memory on {examples.key}. Use a device with more memory."
        raise InputError(message) from error


@contextmanager
def suppress_rejected_input() -> Iterator[None]:
    """Suppress the exception with which a model rejects an input, but no out-of-memory error.

    The type of that exception depends on the framework and on the user's code.
    """
    try:
        yield
    except Exception as error:
        if isinstance(error, MemoryError) or is_gpu_memory_error(error):
            raise


def outputs_differ(
    actual: Array, expected: Array, tolerance: float = _ROUNDING_TOLERANCE, equal_nan: bool = True
) -> bool:
    """Return whether the shapes differ, or a value by more than `tolerance * max(|expected|)`.

    If any difference is NaN, return `not equal_nan`.
    """
    if actual.shape != expected.shape:
        return True
    distance = np.abs(actual - expected).max(initial=0)
    if np.isnan(distance):
        return not equal_nan
    return bool(distance > tolerance * np.abs(expected).max(initial=0))


class ModelValidator:
    """Compares forward passes with the first `outputs` for a batch of two copies of an example."""

    def __init__(self, network: Network, trial_batch: Any) -> None:
        self._network, self._batch = network, trial_batch
        self.outputs = network.compute_outputs(trial_batch)[0]

    def check_deterministic(self) -> None:
        """Raise `InputError` if the outputs or the layers have changed since the first pass."""
        outputs = self._network.compute_outputs(self._batch)[0]
        if outputs_differ(outputs, self.outputs) or self._network.has_new_layers():
            raise InputError(
                "The model gives different outputs for the same input, so results would not be "
                "reproducible. Check for dropout that eval() does not disable, such as "
                "functional.dropout without training=self.training. Or the model changes as it "
                "runs, as BigBird does unless its attention_type is original_full."
            )

    def check_batch_independence(
        self, pool: Examples, make_trial_batch: Callable[[Examples], Any]
    ) -> None:
        """Raise `InputError` if an output depends on the batch's other examples, order or size.

        The validator's own example must be the first of `pool`.
        """
        is_user_model = not self._network.loaded.from_library
        indices = [len(pool) - 1]
        if is_user_model and pool.kind != "images":
            indices += range(1, min(len(pool), _MAX_SEARCHED_EXAMPLE_COUNT) - 1)
        batch_by_shapes = {get_shapes(self._batch): self._batch}
        for index in indices:
            other = make_trial_batch(pool[index : index + 1])
            batch = batch_by_shapes.setdefault(get_shapes(other), other)
            pairs = zip(list_parts(batch), list_parts(other), strict=True)
            if any((left != right).any() for left, right in pairs):
                validator = self if batch is self._batch else ModelValidator(self._network, batch)
                validator._check_independent_of(other)
                return
        if is_user_model:
            self._check_independent_of(self._batch)

    def _check_independent_of(self, other_batch: Any) -> None:
        """Run the example after the first one of `other_batch`, which has the same shape."""
        network = self._network
        # A second copy also changes the batch size, which would cost a compilation with JAX.
        copy_count = 1 if network.loaded.from_library or network.compiles_each_shape else 2
        batches = [other_batch] + [self._batch] * copy_count
        mixed = stack_inputs([select_examples(batch, 0) for batch in batches])
        if any(outputs_differ(row, self.outputs) for row in network.compute_outputs(mixed)[1:]):
            raise InputError(
                "The model's output for an example depends on the others in its batch. Check for "
                "batch norm without running statistics, for attention or a recurrent layer that "
                "lacks batch_first=True, and for a class's function that mixes the examples."
            )

    def supports_replay(self, layouts: Sequence[Layout]) -> bool:
        """Return whether a shifted pass may reuse the recorded outputs of the earlier layers.

        It may not if a layer has side effects, or if the model modifies an earlier output in place.
        """
        expected = self._compute_shifted_outputs(layouts, use_replay=False)
        actual = self._compute_shifted_outputs(layouts, use_replay=True)
        return not outputs_differ(actual, expected, _REPLAY_TOLERANCE)

    def _compute_shifted_outputs(self, layouts: Sequence[Layout], use_replay: bool) -> Array:
        options, outputs = ForwardOptions(needs_shifts=True, use_replay=use_replay), []
        with self._network.capture_layers(layouts, options) as forward:
            result = forward(self._batch, False)
            with suppress(Exception):  # any failure shortens `outputs`, which counts as a mismatch
                for layer, shape in enumerate(result.shapes):
                    shift = make_rng(0, "replay").standard_normal(shape, np.float32)
                    if use_replay:  # only a second replay sees what the first modified in place
                        result.forward_with_shift(layer, shift)
                    outputs.append(result.forward_with_shift(layer, shift))
        return np.array(outputs)
