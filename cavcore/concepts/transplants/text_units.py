"""Reading a layer's output as one vector for each word, or for each sentence, of a text."""

from collections.abc import Callable, Sequence

import numpy as np

from cavcore.concepts.transplants.base import Sample, Span
from cavcore.concepts.transplants.positions import limit_channels, select_layouts
from cavcore.datasets.example_set import Examples
from cavcore.extraction.pooling import fit_mask, reshape_to_grid
from cavcore.extraction.runner import ModelRunner
from cavcore.extraction.source import Layout
from cavcore.utils.arrays import Array, safe_divide

_MAX_MISSING_POSITION_COUNT = 8  # a convolution has fewer positions than tokens


def list_token_layouts(runner: ModelRunner, examples: Examples) -> list[Layout]:
    """Return the layers to search, or none if the tokenizer gives no character offsets."""
    if not runner.get_token_spans(examples[:1].load_items()[0]):
        return []
    layouts = runner.plain_layouts
    return select_layouts([x for x in layouts if len(x.shape) == 2 and x.channel_axis is not None])


def _average_tokens(tokens: Array, token_spans: Sequence[Span], units: Sequence[Span]) -> Array:
    """Return the mean of the `tokens` (tokens, channels) in each of `units`."""
    starts, stops = np.array(token_spans).T
    bounds = np.array(units)
    overlaps = (starts < bounds[:, 1:]) & (stops > bounds[:, :1]) & (starts < stops)
    weights = safe_divide(overlaps, overlaps.sum(axis=1, keepdims=True), 1 / len(tokens))
    return weights.astype(np.float32) @ tokens


class UnitReader:
    """Reads layers for the units into which `split_text` divides a text."""

    def __init__(self, runner: ModelRunner, split_text: Callable[[str], list[Span]]) -> None:
        self._runner, self._split_text = runner, split_text

    def _find_visible(self, text: str, token_spans: Sequence[Span]) -> list[Span]:
        bounds = [bound for span in token_spans if span[0] < span[1] for bound in span] or [0]
        start, stop = min(bounds), max(bounds)
        return [x for x in self._split_text(text) if x[0] < stop and x[1] > start] or [(0, 0)]

    def list_units(self, examples: Examples) -> list[list[Span]]:
        """Return each text's units, without those that truncation hides from the model."""
        token_spans = map(self._runner.get_token_spans, examples.load_items())
        return list(map(self._find_visible, examples.load_texts(), token_spans))

    def read_bags(self, sample: Sample, layout: Layout) -> list[Array] | None:
        """Return each text's units (units, channels), or None if positions are not tokens."""
        items, texts, bags = sample.examples.load_items(), sample.examples.load_texts(), {}
        for batch in self._runner.read_batches(sample.examples, [layout], None):
            grids = limit_channels(reshape_to_grid(batch.values[0], layout.channel_axis))
            masks = fit_mask(batch.masks[0], *grids.shape[:2])
            for index, grid, mask in zip(batch.indices, grids, masks, strict=True):
                token_spans = self._runner.get_token_spans(items[index])
                tokens = (grid[mask] if len(mask) == len(grid) else grid)[: len(token_spans)]
                missing_count = len(token_spans) - len(tokens)
                if missing_count > _MAX_MISSING_POSITION_COUNT or not token_spans:
                    return None
                centers = token_spans[missing_count // 2 :][: len(tokens)]
                units = self._find_visible(texts[index], token_spans)
                bags[index] = _average_tokens(tokens, centers, units)
        return [bags[index] for index in sorted(bags)]
