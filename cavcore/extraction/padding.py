"""Removing the padding from a batch, so that each sequence gives the result it would give alone.

An attention mask is not enough: learned positions, recurrent layers and convolutions read padding
anyway. Examples are batched by their padding, so one slice removes it from a whole batch.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import combinations, islice, product
from typing import Any, NamedTuple

import numpy as np

from cavcore.config.inputs import Model
from cavcore.datasets.model_inputs import map_parts
from cavcore.extraction.batching import Shape, get_shapes, repeat_first_example, select_examples
from cavcore.extraction.masks import (
    DECODER_PREFIX,
    DEFAULT_MASK_NAME,
    find_token_mask,
    get_mask_name,
)
from cavcore.extraction.model_validation import outputs_differ, suppress_rejected_input
from cavcore.extraction.network import ForwardFunction, ForwardResult, Network
from cavcore.extraction.source import Layout
from cavcore.utils.arrays import Array, to_numpy
from cavcore.utils.errors import InputError

_MAX_TRIAL_COUNT = 32  # forward passes spent on finding the inputs that a mask covers


class MaskedSequence(NamedTuple):
    """The names of a batch's mask and of the other inputs that have its positions on axis 1."""

    mask: str
    inputs: tuple[str, ...]
    length: int
    start: int  # `start:stop` spans the positions at which any example has a token
    stop: int

    @property
    def names(self) -> tuple[str, ...]:
        """The names of the mask and of its inputs."""
        return self.mask, *self.inputs


def _flatten_names(named_inputs: Mapping[Any, Any], prefix: str = "") -> dict[str, Any]:
    """Return the tensors of nested inputs by their path, as in `query.input_ids`."""
    tensors: dict[str, Any] = {}
    for name, value in named_inputs.items():
        if isinstance(value, Mapping):
            tensors |= _flatten_names(value, f"{prefix}{name}.")
        elif hasattr(value, "shape"):
            tensors[f"{prefix}{name}"] = value
    return tensors


def _find_covered_inputs(tensors: Mapping[str, Any], main_mask: str) -> dict[str, tuple[str, ...]]:
    """Return the inputs that each mask may cover. `x_attention_mask` covers those named `x_*`."""

    def matches_mask_shape(name: str, mask: str) -> bool:
        return name != mask and tuple(tensors[name].shape[:2]) == tuple(tensors[mask].shape)

    covered = {}
    for mask in tensors:
        prefix, separator, suffix = mask.partition(DEFAULT_MASK_NAME)
        if separator and (prefix or suffix) and mask != main_mask and tensors[mask].ndim == 2:
            names = (n for n in tensors if n.startswith(prefix) and n.endswith(suffix))
            if inputs := tuple(name for name in names if matches_mask_shape(name, mask)):
                covered[mask] = inputs
    if main_mask in tensors and tensors[main_mask].ndim == 2:
        assigned = {name for mask, inputs in covered.items() for name in (mask, *inputs)}
        names = (n for n in tensors if n not in assigned and not n.startswith(DECODER_PREFIX))
        covered[main_mask] = tuple(name for name in names if matches_mask_shape(name, main_mask))
    return covered


def _iterate_input_subsets(sequences: Sequence[MaskedSequence]) -> Iterator[list[MaskedSequence]]:
    """Yield the smallest subsets first: an unrelated input may have a mask's length by chance."""
    candidates = [
        [
            sequence._replace(inputs=subset)
            for size in range(1, len(sequence.inputs) + 1)
            for subset in islice(combinations(sequence.inputs, size), _MAX_TRIAL_COUNT)
        ]
        for sequence in sequences
    ]
    yield from map(list, islice(product(*candidates), _MAX_TRIAL_COUNT))
    if math.prod(map(len, candidates)) > _MAX_TRIAL_COUNT:
        yield list(sequences)


class PaddingRemover:
    """Finds padding by the model's masks, and verifies on the model that it can be removed."""

    def __init__(self, network: Network, spec: Model) -> None:
        self.network, self.spec = network, spec
        # Keyed by masks and their candidate inputs: the subsets that the model accepted.
        self._accepted_inputs: dict[str, list[tuple[str, ...]]] = {}
        self._side_checked_keys: set[str] = set()

    def _get_tensors(self, batch: Any) -> dict[str, Any]:
        return _flatten_names(self.network.get_named_inputs(batch))

    def _mark_tokens(self, mask_name: str, mask_values: Array) -> Array:
        return mask_values == (0 if mask_name == self.spec.padding_mask else 1)

    def find_sequences(self, batch: Any) -> list[MaskedSequence]:
        """Return each binary mask of `batch` with the inputs that it may cover."""
        main_mask = get_mask_name(self.spec)
        if main_mask == "none" or not isinstance(batch, Mapping | tuple):
            return []
        tensors, sequences = self._get_tensors(batch), []
        for mask, inputs in _find_covered_inputs(tensors, main_mask).items():
            values = to_numpy(tensors[mask])
            token_indices = np.flatnonzero(self._mark_tokens(mask, values).any(axis=0))
            if inputs and len(token_indices) and ((values == 0) | (values == 1)).all():
                start, stop = int(token_indices[0]), int(token_indices[-1]) + 1
                sequences.append(MaskedSequence(mask, inputs, values.shape[1], start, stop))
        return sequences

    def get_batching_key(self, example: Any) -> str:
        """Return a key that is equal for examples with the same padding."""
        if not isinstance(example, Mapping | tuple):
            return ""
        return str(self.find_sequences(map_parts(lambda tensor: tensor[None], example)))

    def _select_positions(self, batch: Any, indices_by_name: Mapping[str, Array]) -> Any:
        """Return `batch` with each input in `indices_by_name` indexed on axis 1."""
        tensors = self._get_tensors(batch)
        by_id = {id(tensors[name]): indices for name, indices in indices_by_name.items()}
        return map_parts(lambda x: x[:, by_id[id(x)]] if id(x) in by_id else x, batch)

    def trim_batch(self, batch: Any, sequences: Sequence[MaskedSequence]) -> Any:
        """Return `batch` without the leading and trailing padding of `sequences`."""
        indices = {name: np.arange(s.start, s.stop) for s in sequences for name in s.names}
        return self._select_positions(batch, indices) if indices else batch

    def _try_compute_outputs(self, batch: Any) -> Array | None:
        """Return None if the model rejects this length or this combination of shapes."""
        with suppress_rejected_input():
            return self.network.compute_outputs(batch)
        return None

    def find_removable(self, batch: Any) -> list[MaskedSequence]:
        """Return the padded sequences of `batch`, or none if the model needs their padding."""
        sequences = [s for s in self.find_sequences(batch) if s.stop - s.start < s.length]
        if not sequences or self.network.compiles_each_shape:
            return []
        key = str([(s.mask, s.inputs, s.start > 0) for s in sequences])
        if key in self._accepted_inputs:
            subsets = zip(sequences, self._accepted_inputs[key], strict=True)
            return [sequence._replace(inputs=inputs) for sequence, inputs in subsets]
        trial_batch = repeat_first_example(batch, 2)
        for subset in _iterate_input_subsets(sequences):
            trimmed = self._try_compute_outputs(self.trim_batch(trial_batch, subset))
            if trimmed is None:
                continue
            padded = self._try_compute_outputs(trial_batch)
            if padded is not None and outputs_differ(trimmed, padded, equal_nan=False):
                self._check_mask_polarity(trial_batch, subset, padded)
                self._check_position_inputs(trial_batch, subset)
            self._accepted_inputs[key] = [sequence.inputs for sequence in subset]
            return subset
        return []

    def _check_mask_polarity(
        self, batch: Any, sequences: Sequence[MaskedSequence], padded_outputs: Array
    ) -> None:
        """Raise if the model reads only the positions that the mask marks as padding."""

        def affects_outputs(sequence: MaskedSequence, is_replaced: Array) -> bool:
            indices = np.where(is_replaced, is_replaced.argmin(), np.arange(sequence.length))
            modified = self._select_positions(batch, dict.fromkeys(sequence.inputs, indices))
            outputs = self._try_compute_outputs(modified)
            return outputs is None or outputs_differ(outputs, padded_outputs, tolerance=0)

        for sequence in sequences:
            is_token = np.isin(np.arange(sequence.length), range(sequence.start, sequence.stop))
            padding = to_numpy(self._get_tensors(batch)[sequence.inputs[0]])[0, ~is_token]
            # True padding is one repeated value, and a classifier may read it at position 0.
            if (padding == padding[0]).all():
                continue
            if not affects_outputs(sequence, is_token) and affects_outputs(sequence, ~is_token):
                raise InputError(
                    f"The model reads only the positions that {sequence.mask!r} marks as padding. "
                    f"Set `mask: {sequence.mask}` under model if it is true at real tokens, or "
                    f"`padding_mask: {sequence.mask}` if it is true at padding."
                )

    def _check_position_inputs(self, batch: Any, sequences: Sequence[MaskedSequence]) -> None:
        """Raise if an input may index positions, which removing left padding would renumber."""
        masked_names = {name for s in self.find_sequences(batch) for name in s.names}
        for name, tensor in self._get_tensors(batch).items():
            is_known = name in masked_names or name.startswith((DECODER_PREFIX, "label"))
            if is_known or "int" not in str(tensor.dtype):
                continue
            for s in sequences:
                if s.start and bool(((s.start <= tensor) & (tensor < s.stop)).all()):
                    raise InputError(
                        f"The model's output changes when the left padding of {s.mask!r} is "
                        f"removed, and the input {name!r} may hold positions that count it. Pad "
                        "on the right, or set `mask: none` under model to keep the padding."
                    )

    def check_padding_side(self, batch: Any) -> None:
        """Raise `InputError` if `batch` has left padding and right padding changes the output."""
        sequences, compute_outputs = self.find_sequences(batch), self.network.compute_outputs
        key = str([(s.mask, s.inputs, s.length) for s in sequences])
        if key in self._side_checked_keys:
            return
        for sequence in sequences:
            values = to_numpy(self._get_tensors(batch)[sequence.mask])
            starts = self._mark_tokens(sequence.mask, values).argmax(axis=1)
            if not starts.any():
                continue
            left_padded = select_examples(batch, [int(starts.argmax())] * 2)
            order = np.roll(np.arange(sequence.length), -starts.max())
            right_padded = self._select_positions(left_padded, dict.fromkeys(sequence.names, order))
            outputs = self._try_compute_outputs(right_padded)
            if outputs is not None and outputs_differ(outputs, compute_outputs(left_padded)):
                raise InputError(
                    f"The model's output depends on whether the padding of {sequence.mask!r} is on "
                    "the left or on the right, and it cannot be run without padding. Pad on the "
                    "right, or set `mask: none` under model if it was trained with left padding."
                )
            self._side_checked_keys.add(key)


@dataclass
class TrimmedForward:
    """Wraps `forward` so that it runs each batch without its padding, if the model allows it.

    `unpooled_layers` are indices into `layouts`. Those layers need one shape for all examples, so
    their values are returned in the padded shape, with zeros at the padding.
    """

    remover: PaddingRemover
    forward: ForwardFunction
    layouts: Sequence[Layout]
    unpooled_layers: Sequence[int]
    # The layers' shapes with padding, by the shapes of an example's inputs.
    _padded_shapes: dict[tuple[Shape, ...], list[Shape]] = field(default_factory=dict)

    def __call__(self, batch: Any) -> ForwardResult:
        """Return the result for `batch`, with the token mask of each layer as its `masks`."""
        if sequences := self.remover.find_removable(batch):
            with suppress_rejected_input():  # it may be shorter than a convolution's kernel
                return self._run_trimmed(batch, sequences)
        self.remover.check_padding_side(batch)
        return self._run_trimmed(batch, [])

    def _find_masks(self, batch: Any) -> list[Array | None]:
        network, spec = self.remover.network, self.remover.spec
        is_needed = len(self.unpooled_layers) < len(self.layouts)
        arguments = network.loaded.module, spec, network.get_named_inputs(batch), is_needed
        in_decoder = ["encoder" not in layout.name.split(".") for layout in self.layouts]
        masks = {flag: find_token_mask(*arguments, in_decoder=flag) for flag in set(in_decoder)}
        return [masks[flag] for flag in in_decoder]

    def _run_trimmed(self, batch: Any, sequences: Sequence[MaskedSequence]) -> ForwardResult:
        trimmed = self.remover.trim_batch(batch, sequences)
        masks = self._find_masks(trimmed)
        is_padded = any(mask is not None for mask in masks)
        result = self.forward(trimmed, is_padded)
        if not (is_padded or self.remover.spec.mask == "none"):
            masks = list(result.masks)
        if sequences and self.unpooled_layers:
            result = self._restore_padding(result, batch, sequences)
            padded_masks = self._find_masks(batch)
            for layer in self.unpooled_layers:
                masks[layer] = padded_masks[layer]
        return result._replace(masks=masks)

    def _restore_padding(
        self, result: ForwardResult, batch: Any, sequences: Sequence[MaskedSequence]
    ) -> ForwardResult:
        """Convert the unpooled layers of a trimmed `result` to the shapes they have for `batch`."""
        key = tuple(shape[1:] for shape in get_shapes(batch))
        if key not in self._padded_shapes:
            self._padded_shapes[key] = self.forward(batch, True).shapes
        padded_shapes = self._padded_shapes[key]
        # Trimming one more sequence at a time shows which axes belong to which sequence.
        steps = [padded_shapes]
        for count in range(1, len(sequences)):
            partly_trimmed = self.remover.trim_batch(batch, sequences[:count])
            steps.append(self.forward(partly_trimmed, True).shapes)
        steps.append(result.shapes)
        windows = {
            layer: _find_token_window([shapes[layer] for shapes in steps], sequences)
            for layer in self.unpooled_layers
        }

        def pad_layers(arrays: list[Array]) -> list[Array]:
            padded = list(arrays)
            for layer, values in enumerate(arrays):
                if layer in windows and isinstance(values, np.ndarray):
                    padded[layer] = np.zeros((len(values), *padded_shapes[layer][1:]), values.dtype)
                    padded[layer][windows[layer]] = values
            return padded

        def forward_with_shift(layer: int, shift: Array) -> Array:
            return result.forward_with_shift(layer, shift[windows.get(layer, ...)])

        return result._replace(
            values=pad_layers(result.values),
            backward=lambda output_gradients: pad_layers(result.backward(output_gradients)),
            forward_with_shift=forward_with_shift,
        )


def _find_token_window(
    shapes: Sequence[Shape], sequences: Sequence[MaskedSequence]
) -> tuple[slice, ...]:
    """Return the index of a layer's trimmed output in its padded output.

    `shapes[k]` is the layer's shape with the first `k` of `sequences` trimmed.
    """
    window = [slice(None)] * len(shapes[0])
    for sequence, before, after in zip(sequences, shapes, shapes[1:], strict=False):
        for axis, (padded_size, size) in enumerate(zip(before, after, strict=True)):
            if axis and padded_size != size:
                start = sequence.start if padded_size == sequence.length else 0
                window[axis] = slice(start, start + size)
    return tuple(window)
