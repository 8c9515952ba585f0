"""What differs between the Keras backends: vector-Jacobian products and float32 precision.

Each backend is optional, so it is imported only in the function that needs it.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from functools import cache
from typing import Any

import keras

from cavcore.utils.errors import InputError

Function = Callable[[list[Any]], Any]
# Maps a gradient with respect to a function's value to those with respect to its arguments.
Backward = Callable[[Any], Sequence[Any]]


def _compute_jax_vjp(function: Function, arguments: list[Any]) -> tuple[Any, Backward]:
    import jax

    @cache
    def is_connected(index: int) -> bool:
        """Return whether the value depends on an argument. JAX gives zeros, not None, if not."""

        def trace_argument(argument: Any) -> tuple[Any, bool]:
            value = function([*arguments[:index], argument, *arguments[index + 1 :]])
            return value, isinstance(value, jax.core.Tracer)

        return jax.vjp(trace_argument, arguments[index], has_aux=True)[2]

    def backward(value_gradient: Any) -> list[Any]:
        (gradients,) = pullback(value_gradient)
        return [g if g.any() or is_connected(k) else None for k, g in enumerate(gradients)]

    value, pullback = jax.vjp(function, arguments)
    return value, backward


def _compute_tensorflow_vjp(function: Function, arguments: list[Any]) -> tuple[Any, Backward]:
    import tensorflow as tf

    with tf.GradientTape(persistent=True, watch_accessed_variables=False) as tape:
        tape.watch(arguments)
        value = function(arguments)
    return value, lambda value_gradient: tape.gradient(value, arguments, value_gradient)


def _compute_torch_vjp(function: Function, arguments: list[Any]) -> tuple[Any, Backward]:
    import torch

    with torch.enable_grad():
        value = function([argument.requires_grad_() for argument in arguments])

    def backward(value_gradient: Any) -> Sequence[Any]:
        if not value.requires_grad:
            return [None] * len(arguments)
        return torch.autograd.grad(
            value, arguments, value_gradient, retain_graph=True, allow_unused=True
        )

    return value, backward


_VJP_FUNCTIONS = {
    "jax": _compute_jax_vjp,
    "tensorflow": _compute_tensorflow_vjp,
    "torch": _compute_torch_vjp,
}


def compute_vjp(function: Function, arguments: list[Any]) -> tuple[Any, Backward]:
    """Return `function(arguments)` and its backward function.

    That returns None for an argument on which the value does not depend.
    """
    if (backend := keras.config.backend()) not in _VJP_FUNCTIONS:
        raise InputError(
            f"The Keras backend {backend!r} cannot compute gradients. Set model.backend to one of "
            f"{', '.join(_VJP_FUNCTIONS)}."
        )
    return _VJP_FUNCTIONS[backend](function, arguments)


def disable_gradients() -> AbstractContextManager[Any]:
    """Return a context in which no graph is recorded. Only torch records one by default."""
    if keras.config.backend() != "torch":
        return nullcontext()
    import torch

    return torch.no_grad()


@contextmanager
def disable_global_tf32() -> Iterator[None]:
    """Disable TF32, to which GPUs round float32 inputs, in all threads for TensorFlow and torch."""
    with ExitStack() as cleanup:
        if keras.config.backend() == "tensorflow":
            import tensorflow as tf

            config = tf.config.experimental
            set_enabled = config.enable_tensor_float_32_execution
            cleanup.callback(set_enabled, config.tensor_float_32_execution_enabled())
            set_enabled(False)
        elif keras.config.backend() == "torch":
            from torch import nn

            from cavcore.models.torch.calling import use_evaluation_mode

            cleanup.enter_context(use_evaluation_mode(nn.Module()))  # only its global settings
        yield


def disable_thread_tf32() -> AbstractContextManager[Any]:
    """Disable TF32 for JAX in this thread. A gradient has the precision of its forward pass."""
    if keras.config.backend() != "jax":
        return nullcontext()
    import jax

    return jax.default_matmul_precision("highest")
