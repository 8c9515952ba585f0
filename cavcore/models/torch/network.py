"""The implementation of `cavcore.extraction.network.Network` for torch models."""

import copy
import importlib
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import cached_property, partial
from typing import Any

import torch
from torch import nn

from cavcore.config.inputs import Model, Setup
from cavcore.datasets.example_set import Examples
from cavcore.datasets.user_code import UserCode
from cavcore.extraction.batching import repeat_first_example
from cavcore.extraction.encoders import make_array_encoder
from cavcore.extraction.identity import compute_content_digest
from cavcore.extraction.network import ForwardFunction, ForwardOptions, LoadedModel, Readout
from cavcore.extraction.runner import ModelRunner
from cavcore.extraction.source import InMemoryModel, Layout, ProvidedModel, TrainedModel
from cavcore.models.torch.calling import get_named_inputs, to_tensor, use_evaluation_mode
from cavcore.models.torch.capture import LayerCapture, copy_to_host
from cavcore.models.torch.optimization import convert_to_bfloat16, fold_batch_norms, use_onednn
from cavcore.models.torch.outputs import OutputReader
from cavcore.models.torch.tracing import ModelTrace, check_traceable
from cavcore.models.torch.transformers_config import allow_batches, find_transformers_model
from cavcore.models.torch.user_model import load_user_model
from cavcore.utils.arrays import Array
from cavcore.utils.errors import InputError
from cavcore.utils.threads import get_thread_count


def _load_model(
    spec: Model, provided: ProvidedModel, pool: Examples, code: UserCode, undo: ExitStack
) -> LoadedModel:
    if isinstance(provided, TrainedModel):
        # Imported here, since the reference models need pandas.
        from cavcore.models.reference.training import rebuild_model

        return rebuild_model(spec, provided)
    if spec.source == "python":
        return load_user_model(spec, provided or InMemoryModel(None), code, pool)
    source = importlib.import_module(f"cavcore.models.torch.sources.{spec.source}")
    if spec.source == "huggingface":
        undo.enter_context(source.silence_transformers())
    return source.load_model(spec)


def _select_device(model: nn.Module, requested: str, may_move: bool) -> torch.device:
    """Return the device that `run.device` requests, and move `model` there if `may_move`."""
    if requested.startswith("cuda") and not torch.cuda.is_available():
        raise InputError(
            f"run.device is {requested!r}, but torch finds no CUDA device. Set it to auto or cpu."
        )
    if may_move:
        default = "cuda" if torch.cuda.is_available() else "cpu"
        device = torch.device(default if requested == "auto" else requested)
        model.to(device)
        return device
    device = next(model.parameters(), torch.empty(0)).device
    if requested not in ("auto", device.type, str(device)):
        raise InputError(
            f"run.device is {requested!r}, but the model is on {device}. Move it with model.to()."
        )
    return device


def _sort_if_strings(value: Any) -> Any:
    """Sort a collection of strings. It may come from a set, whose order differs between runs."""
    is_strings = isinstance(value, list | tuple | set) and all(isinstance(v, str) for v in value)
    return sorted(value) if is_strings else value


def _iterate_settings(model: nn.Module) -> Iterator[Any]:
    """Yield each module's name, class and public attributes, such as a stride or a scale."""
    for name, module in model.named_modules():
        yield name, type(module).__qualname__
        attributes = vars(module).items()
        yield {key: _sort_if_strings(value) for key, value in attributes if not key.startswith("_")}


class TorchNetwork:
    """A loaded torch model. Closing `undo` restores the model and torch's global settings."""

    compiles_each_shape = False
    settings_digest = ""

    def __init__(
        self, setup: Setup, provided: ProvidedModel, pool: Examples, code: UserCode, undo: ExitStack
    ) -> None:
        undo.callback(torch.set_num_threads, torch.get_num_threads())
        torch.set_num_threads(get_thread_count())
        self._undo, self._uses_bfloat16 = undo, setup.model.precision == "bfloat16"
        self.loaded = _load_model(setup.model, provided, pool, code, undo)
        self.loaded.encoders.setdefault("arrays", make_array_encoder(to_tensor))
        self._model = model = self.loaded.module
        is_caller_owned = isinstance(provided, InMemoryModel) and provided.module is model
        device = _select_device(model, setup.run.device, may_move=not is_caller_owned)
        self.on_cpu = device.type == "cpu"
        # One batch per core scales better than one batch over all cores.
        self.worker_count = get_thread_count() if self.on_cpu and self.loaded.from_library else 1
        # Computed before any forward pass, which may add attributes.
        if not is_caller_owned:
            self.settings_digest = compute_content_digest(_iterate_settings(model))
        check_traceable(model)
        undo.enter_context(use_evaluation_mode(model))
        if self.loaded.vocabulary:
            undo.enter_context(allow_batches(find_transformers_model(model)))
        self._initial_modules = list(model.modules())

    def trace_layers(self, batch: Any, readout: Readout) -> ModelTrace:
        """Return the layer calls of a forward pass over `batch`."""
        self._trial_batch = batch
        self._reader = self._undo.enter_context(OutputReader(self._model, readout, batch))
        self._trace = ModelTrace(self._model, batch, self._reader)
        self.ends_in_sigmoid = nn.Sigmoid in self._reader.skipped_activations
        return self._trace

    def has_new_layers(self) -> bool:
        """Return whether a forward pass has added or replaced a submodule."""
        return list(self._model.modules()) != self._initial_modules

    @torch.no_grad()
    def compute_outputs(self, batch: Any) -> Array:
        """Return the outputs of the unoptimized model, as (examples, outputs)."""
        return copy_to_host(self._reader.compute_outputs(self._model, batch))

    def get_named_inputs(self, batch: Any) -> Mapping[str, Any]:
        """Return the parts of `batch` by the names of the model's parameters."""
        if not hasattr(self, "_reader"):  # the first batch is encoded before `trace_layers`
            return get_named_inputs(self._model, batch)
        return self._reader.get_named_inputs(self._model, batch)

    def iterate_weights(self) -> Iterator[Any]:
        """Yield the name and the tensor of each buffer and parameter."""
        return iter((dict(self._model.named_buffers()) | self._model.state_dict()).items())

    @cached_property
    def _optimized_model(self) -> nn.Module:
        model, may_rewrite = self._model, self.on_cpu and self.loaded.from_library
        batch = repeat_first_example(self._trial_batch, 1)
        compute_outputs = partial(self._reader.compute_outputs, batch=batch)
        if may_rewrite:
            model = fold_batch_norms(model, compute_outputs, self._trace.requested_names)
        if self._uses_bfloat16:
            model = copy.deepcopy(model) if model is self._model else model
            convert_to_bfloat16(model, compute_outputs)
        if may_rewrite:
            use_onednn(model, compute_outputs, self._trace.requested_names)
        return model

    @contextmanager
    def capture_layers(
        self, layouts: Sequence[Layout], options: ForwardOptions
    ) -> Iterator[ForwardFunction]:
        """Yield a function that runs a batch and captures the layers of `layouts`."""
        model = self._optimized_model if options.optimize_model else self._model
        sites = [layout.site for layout in layouts if layout.site]
        with LayerCapture(model, self._reader, sites, options) as capture:
            capture.callback(torch.set_num_threads, get_thread_count())
            worker_count = self.worker_count if options.optimize_model else 1
            # With a GPU, the threads that decode the examples use the cores.
            torch.set_num_threads(get_thread_count() // worker_count if self.on_cpu else 1)
            yield capture.run_forward


def open_source(
    setup: Setup, pool: Examples, provided: ProvidedModel, functions: Mapping[str, Any]
) -> ModelRunner:
    """Load the torch model of `setup`. `functions` are the in-memory class functions, by name."""
    return ModelRunner(setup, pool, partial(TorchNetwork, setup, provided, pool), functions)
