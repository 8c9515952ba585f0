"""Intercepting each call of a layer, a softmax or a sigmoid while a Keras model runs."""

import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, NamedTuple

import keras

from cavcore.extraction.outputs import get_float_tensors
from cavcore.models.keras._compat import get_activation_module, get_mask, set_mask

# Takes a layer and its pending call, whose `args` are the layer and its inputs. Returns the output.
LayerHook = Callable[[Any, partial[Any]], Any]

_HOOK_LOCK = threading.RLock()  # the hooks replace attributes that all threads share


class OutputActivation(NamedTuple):
    """One call of softmax, log_softmax or sigmoid, which may be the one that gives the output."""

    name: str
    logits: Any
    result: Any


class MaskTracker:
    """Tracks the token mask of each sequence tensor, also through layers that drop Keras's mask."""

    def __init__(self) -> None:
        # By tensor id. The tensor is stored too, so that its id cannot be reused.
        self._inherited: dict[int, tuple[Any, Any]] = {}

    def get_mask(self, tensor: Any) -> Any:
        """Return the (examples, positions) mask of `tensor`, or None."""
        mask = get_mask(tensor)
        if getattr(mask, "ndim", 0) == 2:
            return mask
        return self._inherited[id(tensor)][1] if id(tensor) in self._inherited else None

    def propagate_mask(self, inputs: Any, output: Any) -> None:
        """Assign the first mask among a layer's input sequences to its output sequences."""
        masks = (self.get_mask(x) for x in get_float_tensors(inputs).values() if x.ndim == 3)
        if (mask := next((mask for mask in masks if mask is not None), None)) is not None:
            sequences = (x for x in get_float_tensors(output).values() if x.ndim == 3)
            self._inherited |= {id(sequence): (sequence, mask) for sequence in sequences}


def add_shift(tensor: Any, shift: Any) -> Any:
    """Return `tensor + shift`, with the mask of `tensor` for the layers that follow."""
    total = tensor + keras.ops.convert_to_tensor(shift, tensor.dtype)
    set_mask(total, get_mask(tensor))
    return total


def call_unchanged(_layer: Any, call: Callable[[], Any]) -> Any:
    """Run a layer's call. This is the `LayerHook` that has no effect."""
    return call()


@contextmanager
def install_hooks(hook: LayerHook, activations: list[OutputActivation]) -> Iterator[None]:
    """Route this thread's layer calls through `hook`, and append its activations to `activations`.

    Keras has no forward hooks, and a model that is rebuilt up to a layer cannot reach nested or
    subclassed layers. So `keras.Layer.__call__` is replaced until the context exits.
    """
    thread_id = threading.get_ident()

    def call_layer(layer: Any, *args: Any, **kwargs: Any) -> Any:
        call = partial(original_call, layer, *args, **kwargs)
        return hook(layer, call) if threading.get_ident() == thread_id else call()

    def call_activation(name: str, function: Any, logits: Any, *args: Any, **kwargs: Any) -> Any:
        result = function(logits, *args, **kwargs)
        if threading.get_ident() == thread_id:
            activations.append(OutputActivation(name, logits, result))
        return result

    with _HOOK_LOCK, ExitStack() as cleanup:
        original_call = keras.Layer.__call__
        cleanup.callback(setattr, keras.Layer, "__call__", original_call)
        keras.Layer.__call__ = call_layer
        module = get_activation_module()
        for name in ("softmax", "log_softmax", "sigmoid"):
            function = getattr(module, name)
            cleanup.callback(setattr, module, name, function)
            setattr(module, name, partial(call_activation, name, function))
        yield
