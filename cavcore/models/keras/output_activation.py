"""Finding a final sigmoid or softmax that does not go through Keras, such as `tf.nn.sigmoid`.

A backend has too many such functions to intercept them all. So a layer's output is replaced by
random probe values, and the model's output is compared with each known activation of them.
"""

from collections.abc import Callable, Iterable
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from keras import ops
from scipy import special

from cavcore.extraction.outputs import get_float_tensors, replace_tensor
from cavcore.extraction.targets import PROBABILITY_OUTPUT_MESSAGE
from cavcore.models.keras.hooks import LayerHook, call_unchanged
from cavcore.utils.arrays import Array, make_rng
from cavcore.utils.errors import InputError

_ACTIVATIONS: list[tuple[str, Callable[[Array], Array]]] = [
    ("sigmoid", special.expit),
    ("sigmoid", special.log_expit),
    ("softmax", partial(special.softmax, axis=1)),
    ("softmax", partial(special.log_softmax, axis=1)),
]
_SATURATING_SCALES = 30, -30, 100, -100, 300, -300


class LogitLayer(NamedTuple):
    """The layer that returns the logits, and the activation that the model applies to them."""

    layer: Any
    activation: str


def _is_close(first: Array, second: Array) -> bool:
    return first.shape == second.shape and np.allclose(first, second, rtol=1e-4, atol=1e-6)


def is_in_unit_interval(values: Array) -> bool:
    """Return whether all `values` are between 0 and 1."""
    return bool(0 <= values.min() <= values.max() <= 1)


def _probe_layer(
    layer: Any, scale: int, compute_outputs: Callable[[LayerHook], Array]
) -> tuple[Array, Array]:
    """Return random values that replaced the layer's output, and the model's output for them."""
    probes: list[Array] = [np.empty((0, 0))]

    def replace_output(called_layer: Any, call: Callable[[], Any]) -> Any:
        output = call()
        if called_layer is not layer or not (tensors := get_float_tensors(output)):
            return output
        key, tensor = next(iter(tensors.items()))
        rng = make_rng(0, "probe", scale)
        values = scale * rng.standard_normal(tuple(tensor.shape), np.float32)
        probes.append(values.reshape(*values.shape[:1], -1))
        return replace_tensor(output, key, ops.convert_to_tensor(values, tensor.dtype))

    outputs = compute_outputs(replace_output)
    return probes[-1], outputs


def find_logit_layer(
    layers: Iterable[Any], compute_outputs: Callable[[LayerHook], Array]
) -> LogitLayer | None:
    """Return the layer that gives the logits, or None if the outputs already are logits.

    `layers` is in reverse execution order, and `compute_outputs` returns (examples, outputs). Raise
    `InputError` if the outputs are probabilities but not a known activation of a layer's output.
    """
    baseline = compute_outputs(call_unchanged)
    if not (is_in_unit_interval(baseline) or baseline.max() <= 0):
        return None
    for layer in layers:
        probe, outputs = _probe_layer(layer, 1, compute_outputs)
        if np.array_equal(outputs, baseline) or _is_close(outputs, probe):
            continue  # the output does not depend on this layer, or is that of this layer
        for name, activation in _ACTIVATIONS:
            if _is_close(outputs, activation(probe)):
                return LogitLayer(layer, name)
        saturated = (_probe_layer(layer, s, compute_outputs)[1] for s in _SATURATING_SCALES)
        if all(map(is_in_unit_interval, saturated)):
            raise InputError(PROBABILITY_OUTPUT_MESSAGE)
        break
    return None
