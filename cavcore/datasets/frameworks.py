"""Extracting model inputs, without labels, from the datasets of torch, Keras and TensorFlow."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from operator import itemgetter
from typing import Any

import numpy as np

from cavcore.datasets.model_inputs import ModelArguments, list_parts, map_parts
from cavcore.utils.errors import InputError

_LABEL_KEYS = ("label", "labels", "target", "targets", "y")
_ANSWER_KEYS = ("target", "targets")  # sequence-to-sequence datasets store answers under these
_TOKEN_KEYS = ("attention_mask", "token_type_ids", "position_ids", "decoder_input_ids")
_INFINITE_CARDINALITY = -1  # tf.data.INFINITE_CARDINALITY, without importing TensorFlow


def _is_scalar(part: Any) -> bool:
    return isinstance(part, str | int | float) or math.prod(getattr(part, "shape", [0])) == 1


def _select_named_inputs(item: Mapping[Any, Any], arguments: ModelArguments) -> Any:
    matched = {key: item[key] for key in arguments.names if key in item and key != "labels"}
    if matched and arguments.accepts_any_keyword:
        matched |= {key: part for key, part in item.items() if str(key).endswith(_TOKEN_KEYS)}
    inputs = matched or {key: part for key, part in item.items() if key not in _LABEL_KEYS}
    first_part = next(iter(inputs.values()), None)
    if len(inputs) != 1 or (matched and not isinstance(first_part, str)):
        return inputs
    if isinstance(first_part, str) and any(isinstance(item.get(key), str) for key in _ANSWER_KEYS):
        raise InputError(
            "each item has a text as its target, which could be a label or an answer. Pass a "
            "list of text pairs, or a list of only the input texts."
        )
    return first_part


def _select_texts(item: Sequence[Any]) -> str | tuple[str, ...]:
    """Return the text or the pair of texts in `item`. A text is never dropped as a label."""
    texts = tuple(part for part in item if isinstance(part, str))
    if len(texts) > 2:
        raise InputError(
            f"each item has {len(texts)} texts, and one could be a label. Pass a list of texts, "
            "or a list of text pairs."
        )
    return texts[0] if len(texts) == 1 else texts


def remove_labels(item: Any, arguments: ModelArguments) -> Any:
    """Return the model input of an item such as (image, label) or {"input_ids": ..., "label": ...}.

    Raises InputError if a part could be either a label or an input.
    """
    if isinstance(item, Mapping):
        return _select_named_inputs(item, arguments)
    is_numeric = isinstance(item, list) and all(isinstance(p, int | float | list) for p in item)
    if not isinstance(item, tuple | list) or is_numeric:
        return item
    if isinstance(item[0], int | float) and not all(isinstance(p, int | float) for p in item):
        raise InputError("each item starts with a number. Put the model's input before its label.")
    if isinstance(item[0], str) and all(map(_is_scalar, item)):
        return _select_texts(item)
    parts = list(item[: int(min(len(item), arguments.max_positional_count))])
    while len(parts) > arguments.required_count and _is_scalar(parts[-1]):
        parts.pop()
    if len(parts) > arguments.required_count and arguments.max_positional_count < math.inf:
        raise InputError(
            f"each item has {len(item)} parts, and one could be a label or the model's "
            f"optional {arguments.names[arguments.required_count]!r}. Make each item a dict keyed "
            "by the model's parameter names, or only the first input."
        )
    return parts[0] if len(parts) == 1 else tuple(parts)


def _remove_batch_axis(batch: Any) -> Any:
    """Return the example in a batch of size 1."""
    if isinstance(batch, Mapping):
        return {key: _remove_batch_axis(part) for key, part in batch.items()}
    if isinstance(batch, tuple | list):
        if len(batch) == 1 and isinstance(batch[0], str | int | float):
            return batch[0]
        return tuple(map(_remove_batch_axis, batch))
    if np.shape(batch)[:1] != (1,):
        raise InputError(
            f"the DataLoader's collate_fn returns the shape {tuple(np.shape(batch))} for a batch "
            "of one example. Every part of a batch must have the examples on its first axis."
        )
    return batch[0]


def index_data_loader(loader: Any, dataset: Sequence[Any]) -> tuple[int, Callable[[int], Any]]:
    """Return the number of items that `loader` yields, and a function that gets one by index.

    `dataset` is the loader's dataset as a sequence. Items keep its order, so that shuffling and
    batching never change a result. Each is collated alone, so that none is padded.
    """
    import torch  # optional, and already loaded by whoever created the loader

    batch_sampler = loader.batch_sampler
    if batch_sampler is None:
        raise InputError("the DataLoader has no batch size. Set batch_size, or pass its Dataset.")
    indices: Sequence[int] = range(len(dataset))
    if not isinstance(loader.dataset, torch.utils.data.IterableDataset):
        # The standard batch sampler is bypassed, so that `drop_last` drops no example.
        is_standard = type(batch_sampler) is torch.utils.data.BatchSampler
        batches = [batch_sampler.sampler] if is_standard else batch_sampler
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(0)  # for a sampler that draws a subset
            indices = sorted(int(index) for batch in batches for index in batch)
        if len(set(indices)) < len(indices):
            raise InputError(
                "the DataLoader's sampler draws examples more than once. Pass its Dataset instead."
            )

    def get_item(index: int) -> Any:
        item = dataset[indices[index]]
        if loader.collate_fn is torch.utils.data.default_collate:
            return item
        return _remove_batch_axis(loader.collate_fn([item]))

    return len(indices), get_item


def _iterate_tf_batches(dataset: Any, arguments: ModelArguments) -> Iterator[Any]:
    """Iterate over a finite `tf.data.Dataset` in batches, which have size 1 if it is unbatched."""
    if dataset.cardinality() == _INFINITE_CARDINALITY:
        raise InputError("the Dataset is infinite. Pass it without repeat().")
    shapes = [spec.shape for spec in list_parts(dataset.element_spec)]
    is_batched = all(shape[:1] == [None] for shape in shapes)
    if arguments.required_count == 1 and arguments.input_ndim and shapes[0].rank:
        is_batched = shapes[0].rank == arguments.input_ndim
    return (dataset if is_batched else dataset.batch(1)).as_numpy_iterator()


def iterate_keras_inputs(dataset: Any, arguments: ModelArguments) -> Iterator[Any]:
    """Yield the model input of each example in a `keras.utils.PyDataset` or a `tf.data.Dataset`.

    A batch holds its inputs and then, optionally, labels.
    """
    if hasattr(dataset, "as_numpy_iterator"):
        batches = _iterate_tf_batches(dataset, arguments)
    else:
        batches = (dataset[index] for index in range(dataset.num_batches or len(dataset)))
    for batch in batches:
        has_labels = isinstance(batch, tuple) and len(batch) != arguments.required_count
        is_nested = isinstance(batch, tuple) and isinstance(batch[0], tuple | list | Mapping)
        inputs = batch[0] if has_labels or is_nested else batch
        inputs = map_parts(np.asarray, tuple(inputs) if isinstance(inputs, list) else inputs)
        for index in range(len(list_parts(inputs)[0])):
            yield map_parts(itemgetter(index), inputs)
