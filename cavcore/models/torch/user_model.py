"""Loading the user's torch module: one in memory, or one that a function of theirs builds."""

from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import nn

from cavcore.config.inputs import Model
from cavcore.datasets.example_set import Examples
from cavcore.datasets.in_memory import is_keras_model
from cavcore.datasets.user_code import UserCode, wrap_user_errors
from cavcore.extraction.batching import repeat_first_example, stack_inputs
from cavcore.extraction.encoders import (
    convert_if_grayscale,
    make_array_encoder,
    make_user_encoders,
    resolve_preprocess,
)
from cavcore.extraction.network import LoadedModel
from cavcore.extraction.source import InMemoryModel
from cavcore.models.torch.calling import to_tensor, use_evaluation_mode
from cavcore.models.torch.checkpoints import apply_weights, read_checkpoint
from cavcore.models.torch.tokenization import attach_tokenizer
from cavcore.models.torch.transformers_config import (
    add_config_metadata,
    allow_batches,
    find_transformers_model,
)
from cavcore.models.torch.wrappers import returns_output_of
from cavcore.utils.errors import InputError


def _resolve_module(spec: Model, provided: Any, code: UserCode) -> nn.Module:
    """Return the module that `provided` is or builds. If it is None, `spec.name` builds one."""
    if isinstance(provided, nn.Module):
        if spec.weights:
            raise InputError("model.weights would change your model. Load them into it yourself.")
        return provided
    if provided is None:
        module = code.import_function("model.name", spec.name or "")()
    elif callable(provided):
        module = wrap_user_errors("model", provided)()
    else:
        raise InputError(
            f"model: {type(provided).__name__} is not a torch.nn.Module or a Keras model."
        )
    if is_keras_model(module):
        raise InputError(f"model.name: {spec.name} returns a Keras model. Set `source: keras`.")
    if not isinstance(module, nn.Module):
        raise InputError(f"model.name: {spec.name} returns {type(module).__name__}, not a Module.")
    if spec.weights:
        apply_weights(module, read_checkpoint(spec.weights).state, spec.weights)
    return module


def _is_transparent_wrapper(loaded: LoadedModel, inner: nn.Module, pool: Examples) -> bool:
    """Return whether `loaded.module` returns the output of `inner` for the pool's first example."""
    encode = loaded.encoders.get(pool.kind, make_array_encoder(to_tensor))
    # Tracing reports a failure later, with the example that caused it.
    with suppress(Exception), use_evaluation_mode(loaded.module), allow_batches(inner):
        batch = repeat_first_example(stack_inputs(encode(pool[:1].load_items())), 2)
        return returns_output_of(loaded.module, inner, batch)
    return False


def load_user_model(
    spec: Model, provided: InMemoryModel, code: UserCode, pool: Examples
) -> LoadedModel:
    """Load a model with `source: python`. `spec` names the functions that `provided` lacks."""
    module = _resolve_module(spec, provided.module, code)
    preprocess = resolve_preprocess(spec, provided, code)
    first_layer = next((m for m in module.modules() if list(m.parameters(recurse=False))), None)
    is_grayscale = isinstance(first_layer, nn.Conv2d) and first_layer.in_channels == 1

    def convert_image(image: Any) -> torch.Tensor:
        pixels = np.atleast_3d(np.array(convert_if_grayscale(image) if is_grayscale else image))
        return torch.from_numpy(pixels).permute(2, 0, 1) / 255

    def load_with_config(inner: nn.Module) -> LoadedModel:
        """Take the task, the labels and the maximum length from the config of `inner`."""
        tokenizer = getattr(preprocess, "__wrapped__", None)
        if hasattr(tokenizer, "model_max_length"):
            first_text = pool[:1].load_items()[0] if pool.kind == "texts" else ""
            loaded = attach_tokenizer(tokenizer, module, spec, inner, first_text)
        elif spec.chat or spec.max_length:
            raise InputError("model: `chat` and `max_length` need a tokenizer as `preprocess`.")
        else:
            encoders = make_user_encoders(spec, preprocess, to_tensor, convert_image, is_grayscale)
            loaded = LoadedModel(module, encoders)
        return replace(add_config_metadata(loaded, inner), from_library=False)

    inner = find_transformers_model(module)
    if inner is not None and inner is not module:
        loaded = load_with_config(inner)
        is_same_task = spec.task is not None and spec.task == loaded.task
        if is_same_task or _is_transparent_wrapper(loaded, inner, pool):
            return loaded
    return load_with_config(module)
