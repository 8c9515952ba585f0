"""The arithmetic of steering and erasing, on one batch of a torch layer's output."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache

import torch
from torch import Tensor

from cavcore.concepts.shift import Erasure, Shift
from cavcore.extraction.pooling import Pooler
from cavcore.models.torch.token_positions import TokenWindow
from cavcore.utils.arrays import Array, to_numpy
from cavcore.utils.errors import InputError


@dataclass(frozen=True)
class Edit:
    """A change to a layer's output."""

    pooler: Pooler  # selects the positions to edit
    # Takes activations (examples, positions, channels) and weights (examples, positions, 1), which
    # are 1 at the selected positions. Returns the change to add.
    compute_change: Callable[[Tensor, Tensor], Tensor]
    # Whether the edit needs a whole sequence. If so, generated tokens are left unchanged.
    couples_positions: bool

    def _check_shape(self, shape: tuple[int, ...]) -> None:
        pooler = self.pooler
        pooled_shape = shape if pooler.pooling == "flatten" else shape[pooler.channel_axis :][:1]
        if pooled_shape != pooler.shape:
            raise InputError(
                f"The edit was fitted to the shape {pooler.shape} at the layer {pooler.name!r}, "
                f"which now has the shape {shape}. Inputs of different sizes need pooling, and a "
                "study with examples of different sizes."
            )

    def _add_change(self, batch: Tensor, window: TokenWindow) -> Tensor:
        self._check_shape(tuple(batch.shape[1:]))
        axis = self.pooler.channel_axis
        moved = batch.reshape(len(batch), -1) if axis is None else batch.movedim(axis + 1, -1)
        grid = moved.reshape(len(batch), -1, moved.shape[-1])
        grid = grid.to(torch.promote_types(grid.dtype, torch.float32))
        with torch.autocast(grid.device.type, enabled=False):
            selected = window.select_positions(self.pooler, *grid.shape[:2])
            weights = torch.from_numpy(selected).to(grid)[..., None]
            change = weights * self.compute_change(grid, weights)
        change = change.reshape(moved.shape).to(batch.dtype)
        change = change.reshape(batch.shape) if axis is None else change.movedim(-1, axis + 1)
        return batch + change

    def apply(self, batch: Tensor, window: TokenWindow) -> Tensor:
        """Return `batch` (examples, ...) with the edit applied.

        `window` says which tokens of the sequence the batch holds. Raise `InputError` if the
        layer's shape has changed, or if the edit needs a whole prompt and `batch` has only a part.
        """
        channel_axis = self.pooler.channel_axis
        token_axis = 2 if channel_axis == 0 else 1
        if batch.ndim != 3 or channel_axis is None or batch.shape[token_axis] != window.token_count:
            return self._add_change(batch, TokenWindow(window.mask))
        if not (self.couples_positions and (window.offset or window.generated_count)):
            return self._add_change(batch, window)
        if not (prompt_length := window.count_prompt_positions(batch.shape[token_axis])):
            return batch
        if window.offset or window.generated_count < 0:
            raise InputError(
                f"With pooling={self.pooler.pooling!r}, the edit at the layer {self.pooler.name!r} "
                "needs the whole prompt in one pass. Do not cache or chunk the prompt."
            )
        prompt, generated = batch.tensor_split([prompt_length], token_axis)
        mask = None if window.mask is None else window.mask[:, :prompt_length]
        return torch.cat([self._add_change(prompt, TokenWindow(mask)), generated], token_axis)


def _cache_tensors(*arrays: Array) -> Callable[[Tensor], list[Tensor]]:
    """Return a function that gives the arrays with a tensor's device and dtype."""

    @cache
    def convert_arrays(device: torch.device, dtype: torch.dtype) -> list[Tensor]:
        with torch.inference_mode(False):  # later passes may need gradients
            return [torch.tensor(array, device=device, dtype=dtype) for array in arrays]

    return lambda like: convert_arrays(like.device, like.dtype)


def make_steering_edit(shift: Shift, strength: float, all_positions: bool) -> Edit:
    """Return the edit that adds `strength` times `shift`, at the pooled positions or at all."""
    get_tensors = _cache_tensors(strength * shift.vector_grid)
    is_flat = shift.pooler.pooling == "flatten"
    pooler = shift.pooler
    if all_positions and not is_flat:
        pooler = replace(pooler, pooling="mean")  # which selects every position except padding
    return Edit(pooler, lambda grid, _weights: get_tensors(grid)[0], couples_positions=is_flat)


def make_erasing_edit(erasure: Erasure) -> Edit:
    """Return the edit that applies the eraser's projection."""
    shift, eraser = erasure
    get_tensors = _cache_tensors(shift.negatives_mean_grid, *eraser)
    pooling = shift.pooler.pooling

    def compute_change(grid: Tensor, weights: Tensor) -> Tensor:
        origin, detectors, directions, rest = get_tensors(grid)
        if pooling == "max":  # `origin` is then a mean of maxima
            grid = grid.masked_fill(weights == 0, -math.inf).amax(1, keepdim=True)
        change = -(grid - origin) @ detectors.T @ directions
        # A pooled eraser's `rest` has one position, so it applies to each position separately.
        axes = (1, 2) if pooling == "flatten" else (2,)
        return change - ((grid - origin + change) * rest).sum(axes, keepdim=True) * rest

    return Edit(shift.pooler, compute_change, couples_positions=pooling in ("flatten", "max"))


def apply_erasure(erasure: Erasure, values: Array, mask: Array | None) -> Array:
    """Return the layer's output `values` (examples, ...) with the concept erased."""
    return to_numpy(make_erasing_edit(erasure).apply(torch.from_numpy(values), TokenWindow(mask)))
