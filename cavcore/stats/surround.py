"""The paper's first assumption: the concept's mean lies inside the convex hull of the pool."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from scipy.special import logsumexp, softmax

from cavcore.linalg.subspace import Subspace
from cavcore.stats.contrast import Contrast
from cavcore.utils.arrays import Array
from cavcore.utils.tables import Record

_MIN_RELATIVE_VARIANCE = 1e-10  # float32 rounding leaves this much in a constant direction
_MIN_RELATIVE_SCALE = 1e-12
_MAX_ITERATION_COUNT = 100
_STEP_SIZES = 2.0 ** np.arange(6, -8, -1)
_MAX_POINT_COUNT = 300


@dataclass(frozen=True)
class SurroundVerdict(Record):
    """Whether the pool surrounds the concept's mean."""

    table = "surround"
    surrounded: str
    width: int
    pool_examples: int


@dataclass(frozen=True)
class SurroundPoint(Record):
    """An example, or the concept's mean, along the first two principal axes of the pool."""

    table = "surround_points"
    kind: str
    x: float
    y: float


def _is_inside_hull(offsets: Array) -> bool:
    """Return whether zero is strictly inside the convex hull of the whitened rows `offsets`.

    Newton's method reweights the rows until their mean is zero. It ends at positive weights with
    that mean, at a direction with all rows on one side, or at weights concentrated on a face.
    """
    logits = np.zeros(len(offsets))
    for _ in range(_MAX_ITERATION_COUNT):
        weights = softmax(logits)
        scaled = offsets * np.sqrt(weights)[:, None]
        variances, axes = np.linalg.eigh(scaled.T @ scaled)
        if variances[0] < _MIN_RELATIVE_VARIANCE:
            break
        step = offsets @ (axes @ (-(weights @ offsets) @ axes / variances))
        if step.min() > -0.5:
            return True  # the weights times 1 + step are positive, and give a mean of exactly zero
        logits += step * min(_STEP_SIZES, key=lambda size: logsumexp(logits + size * step))
        if logits.max() <= 0:
            break
    return False


def _compute_verdict(contrast: Contrast) -> str:
    space, pool = contrast.space, contrast.random
    if space.width >= len(contrast.pool):
        return "impossible"
    offsets = space.get_coordinates(pool)
    offsets -= space.get_coordinates(contrast.concept).mean(axis=0)
    scales = np.sqrt(np.einsum("ij,ij->j", offsets, offsets) / len(pool))
    offsets /= np.where(scales > _MIN_RELATIVE_SCALE * scales.max(), scales, np.inf)
    variances, axes = np.linalg.eigh(offsets.T @ offsets / len(pool))
    is_varying = variances > _MIN_RELATIVE_VARIANCE * variances[-1]
    whitening = axes[:, is_varying] / np.sqrt(variances[is_varying])
    if not is_varying.any() or not _is_inside_hull(offsets @ whitening):
        return "no"
    return "yes" if is_varying.all() else "within the pool's span"


def assess_surround(contrast: Contrast) -> Iterator[Record]:
    """Yield the `SurroundVerdict`, and a `SurroundPoint` for each point of its figure."""
    yield SurroundVerdict(_compute_verdict(contrast), contrast.space.width, len(contrast.pool))
    rng = contrast.make_rng("surround")
    pool = rng.permutation(contrast.pool)[:_MAX_POINT_COUNT]
    concept = rng.permutation(contrast.concept)[:_MAX_POINT_COUNT]
    points = Subspace(contrast.space, np.concatenate([pool, concept])).points
    points = points - points[: len(pool)].mean(axis=0)
    axes = np.linalg.svd(points[: len(pool)], full_matrices=False)[2][:2]
    plane = np.zeros((len(points), 2))
    plane[:, : len(axes)] = points @ axes.T
    # The sign of a principal axis is arbitrary, so fix it by the pool's skewness.
    plane *= np.where((plane[: len(pool)] ** 3).sum(axis=0) < 0, -1, 1)
    pool_points, concept_points = np.split(plane, [len(pool)])
    yield from (SurroundPoint("pool", x, y) for x, y in pool_points.tolist())
    yield from (SurroundPoint("concept", x, y) for x, y in concept_points.tolist())
    yield SurroundPoint("concept mean", *concept_points.mean(axis=0).tolist())
