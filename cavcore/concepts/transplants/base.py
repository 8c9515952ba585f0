"""What transplants of images and of texts share: their input, their result and their failures."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from cavcore.datasets.example_set import Examples, Pairs
from cavcore.extraction.source import Layout
from cavcore.stats.units import normalize_labels
from cavcore.utils.arrays import Array

Span = tuple[int, int]  # the start and the stop of a range of characters
Box = tuple[slice, slice]  # rows and columns of an image

MIN_UNIT_COUNT = 6  # fewer independent examples cannot be split to validate a location
NOT_LOCATED = "no part of its examples tells them from its negatives"
NOT_LOCAL = "it is spread over its examples, and is in no single region"
TOO_FEW = f"locating it takes at least {MIN_UNIT_COUNT} independent examples and negatives"
_MIN_SAMPLE_SIZE = 128


class NotIsolatedError(Exception):
    """No pairs can be made. The message completes "cavcore made no pairs, because"."""


class Sample(NamedTuple):
    """Examples of one set. A transplanter gets them in random order."""

    examples: Examples
    labels: Array  # the sampling unit of each
    targets: Array  # (examples, classes), from extraction

    def select(self, indices: Array | slice) -> "Sample":
        """Return the examples at `indices`."""
        return Sample(self.examples[indices], self.labels[indices], self.targets[indices])

    def limit(self, pair_count: int) -> "Sample":
        """Return as many examples as locating the concept for `pair_count` pairs takes."""
        return self.select(slice(max(pair_count, _MIN_SAMPLE_SIZE)))

    @property
    def folds(self) -> Array:
        """0 or 1 for each example. The examples of a unit are in the same fold."""
        return normalize_labels(self.labels) % 2


@dataclass(frozen=True)
class Transplant:
    """Pairs of model inputs that differ in the located part of a concept's examples."""

    operation: str
    donors: Sample  # for each pair, the concept's example that its part comes from
    recipients: Sample  # for each pair, the example that it changes
    edited: Examples  # with the concept
    controls: list[Examples]  # without it; their targets are averaged
    donor_regions: list[Box] | list[list[Span]]
    edited_regions: list[Box] | list[list[Span]]
    region_share: float
    control_regions: list[list[Span]] | None = None  # of texts whose control has a span too
    located_share: float = 1.0
    has_random_control: bool = False  # so that single pairs also differ by chance
    # The same pairs made in another way. Its disagreement with the effect widens the interval.
    alternative: Pairs | None = None
    layout: Layout | None = None  # of the layer that located the concept, if one did
    # Takes a batch of the layer's output, and returns the concept's score in each example.
    score_batch: Callable[[Array], Array] | None = None


def match_indices(donors: Array, recipients: Array, pair_count: int) -> tuple[Array, Array]:
    """Return the indices of each pair's donor and recipient. The smaller side is reused."""
    if min(len(donors), len(recipients)) < MIN_UNIT_COUNT // 2:
        raise NotIsolatedError(NOT_LOCATED)
    count = min(pair_count, max(len(donors), len(recipients)))
    return np.resize(donors, count), np.resize(recipients, count)
