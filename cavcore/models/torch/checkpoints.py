"""Reading checkpoint files without running code, and loading their weights into a model."""

import pickle
import re
from argparse import Namespace
from collections import OrderedDict
from collections.abc import Callable, Collection, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor, nn

from cavcore.config.inputs import Model
from cavcore.models.torch._compat import copy_state_metadata
from cavcore.utils.errors import InputError, format_values

StateDict = dict[str, Tensor]

_READ_ERRORS = OSError, EOFError, RuntimeError, KeyError, SafetensorError, pickle.UnpicklingError
# The keys under which training scripts nest the state dict, in order of preference.
_STATE_KEYS = "state_dict", "state_dict_ema", "model_state_dict", "model"
_LEGACY_DENSENET_KEY = re.compile(r"(denselayer\d+\.(?:norm|conv))\.([12]\.)")
_BATCH_COUNTER = "num_batches_tracked"  # only training reads it, and old files lack it


class Checkpoint(NamedTuple):
    """The contents of a checkpoint file."""

    state: StateDict
    arguments: Namespace  # of the training script; empty if the file has none


def _read_arguments(content: Any) -> Namespace:
    arguments = content.get("args") if isinstance(content, Mapping) else None
    if isinstance(arguments, Mapping):
        return Namespace(**{str(key): value for key, value in arguments.items()})
    return arguments if isinstance(arguments, Namespace) else Namespace()


def read_checkpoint(file: str) -> Checkpoint:
    """Read a safetensors or `torch.save` file, or raise an InputError if it has no state dict."""
    path = Path(file).expanduser()
    try:
        if path.suffix.lower() == ".safetensors":
            return Checkpoint(load_file(path), Namespace())
        with torch.serialization.safe_globals([Namespace]):
            content = torch.load(path, map_location="cpu", weights_only=True)
    except _READ_ERRORS as error:
        raise InputError(
            f"{path} is damaged, or contains more than weights and so could run code when loaded. "
            "Save model.state_dict() instead."
        ) from error
    state = content
    for key in _STATE_KEYS:
        if isinstance(state, Mapping) and isinstance(state.get(key), Mapping):
            state = state[key]
    if not isinstance(state, Mapping) or not all(isinstance(key, str) for key in state):
        raise InputError(f"{path} contains no state dict. Save model.state_dict().")
    return Checkpoint(dict(state), _read_arguments(content))


def _normalize_keys(state: StateDict, model_keys: Collection[str], file: str) -> StateDict:
    """Remove the key prefix of a wrapper, such as Lightning, DataParallel or torch.compile."""
    state = {_LEGACY_DENSENET_KEY.sub(r"\1\2", key): value for key, value in state.items()}
    required_keys = [key for key in model_keys if not key.endswith(_BATCH_COUNTER)]
    if not required_keys:
        return state
    candidates = [k.removesuffix(required_keys[0]) for k in state if k.endswith(required_keys[0])]
    prefixes = [p for p in candidates if all(p + key in state for key in required_keys)]
    if "" in prefixes or not prefixes:
        return state
    if len(prefixes) > 1:
        raise InputError(
            f"{file} contains several such models, under the prefixes {format_values(prefixes)}. "
            "Save the state dict of one."
        )
    return {k.removeprefix(prefixes[0]): v for k, v in state.items() if k.startswith(prefixes[0])}


def format_keys(keys: Collection[str]) -> str:
    """Return the first few keys of a state dict, for an error message."""
    return format_values(keys, max_count=4)


def apply_weights(module: nn.Module, state: StateDict, file: str) -> None:
    """Load `state` into `module`. A mismatch raises an InputError that names `file`."""
    model_state = module.state_dict()
    state = OrderedDict(_normalize_keys(state, model_state, file))
    copy_state_metadata(model_state, state)
    try:
        missing_keys, unexpected_keys = module.load_state_dict(state, strict=False)
    except RuntimeError as error:
        raise InputError(f"{file} does not fit the model: {error}") from error
    missing_keys = [key for key in missing_keys if not key.endswith(_BATCH_COUNTER)]
    keys_by_verb = {"lacks": missing_keys, "adds": unexpected_keys}
    if mismatches := [f"it {verb} {format_keys(k)}" for verb, k in keys_by_verb.items() if k]:
        raise InputError(f"{file} does not fit the model: {'; '.join(mismatches)}.")


def resolve_architecture(spec: Model) -> tuple[str, str | None]:
    """Return the architecture's name and the checkpoint file, if there is one.

    If `spec.name` is a file, the architecture is its stem up to the first hyphen.
    """
    path = Path(spec.name or "").expanduser()
    if path.is_file():
        return path.stem.split("-")[0], str(path)
    return spec.name or "", spec.weights


def build_from_state(
    build: Callable[..., nn.Module], state: StateDict, file: str
) -> tuple[nn.Module, bool]:
    """Return a model with the weights `state`, and whether it has its default number of classes.

    `build` returns the architecture, and takes `num_classes`.
    """
    module = build()
    layers = [item for item in module.named_modules() if isinstance(item[1], nn.Linear | nn.Conv2d)]
    head_name, head = layers[-1]
    head_weight = _normalize_keys(state, module.state_dict(), file).get(f"{head_name}.weight")
    class_count = len(head.weight if head_weight is None else head_weight)
    has_default_classes = class_count == len(head.weight)
    if not has_default_classes:
        module = build(num_classes=class_count)
    apply_weights(module, state, file)
    return module, has_default_classes
