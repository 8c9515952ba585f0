"""Importing Keras with the configured backend, and opening a Keras model."""

import os
import sys
from collections.abc import Mapping
from functools import partial
from importlib.util import find_spec
from typing import Any

from cavcore.config.inputs import Setup
from cavcore.datasets.example_set import Examples
from cavcore.extraction.runner import ModelRunner
from cavcore.extraction.source import InMemoryModel
from cavcore.utils.errors import InputError


def import_keras(backend: str | None) -> None:
    """Import Keras with `backend`, or else $KERAS_BACKEND, or else the first installed backend.

    Raise `InputError` if the import fails or Keras already runs on another backend.
    """
    if "keras" not in sys.modules:
        installed = filter(find_spec, ("tensorflow", "jax", "torch"))
        selected = backend or os.environ.get("KERAS_BACKEND") or next(installed, "torch")
        os.environ["KERAS_BACKEND"] = selected
    try:
        import keras  # reads the environment variable
    except ImportError as error:
        hint = "pip install 'cavcore[keras]'" if error.name == "keras" else "another model.backend"
        raise InputError(f"model: Keras cannot be loaded ({error}). Try {hint}.") from error
    if backend and backend != keras.config.backend():
        raise InputError(
            f"model.backend: this process already runs Keras on {keras.config.backend()}. Set "
            f"KERAS_BACKEND={backend} before Keras is imported, and use one backend for all "
            "models."
        )


def open_source(
    setup: Setup, pool: Examples, provided: InMemoryModel | None, functions: Mapping[str, Any]
) -> ModelRunner:
    """Return a runner for the Keras model of `setup`."""
    import_keras(setup.model.backend)
    from cavcore.models.keras.network import KerasNetwork  # imports Keras, so the backend is first

    return ModelRunner(setup, pool, partial(KerasNetwork, setup, provided), functions)
