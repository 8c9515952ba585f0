"""The implementation of the `Network` interface for Keras models."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from typing import Any

import keras
import numpy as np
from keras import ops

from cavcore.config.inputs import Setup
from cavcore.datasets.model_inputs import list_parts, map_parts
from cavcore.datasets.user_code import UserCode
from cavcore.extraction.metadata import Site
from cavcore.extraction.network import ForwardFunction, ForwardOptions, ForwardResult, Readout
from cavcore.extraction.outputs import (
    find_logits,
    get_float_tensors,
    make_function_column,
    sample_output_values,
)
from cavcore.extraction.source import InMemoryModel, Layout
from cavcore.extraction.targets import PROBABILITY_OUTPUT_MESSAGE
from cavcore.models.keras import backends, hooks
from cavcore.models.keras.hooks import LayerHook, MaskTracker, OutputActivation, call_unchanged
from cavcore.models.keras.loading import load_model
from cavcore.models.keras.output_activation import LogitLayer, find_logit_layer, is_in_unit_interval
from cavcore.models.keras.tracing import LayerTracer
from cavcore.models.recording import CallRecorder, StopForward, check_gradients
from cavcore.utils.arrays import Array, to_numpy
from cavcore.utils.errors import InputError


def _to_float_array(tensor: Any) -> Array:
    # Unlike `to_numpy`, Keras densifies sparse outputs and TensorFlow's IndexedSlices gradients.
    values = ops.convert_to_numpy(tensor)
    return values if values.dtype == np.float64 else values.astype(np.float32, copy=False)


def _produces_output(activation: OutputActivation, output: Any) -> bool:
    if activation.result is output:
        return True
    with suppress(TypeError):  # a result from a recurrent layer's traced loop has no values
        result, expected = (_to_float_array(x).ravel() for x in (activation.result, output))
        return result.shape == expected.shape and np.allclose(result, expected, rtol=1e-6, atol=0)
    return False


def _make_hook(recorder: CallRecorder, masks: MaskTracker | None = None) -> LayerHook:
    def record_call(layer: Any, call: partial[Any]) -> Any:
        output = recorder.run_call(layer, call)
        if masks:
            masks.propagate_mask(call.args[1:], output)
        return recorder.finish_call(layer, output)

    return record_call


class KerasNetwork:
    """A Keras model as a `Network`. Changes to global state are undone when `cleanup` closes."""

    on_cpu = True
    worker_count = 1
    settings_digest = ""
    compiles_each_shape = keras.config.backend() == "jax"

    def __init__(
        self, setup: Setup, provided: InMemoryModel | None, code: UserCode, cleanup: ExitStack
    ) -> None:
        if setup.run.device != "auto":
            raise InputError(
                f"run.device={setup.run.device!r} is not supported, because Keras selects the "
                "device itself. Remove this key."
            )
        self.loaded = load_model(setup.model, provided or InMemoryModel(None), code)
        self._model, self._cleanup = self.loaded.module, cleanup
        self._activations: list[OutputActivation] = []  # of the latest forward pass
        self._output_activation_index: int | None = None  # negative index into `_activations`
        self._logit_layer: LogitLayer | None = None  # if the output activation bypasses Keras
        cleanup.enter_context(backends.disable_global_tf32())

    def _call_model(self, batch: Any, hook: LayerHook) -> Any:
        self._activations.clear()
        inputs = map_parts(ops.convert_to_tensor, batch)
        inputs = list(inputs) if isinstance(inputs, tuple) else inputs
        with backends.disable_thread_tf32(), hooks.install_hooks(hook, self._activations):
            return self._model(inputs, training=False)

    def _select_output(self, output: Any, batch_size: int) -> Any:
        """Return the tensor of `output` that holds the logits, or the probabilities."""
        key, names = self._readout.spec.output, getattr(self._model, "output_names", [])
        if isinstance(output, list | tuple) and isinstance(key, str) and key in names:
            output = dict(zip(names, output, strict=True))
        return find_logits(output, batch_size, key)

    def _compute_output_tensor(self, batch: Any, hook: LayerHook) -> Any:
        """Return the (batch, outputs) tensor that the readout defines."""
        layer_logits = []

        def record_logits(layer: Any, call: partial[Any]) -> Any:
            output = hook(layer, call)
            if self._logit_layer and layer is self._logit_layer.layer:
                layer_logits.append(next(iter(get_float_tensors(output).values())))
            return output

        output = self._call_model(batch, record_logits)
        batch_size, columns = len(list_parts(batch)[0]), []
        if self._readout.needs_logits is None:
            columns.append(sample_output_values(output, batch_size, ops))
        elif self._readout.needs_logits:
            if self._output_activation_index is not None:
                logits = self._activations[self._output_activation_index].logits
            elif self._logit_layer:
                logits = layer_logits[-1]
            else:
                logits = self._select_output(output, batch_size)
            columns.append(ops.reshape(logits, (batch_size, -1)))
        for name, function in self._readout.functions.items():
            columns.append(make_function_column(name, function(output), batch_size, ops))
        return ops.concatenate(columns, axis=1)

    def _locate_logits(self, trial_batch: Any, output: Any) -> str | None:
        """Record where the logits are read. Return the name of the output activation, if any."""

        def compute_outputs(hook: LayerHook) -> Array:
            with backends.disable_gradients():
                tensor = self._select_output(self._call_model(trial_batch, hook), 2)
                return _to_float_array(tensor).reshape(2, -1)

        tensor = self._select_output(output, 2)
        for offset, activation in enumerate(reversed(self._activations), 1):
            if _produces_output(activation, tensor):
                self._output_activation_index = -offset
                return activation.name
        if self._tracer.has_output_activation and is_in_unit_interval(_to_float_array(tensor)):
            raise InputError(PROBABILITY_OUTPUT_MESSAGE)
        layers = reversed(self._tracer.layers.values())
        self._logit_layer = find_logit_layer(layers, compute_outputs)
        return self._logit_layer.activation if self._logit_layer else None

    def trace_layers(self, trial_batch: Any, readout: Readout) -> LayerTracer:
        """Return the layer calls for a batch of two copies of an example."""
        self._readout = readout
        self._tracer = LayerTracer(self._model, self._cleanup, self._activations)
        with backends.disable_gradients():
            # A layer that is not yet built also runs on placeholders, which must not be traced.
            self._call_model(trial_batch, call_unchanged)
            output = self._call_model(trial_batch, self._tracer)
        has_logits = bool(readout.needs_logits) and readout.task != "regression"
        self.ends_in_sigmoid = has_logits and self._locate_logits(trial_batch, output) == "sigmoid"
        return self._tracer

    def has_new_layers(self) -> bool:
        """Return False, because Keras does not allow adding sublayers to a built layer."""
        return False

    def compute_outputs(self, batch: Any, hook: LayerHook = call_unchanged) -> Array:
        """Return the (batch, outputs) matrix that the readout defines."""
        with backends.disable_gradients():
            return _to_float_array(self._compute_output_tensor(batch, hook))

    def get_named_inputs(self, batch: Any) -> Mapping[str, Any]:
        """Return the tensors of `batch` by the names of the model's inputs."""
        if not isinstance(batch, tuple):
            return batch if isinstance(batch, dict) else {}
        names = [tensor.name for tensor in getattr(self._model, "inputs", None) or ()]
        return dict(zip(names or map(str, range(len(batch))), batch, strict=False))

    def iterate_weights(self) -> Iterator[Array]:
        """Yield the model's weights as arrays."""
        return map(to_numpy, self._model.weights)

    def _forward(
        self, sites: Sequence[Site], options: ForwardOptions, batch: Any, _is_padded: bool
    ) -> ForwardResult:
        layers = [(self._tracer.layers[site.module], site) for site in sites]
        captured = {}
        # With gradients, the outputs come from a second, differentiated pass.
        reads_outputs = options.needs_outputs and not options.needs_gradients

        def capture_tensor(index: int, tensor: Any) -> Any:
            captured[index] = tensor
            if len(captured) == len(sites) and not (reads_outputs or options.needs_shifts):
                raise StopForward
            return tensor

        def forward_with_shift(index: int, shift: Array) -> Array:
            shifted_pass = recorder.make_shifted_pass(index, partial(hooks.add_shift, shift=shift))
            return self.compute_outputs(batch, _make_hook(shifted_pass))

        def forward_with_offsets(offsets: list[Any]) -> Any:
            offset_pass = CallRecorder(layers, lambda k, x: hooks.add_shift(x, offsets[k]))
            return self._compute_output_tensor(batch, _make_hook(offset_pass))

        def backward(output_gradients: Array) -> list[Array]:
            gradients = backpropagate(ops.convert_to_tensor(output_gradients, outputs.dtype))
            check_gradients(sites, gradients)
            return list(map(_to_float_array, gradients))

        recorder = CallRecorder(layers, capture_tensor, options.use_replay)
        outputs, mask_tracker = ops.zeros(0), MaskTracker()
        with suppress(StopForward), backends.disable_gradients():
            outputs = self._compute_output_tensor(batch, _make_hook(recorder, mask_tracker))
        recorder.check_all_reached()
        tensors = [captured.pop(index) for index in range(len(sites))]
        if options.needs_gradients:
            # The gradient at a layer equals the gradient with respect to a zero offset added to it.
            zeros = list(map(ops.zeros_like, tensors))
            outputs, backpropagate = backends.compute_vjp(forward_with_offsets, zeros)
        needs_values = not (options.needs_gradients or options.needs_shifts)
        masks = map(mask_tracker.get_mask, tensors)
        return ForwardResult(
            values=list(map(_to_float_array, tensors)) if needs_values else [],
            shapes=[tuple(tensor.shape) for tensor in tensors],
            outputs=_to_float_array(outputs),
            masks=[None if mask is None else _to_float_array(mask).astype(bool) for mask in masks],
            backward=backward,
            forward_with_shift=forward_with_shift,
        )

    @contextmanager
    def capture_layers(
        self, layouts: Sequence[Layout], options: ForwardOptions
    ) -> Iterator[ForwardFunction]:
        """Provide a forward function that captures these layers."""
        yield partial(self._forward, [layout.site for layout in layouts if layout.site], options)
