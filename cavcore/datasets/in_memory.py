"""Reading example sets from Python objects: arrays, tensors, lists, DataFrames and datasets."""

import math
import os
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np

from cavcore.datasets.example_set import NUMERIC_DTYPE_KINDS, Contents, Origins, make_object_array
from cavcore.datasets.frameworks import index_data_loader, iterate_keras_inputs, remove_labels
from cavcore.datasets.model_inputs import ModelArguments, list_parts, map_parts
from cavcore.datasets.texts import is_text_pair, select_nonblank_texts
from cavcore.utils.arrays import Array, to_numpy
from cavcore.utils.errors import InputError

_MAX_ITEM_COUNT = 2_000_000
_MAX_PART_COUNT = 8
_LIBRARIES_WITHOUT_NUMPY_INDEXING = ("pandas", "tensorflow", "jax")


def _is_instance(value: Any, module_name: str, class_name: str) -> bool:
    """Apply `isinstance` without importing a library that the user has not imported."""
    return isinstance(value, getattr(sys.modules.get(module_name), class_name, ()))


def _is_array(value: Any) -> bool:
    return hasattr(value, "shape") and hasattr(value, "dtype")


def is_keras_model(value: Any) -> bool:
    """Return whether `value` is a Keras model or layer, without importing Keras."""
    return _is_instance(value, "keras", "Layer")


def get_model_arguments(model: Any) -> ModelArguments:
    """Summarize the call signature of a torch or Keras model. Other values give the defaults."""
    if not is_keras_model(model):
        return ModelArguments.from_module(model) if hasattr(model, "forward") else ModelArguments()
    if not (inputs := getattr(model, "inputs", None)):
        return ModelArguments()
    names = tuple(tensor.name for tensor in inputs)
    return ModelArguments(len(inputs), len(inputs), names, input_ndim=inputs[0].ndim)


@dataclass(frozen=True)
class StackedInputs:
    """Model inputs whose `parts` all have the shape (examples, ...)."""

    parts: Any

    def __len__(self) -> int:
        counts = {len(part) if np.ndim(part) else 0 for part in list_parts(self.parts)}
        if len(counts) != 1 or 0 in counts:
            raise InputError(
                "it must have at least one example, and equally many in each part, but the parts "
                f"have the lengths {sorted(counts)}."
            )
        return counts.pop()

    def __getitem__(self, indices: Array) -> Any:
        is_contiguous = (np.diff(indices) == 1).all()  # a slice avoids a copy
        rows = slice(indices[0], indices[-1] + 1) if is_contiguous else indices
        return map_parts(lambda part: part[rows], self.parts)


@dataclass(frozen=True)
class LazyItems:
    """Items that `get_item` creates on each access."""

    count: int
    get_item: Callable[[int], Any]

    def __len__(self) -> int:
        return self.count

    def __getitem__(self, indices: Array) -> list[Any]:
        return [self.get_item(int(index)) for index in indices]


def _convert_part(part: Any) -> Any:
    """Return `part` as a numeric array or tensor that accepts an array of indices."""
    if isinstance(part, list) and part and _is_instance(part[0], "torch", "Tensor"):
        return sys.modules["torch"].stack(part)
    if not _is_array(part) or type(part).__module__.startswith(_LIBRARIES_WITHOUT_NUMPY_INDEXING):
        try:
            part = to_numpy(part)
        except ValueError as error:
            raise InputError("its examples differ in shape. Pass them as a list.") from error
    if getattr(part.dtype, "kind", "f") not in NUMERIC_DTYPE_KINDS:
        raise InputError(f"it must have a numeric dtype, not {part.dtype}.")
    return part


def _read_texts(texts: Sequence[Any]) -> Contents:
    """Read single texts or text pairs, according to the first item."""
    is_single = isinstance(texts[0], str)
    for number, text in enumerate(texts, 1):
        if not (isinstance(text, str) if is_single else is_text_pair(text)):
            expected = "a text" if is_single else "a pair of texts"
            raise InputError(f"example {number} is {text!r}, not {expected}. Remove it.")
    origins = Origins("row", np.arange(len(texts)))
    if is_single:
        return select_nonblank_texts(map(str, texts), origins)
    return Contents("texts", make_object_array(tuple(map(str, pair)) for pair in texts), origins)


def _read_items(count: int, get_item: Callable[[int], Any], arguments: ModelArguments) -> Contents:
    """Read an indexable collection, whose kind is that of its first item."""
    if count == 0:
        raise InputError("it holds no examples.")
    items = LazyItems(count, lambda index: remove_labels(get_item(index), arguments))
    first_input = items.get_item(0)
    if is_text_pair(get_item(0)):
        raise InputError(
            "each item has two texts, and the second could be a label. Pass a list of text pairs, "
            "or a list of only the first texts."
        )
    if isinstance(first_input, str) or is_text_pair(first_input):
        return _read_texts(items[np.arange(count)])
    if isinstance(first_input, os.PathLike):
        return Contents("images", make_object_array(map(Path, items[np.arange(count)])))
    is_image = _is_instance(first_input, "PIL.Image", "Image")
    return Contents("images" if is_image else "arrays", items)


def _collect_items(values: Iterable[Any]) -> list[Any]:
    items = list(islice(values, _MAX_ITEM_COUNT + 1))
    if len(items) > _MAX_ITEM_COUNT:
        raise InputError(f"it yields over {_MAX_ITEM_COUNT:,} examples. Pass a subset.")
    return items


def _convert_to_sequence(dataset: Any) -> Sequence[Any]:
    is_iterable_dataset = _is_instance(dataset, "torch.utils.data", "IterableDataset")
    if is_iterable_dataset or not hasattr(dataset, "__getitem__"):
        return _collect_items(dataset)
    if not hasattr(dataset, "__len__"):
        raise InputError(f"the {type(dataset).__name__} has no length. Define its __len__.")
    return dataset


def _is_argument_list(values: list[Any], arguments: ModelArguments) -> bool:
    """Return whether `values` has one array per model argument, and not one per example."""
    max_count = min(arguments.max_positional_count, _MAX_PART_COUNT)
    if not (1 < len(values) <= max_count and all(map(_is_array, values))):
        return False
    shapes = {tuple(value.shape) for value in values}
    has_equal_lengths = len({shape[:1] for shape in shapes}) == 1
    is_variadic = arguments.max_positional_count == math.inf and bool(arguments.names)
    return has_equal_lengths and (arguments.required_count > 1 or (is_variadic and len(shapes) > 1))


def _read_collection(value: Any, arguments: ModelArguments) -> Contents:
    """Read an array, a Series, a built-in container, an iterator or a torch Dataset."""
    is_object_or_string_array = isinstance(value, np.ndarray) and value.dtype.kind in "OU"
    if is_object_or_string_array or _is_instance(value, "pandas", "Series"):
        value = value.tolist()
    if isinstance(value, list | tuple) and any(map(is_text_pair, value)):
        return _read_texts(value)
    # From here, a tuple holds the model's arguments and a list holds examples.
    if isinstance(value, tuple) and not all(_is_array(p) or isinstance(p, list) for p in value):
        value = list(value)
    if isinstance(value, list) and _is_argument_list(value, arguments):
        value = tuple(value)
    if _is_array(value) or isinstance(value, Mapping | tuple):
        return Contents("arrays", StackedInputs(map_parts(_convert_part, value)))
    if not isinstance(value, Iterable) and not hasattr(value, "__getitem__"):
        raise InputError(
            f"{type(value).__name__} holds no examples. Pass an array, a tensor, a list, a "
            "DataFrame, a Dataset, a DataLoader or a path."
        )
    items = _convert_to_sequence(value)
    if isinstance(value, Iterator) and any(map(is_text_pair, items)):  # such as a zip of two lists
        return _read_texts(list(items))
    return _read_items(len(items), items.__getitem__, arguments)


def read_contents(value: Any, name: str, arguments: ModelArguments) -> Contents:
    """Return the model inputs in the Python object `value`, without any labels.

    `name` identifies a DataFrame in later error messages. Raises InputError if the type of `value`
    is unsupported or its items are ambiguous.
    """
    if _is_instance(value, "pandas", "DataFrame"):
        from cavcore.datasets.tables.loading import convert_frame_to_table  # loads pandas

        return Contents("rows", convert_frame_to_table(name, value))
    if _is_instance(value, "torch.utils.data", "DataLoader"):
        count, get_item = index_data_loader(value, _convert_to_sequence(value.dataset))
        return _read_items(count, get_item, arguments)
    if _is_instance(value, "keras.utils", "PyDataset") or hasattr(value, "as_numpy_iterator"):
        items = _collect_items(iterate_keras_inputs(value, arguments))
        return _read_items(len(items), items.__getitem__, ModelArguments(arguments.required_count))
    if isinstance(value, str | bytes | os.PathLike | set | frozenset):
        raise InputError(f"expected a list of examples, not a {type(value).__name__}.")
    return _read_collection(value, arguments)


def _convert_layer_values(values: Any) -> Any:
    if hasattr(values, "read_direct"):
        return values  # an HDF5 dataset stays on disk
    array = to_numpy(values)
    is_tensor = _is_instance(values, "torch", "Tensor")
    return array.astype(np.float32, copy=False) if is_tensor else array


def read_stored_contents(value: Any, name: str, layers: Sequence[str]) -> Contents:
    """Return precomputed activations or gradients, which `name` identifies in error messages.

    `value` maps layer names to arrays of shape (examples, ...). If there is only one layer, it may
    be that layer's array.
    """
    from cavcore.datasets.stored_arrays import StoredArrays  # loads h5py

    if not isinstance(value, Mapping) and len(layers) > 1:
        raise InputError(f"with {len(layers)} layers, pass a dict with an array for each layer.")
    by_layer = value if isinstance(value, Mapping) else {layers[0]: value}
    arrays = {str(layer): _convert_layer_values(values) for layer, values in by_layer.items()}
    return Contents("stored", StoredArrays(name, "", list(arrays), arrays))
