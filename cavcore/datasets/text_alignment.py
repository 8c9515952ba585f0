"""Pairing two sets of texts by their line numbers, and detecting misaligned pairs.

The overlap of two texts is the Jaccard similarity of their sets of words.
"""

import re

import numpy as np

from cavcore.datasets.example_set import Examples, Pairs
from cavcore.utils.arrays import Array
from cavcore.utils.errors import InputError

_MIN_OVERLAP = 0.3  # for a text to match its partner's neighbor
_MIN_PAIR_MARGIN = 0.2  # by which that overlap must exceed the overlap with the partner
_MIN_MEAN_MARGIN = 0.02  # by which one pairing's mean overlap must exceed the other's
_MIN_MISALIGNED_COUNT = 3  # consecutive pairs
_MAX_COMPARED_PAIR_COUNT = 100_000


def _split_words(examples: Examples) -> list[set[str]]:
    texts = examples[:_MAX_COMPARED_PAIR_COUNT].load_items()
    return [set(re.findall(r"\w+", str(text).casefold())) for text in texts]


def _compute_overlaps(left: list[set[str]], right: list[set[str]]) -> Array:
    return np.array([len(a & b) / max(1, len(a | b)) for a, b in zip(left, right, strict=False)])


def _compute_mean_overlap(pairs: Pairs) -> float:
    return _compute_overlaps(*map(_split_words, pairs)).sum() / max(1, len(pairs[0]))


def _find_misalignment(concept: Examples, negatives: Examples) -> int | None:
    """Return the first index of a run of pairs that match far better when shifted by one."""
    left, right = _split_words(concept), _split_words(negatives)
    if len(left) <= _MIN_MISALIGNED_COUNT:
        return None
    aligned = _compute_overlaps(left, right)
    threshold = np.maximum(_MIN_OVERLAP, np.maximum(aligned[:-1], aligned[1:]) + _MIN_PAIR_MARGIN)
    for shifted in (_compute_overlaps(left[1:], right), _compute_overlaps(left, right[1:])):
        counts = np.convolve(shifted > threshold, np.ones(_MIN_MISALIGNED_COUNT), "valid")
        if (counts == _MIN_MISALIGNED_COUNT).any():
            return int(counts.argmax())
    return None


def _choose_pairs(concept: Examples, negatives: Examples, prefer_numbers: bool) -> Pairs:
    in_order = concept, negatives
    column, numbers = concept.selected_origins
    negative_column, negative_numbers = negatives.selected_origins
    if column == "file" or column != negative_column or np.array_equal(numbers, negative_numbers):
        return in_order
    _, indices, negative_indices = np.intersect1d(numbers, negative_numbers, return_indices=True)
    by_number = concept[indices], negatives[negative_indices]
    if 2 * len(indices) <= max(len(concept), len(negatives)):
        return in_order
    if len(concept) != len(negatives):
        return by_number if prefer_numbers and numbers[-1] == negative_numbers[-1] else in_order
    margin = _compute_mean_overlap(by_number) - _compute_mean_overlap(in_order)
    if abs(margin) > _MIN_MEAN_MARGIN:
        return by_number if margin > 0 else in_order
    has_constant_offset = np.ptp(numbers - negative_numbers) == 0
    return by_number if prefer_numbers and not has_constant_offset else in_order


def align_texts(concept: Examples, negatives: Examples, prefer_numbers: bool) -> Pairs:
    """Pair the texts by line or row number, which drops a text whose partner is blank.

    They are paired in order instead if that gives the higher overlap, or if the overlap is
    inconclusive and `prefer_numbers` is false. Raises InputError if the result is misaligned.
    """
    concept, negatives = _choose_pairs(concept, negatives, prefer_numbers)
    index = _find_misalignment(concept, negatives) if len(concept) == len(negatives) else None
    if index is not None:
        column, numbers = concept.selected_origins
        raise InputError(
            f"{concept.key}: the pairs are misaligned near {column} {numbers[index]}. From there, "
            "each text matches the neighbor of its partner. Put the two texts of each pair on "
            "lines with the same number."
        )
    return concept, negatives
