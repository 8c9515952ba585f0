"""The positions of a forward pass's tokens in their sequence, with or without a key-value cache."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import numpy as np
from torch import Tensor

from cavcore.extraction.pooling import Pooler, fit_mask
from cavcore.utils.arrays import Array

_TOKEN_INPUTS = "inputs_embeds", "input_ids", "inputs"


class TokenWindow(NamedTuple):
    """The part of each sequence that one pass processes."""

    mask: Array | None = None  # True at real tokens, from position 0; None without padding
    offset: int = 0  # the number of earlier tokens, which are in the cache
    # The number of tokens after the prompt; negative while the prompt is read in chunks.
    generated_count: int = 0
    token_count: int | None = None  # in this pass

    def count_prompt_positions(self, position_count: int) -> int:
        """Return how many of the pass's `position_count` positions belong to the prompt."""
        return max(0, position_count - max(0, self.generated_count))

    def select_positions(self, pooler: Pooler, example_count: int, position_count: int) -> Array:
        """Return a boolean (examples, positions) array of the positions to edit.

        Each generated token is the last one in the cached pass that adds it. So `last` selects the
        end of the prompt and all generated tokens.
        """
        mask = self.mask
        if mask is None or len(mask) != example_count or mask.shape[1] < position_count:
            mask = np.ones((example_count, self.offset + position_count), bool)
        mask = fit_mask(mask, example_count, self.offset + position_count)
        selected = mask
        if pooler.pooling in ("cls", "last"):
            selected = mask & (pooler.pooling == "last" and self.generated_count >= 0)
            end = mask.shape[1] - self.generated_count
            if end > 0 and (self.generated_count >= 0 or pooler.pooling == "cls"):
                selected[:, :end] = pooler.select_positions(example_count, end, mask[:, :end])
        return selected[:, -position_count:]


class TokenInputs(NamedTuple):
    """The batch size and token counts of a call, before the call extends the cache."""

    row_count: int = 0
    token_count: int | None = None
    cached_count: int | None = None  # None without a Hugging Face cache

    @classmethod
    def from_inputs(cls, inputs: Mapping[str, Any]) -> Self:
        """Count the tokens of the first of `_TOKEN_INPUTS`, or else of the first tensor."""
        candidates = *map(inputs.get, _TOKEN_INPUTS), *inputs.values()
        shapes = (value.shape for value in candidates if isinstance(value, Tensor))
        row_count, token_count, *_ = next((s for s in shapes if len(s) > 1), (0, None))
        # The cache's parameter name depends on the version of transformers.
        caches = (value for value in inputs.values() if hasattr(value, "get_seq_length"))
        return cls(row_count, token_count, next((int(c.get_seq_length()) for c in caches), None))


@dataclass
class Generation:
    """The state of one call of a model's `generate`."""

    is_encoder_decoder: bool
    prompt_length: int | None = None  # set by the first pass, unless the call's inputs give it
    prompt_mask: Array | None = None
    pass_count: int = 0

    def _extend_mask(self, row_count: int, length: int) -> Array | None:
        """Return the prompt's mask for each beam. With a static cache, passes get no 2D mask."""
        if self.prompt_mask is None:
            return None
        mask = self.prompt_mask.repeat(row_count // len(self.prompt_mask), axis=0)[:, :length]
        return np.pad(mask, [(0, 0), (0, length - mask.shape[1])], constant_values=True)

    def advance_window(self, tokens: TokenInputs, mask: Array | None) -> TokenWindow:
        """Return the window of the next pass."""
        row_count, token_count, offset = tokens
        if token_count is None:
            return TokenWindow(mask)
        if self.prompt_length is None:
            self.prompt_length = (offset or 0) + token_count
        if offset is None:  # no cache or one of another type: each pass adds one token
            offset = max(0, self.prompt_length + self.pass_count - token_count)
        self.pass_count += 1
        if mask is None:
            mask = self._extend_mask(row_count, offset + token_count)
        return TokenWindow(mask, offset, offset + token_count - self.prompt_length, token_count)


def find_window(tokens: TokenInputs, mask: Array | None) -> TokenWindow:
    """Return the window of a pass outside `generate`. One token after a cache is generated."""
    offset = tokens.cached_count or 0
    is_generated = offset > 0 and tokens.token_count == 1
    return TokenWindow(mask, offset, int(is_generated), tokens.token_count)
