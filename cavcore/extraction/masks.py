"""Token masks: boolean (examples, positions) arrays, true at tokens and false at padding."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from cavcore.config.inputs import Model
from cavcore.datasets.model_inputs import list_parts
from cavcore.utils.arrays import Array, to_numpy
from cavcore.utils.errors import InputError, suggest_choices

DEFAULT_MASK_NAME = "attention_mask"
DECODER_PREFIX = "decoder_"  # of the decoder's inputs in an encoder-decoder model
_DECODER_INPUT_NAMES = ("decoder_input_ids", "decoder_inputs_embeds")


def _resembles_mask(name: str, tensor: Any) -> bool:
    if not (getattr(tensor, "ndim", 0) == 2 and ("mask" in name or "pad" in name)):
        return False
    return set(np.unique(to_numpy(tensor)).tolist()) == {0, 1}


def _resembles_left_padded_mask(name: str, tensor: Any) -> bool:
    """Return whether each row marks one contiguous run of tokens, and one starts after index 0."""
    if not _resembles_mask(name, tensor):
        return False
    is_token = to_numpy(tensor).astype(bool) != ("pad" in name)
    run_counts = (np.diff(is_token.astype(int), prepend=0) == 1).sum(axis=1)
    return bool((run_counts == 1).all() and not is_token[:, 0].all())


def _get_length_multiple(model: Any) -> int:
    """Return the multiple to which Longformer and BigBird pad internally, or 1 for other models."""
    modules = model.modules() if hasattr(model, "modules") else [model]  # it may be wrapped
    config = next((module.config for module in modules if hasattr(module, "config")), None)
    name = "block_size" if "big" in getattr(config, "model_type", "") else "attention_window"
    return int(np.max(getattr(config, name, None) or 1))


def get_mask_name(spec: Model) -> str:
    """Return the name of the model input that marks padding, or "none" if masking is disabled."""
    return spec.mask or spec.padding_mask or DEFAULT_MASK_NAME


def read_token_mask(
    model: Any, spec: Model, named_inputs: Mapping[str, Any], is_needed: bool
) -> Array | None:
    """Return the token mask of a batch, or None if it has no padding.

    Raise `InputError` if the configured mask is missing, or if none is configured, `is_needed` is
    true and another input resembles a mask.
    """
    name = get_mask_name(spec)
    if name == "none":
        return None
    if name in named_inputs:
        is_token = to_numpy(named_inputs[name]).astype(bool) != bool(spec.padding_mask)
        if is_token.ndim == 2:
            added_count = -is_token.shape[1] % _get_length_multiple(model)
            is_token = np.pad(is_token, [(0, 0), (0, added_count)])
        return None if is_token.all() else is_token
    if name != DEFAULT_MASK_NAME:
        hint = suggest_choices(name, named_inputs)
        raise InputError(f"The model's inputs have no mask {name!r}. {hint}")
    for other, tensor in named_inputs.items():
        if is_needed and _resembles_mask(str(other), tensor):
            raise InputError(
                f"Padding must be excluded, and the input {other!r} may mark it. Set "
                f"`mask: {other}` under model if it is true at real tokens, "
                f"`padding_mask: {other}` if it is true at padding, or `mask: none`."
            )
    return None


def find_token_mask(
    model: Any, spec: Model, named_inputs: Mapping[str, Any], is_needed: bool, in_decoder: bool
) -> Array | None:
    """Return `read_token_mask`, or with `in_decoder` the decoder's mask if there is a decoder.

    Left padding shifts the positions of the tokens, so it implies `is_needed`.
    """
    has_decoder = any(name in named_inputs for name in _DECODER_INPUT_NAMES)
    if in_decoder and has_decoder and get_mask_name(spec) == DEFAULT_MASK_NAME:
        is_token = to_numpy(named_inputs.get(DECODER_PREFIX + DEFAULT_MASK_NAME, True)).astype(bool)
        return None if is_token.all() else is_token
    if not is_needed and get_mask_name(spec) not in named_inputs:
        is_needed = any(_resembles_left_padded_mask(str(k), v) for k, v in named_inputs.items())
    return read_token_mask(model, spec, named_inputs, is_needed)


def get_token_ids(named_inputs: Mapping[str, Any], batch: Any) -> Any:
    """Return the input `input_ids` of `batch`, or else its first input."""
    return named_inputs.get("input_ids", list_parts(batch)[0])
