"""Reading the task, labels and maximum length of a Hugging Face model from its class and config.

Every function accepts other modules too. This module does not import transformers.
"""

from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from typing import Any

from torch import nn

from cavcore.extraction.network import LoadedModel
from cavcore.models.torch.patching import override_attribute

_TASKS_BY_PROBLEM_TYPE = {"regression": "regression", "multi_label_classification": "multilabel"}
_DEFAULT_MAX_LENGTH = 512  # for a module that has no config to state its limit
_UNLIMITED_LENGTH = 1 << 30


def is_transformers_model(module: nn.Module) -> bool:
    """Return whether `module` is a Hugging Face model, and not a wrapper of one."""
    return hasattr(type(module), "can_generate")  # on the class, as wrappers forward attributes


def find_transformers_model(module: nn.Module) -> nn.Module | None:
    """Return the outermost Hugging Face model in `module`, or None unless there is exactly one."""
    if is_transformers_model(module):
        return module
    models = [m for m in map(find_transformers_model, module.children()) if m is not None]
    return models[0] if len(models) == 1 else None


def is_causal_lm(module: Any) -> bool:
    """Return whether `module` is a decoder-only language model."""
    can_generate = hasattr(module, "can_generate") and module.can_generate()
    return can_generate and not getattr(module.config, "is_encoder_decoder", False)


def is_masked_lm(module: Any) -> bool:
    """Return whether `module` is a masked language model."""
    return any(base.__name__.endswith("ForMaskedLM") for base in type(module).__mro__)


def is_backbone(module: Any) -> bool:
    """Return whether `module` is a model of transformers whose class name shows no head."""
    name = type(module).__name__
    is_headless = name.endswith(("Model", "WithProjection")) and "Head" not in name
    return is_headless and type(module).__module__.startswith("transformers.")


def _get_text_config(module: Any) -> Any:
    config: Any = getattr(module, "config", None)
    return config.get_text_config() if hasattr(config, "get_text_config") else config


def allow_batches(module: Any) -> AbstractContextManager[None]:
    """Set a missing `pad_token_id`, which decoders require for batches even without padding."""
    config = _get_text_config(module)
    if getattr(config, "pad_token_id", 0) is None:
        return override_attribute(config, "pad_token_id", -1)
    return nullcontext()


def add_config_metadata(loaded: LoadedModel, module: Any) -> LoadedModel:
    """Return `loaded` with the task and the labels of `module`, which it is or wraps."""
    if is_masked_lm(module):
        return replace(loaded, task="next_token", is_masked_lm=True)
    if is_causal_lm(module):
        return replace(loaded, task="next_token")
    config = getattr(module, "config", None)
    names = getattr(config, "id2label", None) or {}
    task = _TASKS_BY_PROBLEM_TYPE.get(str(getattr(config, "problem_type", None)))
    labels = [[names[index]] for index in sorted(names)] if len(names) > 1 or task else []
    return replace(loaded, labels=labels, task=task, has_head=not is_backbone(module))


def resolve_max_length(tokenizer: Any, module: Any, requested: int | None) -> int:
    """Return the maximum token count: `requested` or the tokenizer's, within the model's limit."""
    config = _get_text_config(module)
    limits = (getattr(config, name, None) for name in ("max_position_embeddings", "max_seq_len"))
    position_count = next((limit for limit in limits if limit and limit > 0), None)  # XLNet has -1
    if position_count is None:
        default = _UNLIMITED_LENGTH if hasattr(config, "model_type") else _DEFAULT_MAX_LENGTH
        return requested or min(default, tokenizer.model_max_length)
    # RoBERTa and related models number their positions from after the padding index.
    embeddings = getattr(getattr(module, "base_model", None), "embeddings", None)
    padding_index = getattr(getattr(embeddings, "position_embeddings", None), "padding_idx", None)
    if padding_index is not None:
        position_count -= padding_index + 1
    return min(requested or tokenizer.model_max_length, position_count)
