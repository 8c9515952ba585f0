"""Encoders, which convert examples to model inputs with or without the user's `preprocess`."""

from collections.abc import Callable
from typing import Any

import numpy as np

from cavcore.config.inputs import Model
from cavcore.datasets.model_inputs import list_parts, map_parts
from cavcore.datasets.user_code import UserCode, wrap_user_errors
from cavcore.extraction.batching import unstack_examples
from cavcore.extraction.network import Encoder
from cavcore.extraction.source import InMemoryModel
from cavcore.utils.errors import InputError

TensorConverter = Callable[[Any], Any]  # converts numbers or an array to a framework's input type
Preprocess = Callable[[Any], Any]


def _convert_inputs(convert: TensorConverter, inputs: Any) -> Any:
    """Apply `convert` to numbers, or to each array of a dict, tuple or list."""
    is_array_list = isinstance(inputs, list) and all(getattr(part, "ndim", 0) for part in inputs)
    return map_parts(convert, tuple(inputs) if is_array_list else inputs)


def make_array_encoder(convert: TensorConverter) -> Encoder:
    """Return an encoder for examples that already are numeric model inputs."""

    def encode_arrays(examples: Any) -> Any:
        if isinstance(examples, list):
            return [_convert_inputs(convert, example) for example in examples]
        return _convert_inputs(convert, examples)

    return encode_arrays


def make_image_encoder(transform: Preprocess, keep_bit_depth: bool = False) -> Encoder:
    """Return an encoder that decodes each image and applies `transform` to it."""
    from cavcore.datasets.images import open_image  # loads Pillow, which only images need

    return lambda images: [
        transform(open_image(image, keep_bit_depth=keep_bit_depth)) for image in images
    ]


def convert_if_grayscale(image: Any) -> Any:
    """Convert an RGB image whose three channels are equal to mode L. Return others unchanged."""
    is_grayscale = image.mode == "RGB" and not np.ptp(np.asarray(image), axis=2).any()
    return image.convert("L") if is_grayscale else image


def _check_not_clipped(encode: Preprocess, image: Any) -> None:
    """Raise if `encode` clips a high-bit-depth image at 255, as Pillow's `convert()` does."""
    from PIL import Image  # only images need Pillow

    values = np.asarray(image)
    clipped = Image.fromarray(np.minimum(values, 255))
    pairs = zip(list_parts(encode(image)), list_parts(encode(clipped)), strict=True)
    if values.max() > 255 and all(a.shape == b.shape and (a == b).all() for a, b in pairs):
        raise InputError(
            f"model.preprocess receives a high-bit-depth image (mode {image.mode}) and loses its "
            "values above 255. Scale numpy.asarray(image) instead of calling image.convert()."
        )


def resolve_preprocess(spec: Model, provided: InMemoryModel, code: UserCode) -> Preprocess | None:
    """Return the in-memory `preprocess`, or else the one that the config names, or None."""
    if provided.preprocess is not None:
        return wrap_user_errors("model.preprocess", provided.preprocess)
    return code.import_function("model.preprocess", spec.preprocess) if spec.preprocess else None


def make_user_encoders(
    spec: Model,
    preprocess: Preprocess | None,
    convert: TensorConverter,
    convert_image: Preprocess,
    expects_grayscale: bool,
) -> dict[str, Encoder]:
    """Return a user-defined model's encoders, by kind of example.

    They call `preprocess` on single examples. Without it, images go through `convert_image` and a
    table becomes a matrix of `spec.columns`. `expects_grayscale` is whether images have 1 channel.
    """

    def encode_rows(table: Any) -> Any:
        if not spec.columns:
            raise InputError(
                "model.columns is not set. List the input `columns` in order, or give `preprocess`."
            )
        return convert(np.column_stack([table.get_numbers(column) for column in spec.columns]))

    if not preprocess:
        image_encoder = make_image_encoder(convert_image)
        return {"images": image_encoder, "rows": encode_rows, "arrays": make_array_encoder(convert)}
    checked_modes = {"RGB"}

    def encode_example(example: Any) -> Any:
        if (inputs := preprocess(example)) is None or isinstance(inputs, str):
            raise InputError(f"model.preprocess must return the model's input, not {inputs!r}.")
        return _convert_inputs(convert, inputs)

    def encode_examples(examples: Any) -> list[Any]:
        return [encode_example(example) for example in unstack_examples(examples)]

    def encode_image(image: Any) -> Any:
        if image.mode not in checked_modes:
            _check_not_clipped(encode_example, image)
            checked_modes.add(image.mode)
        return encode_example(convert_if_grayscale(image) if expects_grayscale else image)

    return {
        "images": make_image_encoder(encode_image, keep_bit_depth=True),
        "texts": encode_examples,
        "arrays": encode_examples,
        "rows": lambda table: encode_examples(table.to_records()),
    }
