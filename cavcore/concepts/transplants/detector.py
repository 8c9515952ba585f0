"""Finding the direction that one position of every concept example has, and no negative has.

This is multiple-instance learning: an example is a bag of positions, and only bags have labels.
The mean difference of the bags would mostly show their confounders, which negatives have too.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from cavcore.concepts.erasure import Whitener
from cavcore.utils.arrays import Array, make_rng, safe_divide

# A confounder that a share p of the negatives has reaches an AUC of at most 1 - p / 2.
MIN_AUC = 0.9
SUFFICIENT_AUC = 0.98  # no deeper layer is tried
_MAX_WHITENING_ROW_COUNT = 8192
_EXEMPLAR_POSITION_COUNT, _COMPARED_POSITION_COUNT = 768, 4096
_EXEMPLAR_START_COUNT, _POSITION_START_COUNT = 12, 3
_ITERATION_COUNT = 4
_MIN_MERGED_BAG_COUNT = 25
_HARD_NEGATIVE_WEIGHT = 0.5
_TIE_BREAK_WEIGHT, _MAX_SEPARATION = 0.002, 10  # of the separation, beside the AUC


def compute_auc(concept: Array, negatives: Array) -> Array:
    """Return the probability that a concept's score exceeds a negative's, along axis 0."""
    return (np.sign(concept[:, None] - negatives[None]).mean(axis=(0, 1)) + 1) / 2


def compute_separation(concept: Array, negatives: Array) -> Array:
    """Return the difference of the medians in interquartile ranges, along axis 0."""
    first, second = (np.quantile(side, [0.25, 0.5, 0.75], axis=0) for side in (concept, negatives))
    difference, spread = first[1] - second[1], first[2] - first[0] + second[2] - second[0]
    return safe_divide(difference, np.maximum(spread, np.abs(difference) / _MAX_SEPARATION), 0.0)


def compute_discriminant_scores(concept: Array, negatives: Array) -> tuple[Array, Array]:
    """Return the held-out scores of a linear discriminant between two sets of rows."""
    scores = np.empty(len(concept)), np.empty(len(negatives))
    for fold in (0, 1):
        fitted = concept[1 - fold :: 2], negatives[1 - fold :: 2]
        whitener = Whitener(np.concatenate([x - x.mean(axis=0) for x in fitted]), is_pooled=True)
        weights = whitener.transform(fitted[0].mean(axis=0) - fitted[1].mean(axis=0), power=-2)
        weights = safe_divide(weights, np.linalg.norm(weights), 0.0)
        for side, rows in zip(scores, (concept, negatives), strict=True):
            side[fold::2] = rows[fold::2] @ weights
    return scores


class Normalizer:
    """Whitens positions by the covariance of the negatives, and limits their length."""

    def __init__(self, negatives: Sequence[Array]) -> None:
        rows = np.concatenate(negatives)
        rows = rows[make_rng(0, "whitening").permutation(len(rows))[:_MAX_WHITENING_ROW_COUNT]]
        self._mean = rows.mean(axis=0)
        whitener = Whitener(rows - self._mean, is_pooled=False)
        self._matrix = whitener.transform(np.eye(rows.shape[1], dtype=np.float32))
        self._squared_scale = np.square((rows - self._mean) @ self._matrix).sum(axis=1).mean() or 1

    def transform(self, positions: Array) -> Array:
        """Return `positions` (..., channels) with lengths below 1, so no outlier dominates."""
        rows = (positions.reshape(-1, len(self._mean)) - self._mean) @ self._matrix
        rows /= np.sqrt(np.einsum("ij,ij->i", rows, rows) + self._squared_scale)[:, None]
        return rows.reshape(positions.shape)


class Bags:
    """The normalized positions of several examples, which may differ in their number."""

    def __init__(self, bags: Sequence[Array], normalizer: Normalizer) -> None:
        self.sizes = np.array([len(bag) for bag in bags])
        self.starts = np.cumsum(self.sizes) - self.sizes
        self.rows = normalizer.transform(np.concatenate(bags))
        # A short bag repeats its last position.
        offsets = np.minimum(np.arange(self.sizes.max()), self.sizes[:, None] - 1)
        self._row_indices = self.starts[:, None] + offsets

    def get_first_rows(self, max_count: int, skipped_count: int = 0) -> tuple[Array, Array]:
        """Return whole bags with about `max_count` positions, and where each bag starts."""
        starts = self.starts[skipped_count:] - self.starts[skipped_count]
        count = max(1, int(np.searchsorted(starts, max_count)))
        first, stop = (
            self.starts[skipped_count],
            (self.starts + self.sizes)[skipped_count:][count - 1],
        )
        return self.rows[first:stop], starts[:count]

    def find_peaks(self, directions: Array) -> tuple[Array, Array]:
        """Return the highest score (bags, directions) in each bag, and the index of its row."""
        scores = (directions @ self.rows.T)[:, self._row_indices]
        positions = scores.argmax(axis=2)
        peaks = np.take_along_axis(scores, positions[..., None], axis=2)[..., 0]
        return peaks.T, self.starts[:, None] + positions.T

    def score_positions(self, directions: Array, folds: Array) -> list[Array]:
        """Return each bag's scores along the row of `directions` that its fold selects."""
        bags = np.split(self.rows @ directions.T, self.starts[1:])
        return [scores[:, fold] for scores, fold in zip(bags, folds, strict=True)]


class Detection(NamedTuple):
    """The scores of all positions, each from a direction that was fitted without its example."""

    auc: float
    direction: Array
    concept_scores: list[Array]
    negative_scores: list[Array]

    def get_peaks(self) -> tuple[Array, Array]:
        """Return the highest score in each of the concept's examples, and in each negative."""
        sides = self.concept_scores, self.negative_scores
        concept, negatives = (np.array([scores.max() for scores in side]) for side in sides)
        return concept, negatives

    @property
    def threshold(self) -> float:
        """The score halfway between the median peaks of the concept and of the negatives."""
        return float(np.mean([np.median(peaks) for peaks in self.get_peaks()]))

    def select_examples(self) -> tuple[Array, Array]:
        """Return the indices of the examples that show the concept, and of negatives without it."""
        concept, negatives = self.get_peaks()
        return np.flatnonzero(concept > self.threshold), np.flatnonzero(negatives <= self.threshold)


def _normalize_rows(rows: Array) -> Array:
    return safe_divide(rows, np.linalg.norm(rows, axis=-1, keepdims=True), 0.0).astype(np.float32)


def _list_starts(concept: Bags, negatives: Bags) -> Array:
    """Return directions to start from. A small mark is a local optimum that few of them reach."""
    starts = [(concept.rows.mean(axis=0) - negatives.rows.mean(axis=0))[None]]
    exemplars, bag_starts = concept.get_first_rows(_EXEMPLAR_POSITION_COUNT)
    exemplar_bag_count = min(len(bag_starts), len(concept.sizes) // 2)
    exemplars = _normalize_rows(exemplars[: concept.starts[exemplar_bag_count]])
    similarities = []
    for bags, skipped_count in ((concept, exemplar_bag_count), (negatives, 0)):
        rows, bag_starts = bags.get_first_rows(_COMPARED_POSITION_COUNT, skipped_count)
        similarities.append(np.maximum.reduceat(exemplars @ rows.T, bag_starts, 1).mean(axis=1))
    starts.append(exemplars[np.argsort(similarities[1] - similarities[0])[:_EXEMPLAR_START_COUNT]])
    if np.ptp(np.r_[concept.sizes, negatives.sizes]) == 0:  # the mark may have a fixed position
        shape = -1, concept.sizes[0], concept.rows.shape[1]
        shifts = concept.rows.reshape(shape).mean(0) - negatives.rows.reshape(shape).mean(0)
        starts.append(shifts[np.argsort(-np.linalg.norm(shifts, axis=1))[:_POSITION_START_COUNT]])
    return _normalize_rows(np.concatenate(starts))


def detect_concept(concept: Bags, negatives: Bags, folds: tuple[Array, Array]) -> Detection:
    """Fit a direction on each of two folds, and score the other fold with it.

    `folds` has 0 or 1 for each bag of `concept`, and for each of `negatives`.
    """
    starts = _list_starts(concept, negatives)
    directions = np.concatenate([starts, starts])
    held_out_folds = np.repeat([0, 1], len(starts))
    sides = [(concept, folds[0], 1.0), (negatives, folds[1], -_HARD_NEGATIVE_WEIGHT)]
    for _ in range(_ITERATION_COUNT):
        total = np.zeros_like(directions)
        for bags, bag_folds, weight in sides:
            is_fitted = bag_folds[:, None] != held_out_folds
            weights = (weight * is_fitted / is_fitted.sum(axis=0)).astype(np.float32)
            total += np.einsum("bk,bkc->kc", weights, bags.rows[bags.find_peaks(directions)[1]])
        directions = _normalize_rows(total)
    peaks = []
    for bags, bag_folds, _ in sides:
        by_fold = bags.find_peaks(directions)[0].reshape(len(bag_folds), 2, len(starts))
        peaks.append(by_fold[np.arange(len(bag_folds)), bag_folds])
    # A larger bag has a higher peak by chance, so several small negatives count as one.
    merged_count = max(1, round(concept.sizes.mean() / negatives.sizes.mean()))
    if merged_count > 1 and len(negatives.sizes) < _MIN_MERGED_BAG_COUNT * merged_count:
        peaks[1] = peaks[0]  # too few remain to validate anything, which an AUC of 0.5 expresses
    else:
        peaks[1] = np.max([np.roll(peaks[1], k, axis=0) for k in range(merged_count)], axis=0)
    aucs = compute_auc(*peaks)
    best = int(np.argmax(aucs + _TIE_BREAK_WEIGHT * compute_separation(*peaks)))
    selected = directions[best :: len(starts)]
    scores = (bags.score_positions(selected, bag_folds) for bags, bag_folds, _ in sides)
    return Detection(float(aucs[best]), selected.mean(axis=0), *scores)
