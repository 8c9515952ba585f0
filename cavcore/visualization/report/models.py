"""Naming a study's models, from its config."""

import re
from collections.abc import Mapping
from typing import Any

_DESCRIPTION_BY_SOURCE = {
    "timm": "from timm",
    "torchvision": "from torchvision",
    "huggingface": "from Hugging Face",
    "python": "a PyTorch model",
    "keras": "a Keras model",
    "train": "which cavcore trained to predict “{target}”",
}


def _describe_model(model: Mapping[str, Any]) -> tuple[str, str]:
    if model.get("source") == "activations":
        return "not loaded", "as the study has only its stored activations and gradients"
    # `run_study` replaces an object with the name of its class in angle brackets.
    name = re.sub(r"^<(\w+)>.*", r"\1", str(model.get("name", "")))
    source = str(model.get("source"))
    description = _DESCRIPTION_BY_SOURCE.get(source, source).format(target=model.get("target"))
    if weights := model.get("weights"):
        description += f", with the weights {weights}"
    return name, description


def describe_models(config: Mapping[str, Any]) -> list[tuple[str, str, str]]:
    """Return each model's key under `models` or "", its name, and a phrase on its origin.

    The list is empty for the results of cavcore 0.1, which have no config.
    """
    models = config.get("models") or ({"": config["model"]} if config.get("model") else {})
    return [(key, *_describe_model(model)) for key, model in models.items()]
