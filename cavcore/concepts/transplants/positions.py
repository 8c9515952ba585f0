"""Selecting the layers in which a concept is located, and searching them from the input onward."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cache
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from cavcore.concepts.transplants.base import NOT_LOCATED, NotIsolatedError, Sample
from cavcore.concepts.transplants.detector import (
    MIN_AUC,
    SUFFICIENT_AUC,
    Bags,
    Detection,
    Normalizer,
    detect_concept,
)
from cavcore.extraction.source import Layout
from cavcore.utils.arrays import Array, make_rng

# Early layers locate most precisely, and deeper ones know more kinds of concept.
_RELATIVE_DEPTHS, _DEPTH_TOLERANCE = (0.05, 0.3, 0.6), 0.1
_MAX_CHANNEL_COUNT = 512


def select_layouts(candidates: Sequence[Layout]) -> list[Layout]:
    """Return up to three layers at increasing depths. Whole blocks are preferred to their parts."""
    selected: dict[str, Layout] = {}
    for relative_depth in _RELATIVE_DEPTHS if candidates else ():
        depths = np.array([layout.depth for layout in candidates], float)
        distances = np.abs(depths / depths.max() - relative_depth)
        nesting = [layout.name.count(".") for layout in candidates]
        best = np.lexsort([distances, nesting, np.maximum(distances, _DEPTH_TOLERANCE)])[0]
        selected[candidates[best].name] = candidates[best]
    return list(selected.values())


@cache
def _make_projection(channel_count: int) -> Array:
    rng = make_rng(0, "channels")
    return rng.standard_normal((channel_count, _MAX_CHANNEL_COUNT), np.float32)


def limit_channels(values: Array) -> Array:
    """Project wide `values` (..., channels) on random directions, to bound time and memory."""
    is_wide = values.shape[-1] > _MAX_CHANNEL_COUNT
    values = np.nan_to_num(values.astype(np.float32, copy=False), posinf=0, neginf=0)
    return values @ _make_projection(values.shape[-1]) if is_wide else values


class Location(NamedTuple):
    """A concept's detection at one layer, with the positions that it was fitted to."""

    layout: Layout
    detection: Detection
    normalizer: Normalizer
    concept: Bags
    negatives: Bags

    def score_bags(self, bags: ArrayLike | None) -> Array:
        """Return the highest score in each of `bags` (bags, positions, channels)."""
        return (self.normalizer.transform(np.asarray(bags)) @ self.detection.direction).max(axis=1)


@dataclass
class LayerSearch:
    """Locates any number of concepts against one sample of negatives.

    `read_bags` returns each example's positions (positions, channels) at a layer, or None if they
    cannot be matched with the input.
    """

    negatives: Sample
    read_bags: Callable[[Sample, Layout], list[Array] | None]
    _references: dict[str, tuple[Normalizer, Bags] | None] = field(default_factory=dict)

    def _get_reference(self, layout: Layout) -> tuple[Normalizer, Bags] | None:
        if layout.name not in self._references:
            self._references[layout.name] = None
            if bags := self.read_bags(self.negatives, layout):
                normalizer = Normalizer(bags)
                self._references[layout.name] = normalizer, Bags(bags, normalizer)
        return self._references[layout.name]

    def _iterate_locations(self, concept: Sample, layouts: Iterable[Layout]) -> Iterator[Location]:
        for layout in layouts:
            if (reference := self._get_reference(layout)) and (
                bags := self.read_bags(concept, layout)
            ):
                normalizer, negatives = reference
                positives = Bags(bags, normalizer)
                folds = concept.folds, self.negatives.folds
                detection = detect_concept(positives, negatives, folds)
                yield Location(layout, detection, normalizer, positives, negatives)
                if detection.auc >= SUFFICIENT_AUC:
                    return

    def locate_concept(self, concept: Sample, layouts: Iterable[Layout]) -> Location:
        """Return the best location. Raise `NotIsolatedError` if it fails on held-out examples."""
        locations = self._iterate_locations(concept, layouts)
        best = max(locations, key=lambda location: location.detection.auc, default=None)
        if best is None or best.detection.auc < MIN_AUC:
            raise NotIsolatedError(NOT_LOCATED)
        return best
