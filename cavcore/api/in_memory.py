"""Translating the Python objects that a caller passes into the strings that a config holds.

A model becomes a `model.source` and a layer becomes its name. Example sets and functions become
placeholders, under which `ConfigObjects` keeps the objects.
"""

import importlib
import os
import sys
from collections.abc import Collection, Mapping, Sequence
from typing import Any, Literal

from cavcore.config.base import normalize_case
from cavcore.config.inputs import Setup
from cavcore.datasets import in_memory
from cavcore.datasets.example_set import Examples
from cavcore.datasets.loading import InMemoryObjects
from cavcore.extraction.source import InMemoryModel
from cavcore.utils.errors import InputError, prefix_errors

# A mapping with any of these keys holds a set's options. Any other holds a model's named inputs.
_SET_OPTION_KEYS = frozenset(
    ("examples", "path", "where", "index", "label", "edit", "negatives", "token", "function")
) | {"words", "adjust_for"}


def get_model_source(model: Any) -> Literal["keras", "python"]:
    """Return the `model.source` of a Keras or torch model, without importing either library.

    Raise `InputError` for any other object.
    """
    if in_memory.is_keras_model(
        model
    ):  # first, since on the torch backend it is a torch module too
        return "keras"
    if "torch" in sys.modules and isinstance(model, sys.modules["torch"].nn.Module):
        return "python"
    raise InputError(
        f"The model must be a torch.nn.Module or a Keras 3 model, not {type(model).__name__}."
    )


def get_layer_name(model: Any, layer: Any) -> str:
    """Return the name of `layer`: a name, an index among the model's children, or a layer."""
    framework = "keras" if get_model_source(model) == "keras" else "torch"
    tracing = importlib.import_module(f"cavcore.models.{framework}.tracing")  # loads one framework
    return tracing.get_layer_name(model, layer)


def _replace_layer_objects(model: Any, layers: Any) -> Any:
    """Return the config's `layers` with each layer object replaced by its name."""
    if isinstance(layers, list | tuple):
        return [_replace_layer_objects(model, layer) for layer in layers]
    if isinstance(layers, dict):
        return {key: _replace_layer_objects(model, value) for key, value in layers.items()}
    return get_layer_name(model, layers) if callable(layers) else layers


def _normalize_keys(section: Mapping[Any, Any]) -> dict[Any, Any]:
    return {normalize_case(key): value for key, value in section.items()}


def _has_set_options(value: Any) -> bool:
    """Return whether `value` is a mapping of a set's options, and not a set of examples."""
    if not isinstance(value, Mapping):
        return False
    options = _normalize_keys(value)
    words = options.get("words")
    if isinstance(words, Collection) and not all(isinstance(word, str | int) for word in words):
        del options["words"]  # a model's input of this name, which holds rows of token IDs
    return not value or bool(options.keys() & _SET_OPTION_KEYS)


def _convert_path(value: Any) -> Any:
    return os.fspath(value) if isinstance(value, os.PathLike) else value


def _make_placeholder(value: Any, suffix: object) -> str:
    return f"<{getattr(value, '__name__', type(value).__name__)}> {suffix}".strip()


class ConfigObjects:
    """The top-level `keys` of a study, split into a plain config and the objects that they held.

    Attributes
    ----------
    config
        The keys, with a placeholder for each object.
    models
        The models and their `preprocess` functions, by model name. That is "" for the key `model`.
    functions
        Each `edit`, `function` and list of `group_by` labels, by placeholder.
    """

    def __init__(self, keys: Mapping[str, Any]) -> None:
        self.models: dict[str, InMemoryModel] = {}
        self.functions: dict[str, Any] = {}
        self._sets: dict[str, tuple[str, Any]] = {}  # the config key and the object, by placeholder
        self.config = config = {"name": "study"} | _normalize_keys(keys)
        if config.get("model") is not None:
            config["model"] = self._extract_model("", config["model"])
            if "" in self.models and "layers" in config:
                config["layers"] = _replace_layer_objects(self.models[""].module, config["layers"])
        if isinstance(models := config.get("models"), Mapping):
            config["models"] = {
                name: self._extract_model(str(name), model) for name, model in models.items()
            }
        for key in ("random", "attributes"):
            if config.get(key) is not None:
                config[key] = self._extract_set(key, config[key])
        for key in ("concepts", "classes"):
            sets = _convert_path(config.get(key))
            if isinstance(sets, str):
                config[key] = sets
            elif isinstance(sets, Mapping):
                config[key] = {
                    name: self._extract_set(f"{key}.{name}", value) for name, value in sets.items()
                }

    def _extract_model(self, name: str, model: Any) -> dict[str, Any]:
        """Store the objects in a model's section, and return the section with placeholders."""
        key = f"models.{name}" if name else "model"
        if isinstance(model, str | os.PathLike):
            raise InputError(
                f"{key}: pass the model object, or a dict with its source, as in "
                f'{{"source": "timm", "name": "{model}"}}.'
            )
        section = _normalize_keys(model) if isinstance(model, Mapping) else {"module": model}
        section = {option: _convert_path(value) for option, value in section.items()}
        if "table" in section:
            section["table"] = self._extract_set(f"{key}.table", section["table"])
        module = section.pop("module", section.get("name"))
        module = None if isinstance(module, str) else module
        preprocess = section.get("preprocess") if callable(section.get("preprocess")) else None
        if module is not None:
            source = (
                "keras" if in_memory.is_keras_model(module) else section.get("source", "python")
            )
            if normalize_case(source) not in ("python", "keras"):
                raise InputError(
                    f"{key}: a model object cannot have the source {source!r}. Omit `source`."
                )
            section |= {"source": normalize_case(source), "name": _make_placeholder(module, name)}
        if preprocess is not None:
            section["preprocess"] = _make_placeholder(preprocess, name)
        if module is not None or preprocess is not None:
            self.models[name] = InMemoryModel(module, preprocess)
        return section

    def _store_function(self, function: Any) -> str:
        placeholder = _make_placeholder(function, len(self.functions) + 1)
        self.functions[placeholder] = function
        return placeholder

    def _extract_set(self, key: str, value: Any) -> dict[str, Any]:
        """Store the objects in the set at `key`, and return its options with placeholders."""
        options = _normalize_keys(value) if _has_set_options(value) else {"examples": value}
        if "examples" in options and "path" in options:
            raise InputError(f"{key}: give 'examples' or 'path', not both.")
        if options.get("negatives") is not None:
            options["negatives"] = self._extract_set(f"{key}.negatives", options["negatives"])
        for option in ("edit", "function"):
            if callable(options.get(option)):
                options[option] = self._store_function(options[option])
        if not isinstance(options.get("group_by"), str | None):
            options["group_by"] = self._store_function(options["group_by"])
        if "root" in options:
            options["root"] = _convert_path(options["root"])
        examples = _convert_path(options.pop("examples", options.get("path")))
        if isinstance(examples, str | None):
            return options | {"path": examples}
        placeholder = f"<{type(examples).__name__} {len(self._sets) + 1}>"
        self._sets[placeholder] = key, examples
        return options | {"path": placeholder}

    def read_contents(self, setup: Setup, model_name: str = "") -> InMemoryObjects:
        """Return each set's contents as inputs of one model, and each function, by placeholder."""
        model = self.models.get(model_name)
        module = model.module if model and not setup.model.preprocess else None
        arguments = in_memory.get_model_arguments(module)
        layer_names, contents = [str(layer.name) for layer in setup.layers], {}
        for placeholder, (key, value) in self._sets.items():
            with prefix_errors(key):
                if setup.model.source == "activations":
                    contents[placeholder] = in_memory.read_stored_contents(value, key, layer_names)
                else:
                    contents[placeholder] = in_memory.read_contents(value, key, arguments)
        return contents | self.functions

    def check_consistent_preprocessing(self, setup: Setup, sets: Sequence[Examples]) -> None:
        """Raise `InputError` if `sets` mix images and tensors for a user-defined model.

        A dataset's tensors have passed through its transform, and plain images have not.
        """
        keys = {examples.kind: examples.key for examples in sets}
        if self._sets and setup.model.is_user_defined and {"images", "arrays"} <= keys.keys():
            raise InputError(
                f"{keys['images']} holds images and {keys['arrays']} holds tensors, so they may be "
                "preprocessed differently. Pass all sets as tensors, or all as images with "
                "model.preprocess."
            )
