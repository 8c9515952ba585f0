"""Loading a Keras model from memory, from a saved file or from the user's factory function."""

from functools import partial
from pathlib import Path
from typing import Any

import keras
import numpy as np

from cavcore.config.inputs import Model
from cavcore.datasets.user_code import UserCode, wrap_user_errors
from cavcore.extraction.encoders import make_user_encoders, resolve_preprocess
from cavcore.extraction.network import LoadedModel
from cavcore.extraction.source import InMemoryModel
from cavcore.utils.arrays import Array, to_numpy
from cavcore.utils.errors import InputError

_MAX_CAUSE_LENGTH = 300  # characters of Keras's error message, which may list the whole config
_MAX_PIXEL_SCALE = 0.1  # a Rescaling layer with a smaller scale expects pixels from 0 to 255


def _convert_input(values: Any) -> Array:
    array = to_numpy(values)
    return array.astype(keras.config.floatx()) if array.dtype == np.float64 else array


def _read_saved_model(path: Path) -> keras.Model:
    try:
        return keras.saving.load_model(path, compile=False, safe_mode=True)
    except Exception as error:
        raise InputError(
            f"model.name: {path} cannot be loaded: {str(error)[:_MAX_CAUSE_LENGTH]}\nIf it has "
            "custom layers or a Lambda, load it in a function and set model.name to "
            "file.py:function."
        ) from error


def _resolve_model(spec: Model, model_or_factory: Any, code: UserCode) -> keras.Model:
    if isinstance(model_or_factory, keras.Layer):
        if spec.weights:
            raise InputError("model.weights would change your model. Load them into it yourself.")
        return model_or_factory
    keras.backend.clear_session(free_memory=False)  # so that layers get the same names each time
    if model_or_factory:
        model = wrap_user_errors("model", model_or_factory)()
    elif spec.factory_function:
        model = code.import_function("model.name", spec.name or "")()
    else:
        model = _read_saved_model(Path(spec.name or "").expanduser())
    if not isinstance(model, keras.Layer):
        raise InputError(
            f"model.name: {spec.name} returns {type(model).__name__}, not a Keras 3 model."
        )
    if spec.weights:
        wrap_user_errors("model.weights", model.load_weights)(Path(spec.weights).expanduser())
    return model


def _get_image_shape(model: keras.Model) -> tuple[int | None, ...]:
    """Return (height, width, channels), with None for a size that the model does not declare."""
    shape = getattr(model, "input_shape", None)
    return shape[1:] if isinstance(shape, tuple) and len(shape) == 4 else (None,) * 3


def _rescales_pixels(model: Any) -> bool:
    """Return whether a Rescaling layer scales pixels down before any layer that has weights."""
    for layer in getattr(model, "layers", ()):
        if isinstance(layer, keras.layers.Rescaling):
            return bool(np.max(layer.scale) < _MAX_PIXEL_SCALE)
        if _rescales_pixels(layer):
            return True
        if layer.count_params():
            break
    return False


def _convert_image(model: keras.Model, image: Any) -> Array:
    """Return the pixels of `image`, from 0 to 255, in the model's input shape."""
    if not _rescales_pixels(model):
        raise InputError(
            "model: the expected pixel range (0 to 1, 0 to 255 or normalised) is unknown, "
            "because the model does not start with a Rescaling layer. Give `preprocess`."
        )
    shape = _get_image_shape(model)
    pixels = np.atleast_3d(np.asarray(image.convert("L") if shape[2] == 1 else image, np.float32))
    if None in shape[:2] or pixels.shape[:2] == shape[:2]:
        return pixels
    return to_numpy(keras.ops.image.resize(pixels, shape[:2], data_format="channels_last"))


def load_model(spec: Model, provided: InMemoryModel, code: UserCode) -> LoadedModel:
    """Return the Keras model that `provided` holds or `spec` names, with its input encoders."""
    model = _resolve_model(spec, provided.module, code)
    preprocess = resolve_preprocess(spec, provided, code)
    convert_image, is_grayscale = partial(_convert_image, model), _get_image_shape(model)[2] == 1
    encoders = make_user_encoders(spec, preprocess, _convert_input, convert_image, is_grayscale)
    input_dtypes = [tensor.dtype for tensor in getattr(model, "inputs", None) or ()]
    if not preprocess and input_dtypes == ["string"]:
        encoders["texts"] = lambda texts: np.array(list(texts))
    return LoadedModel(model, encoders, from_library=False)
