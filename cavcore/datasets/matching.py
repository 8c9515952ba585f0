"""Matching examples with and without a concept on their covariates, for CAVs and shifts."""

from collections.abc import Sequence

import numpy as np

from cavcore.datasets.covariates import Covariate, encode_main_effects
from cavcore.utils.arrays import Array
from cavcore.utils.threads import make_slices

_MIN_CANDIDATE_COUNT, _QUERY_BATCH_SIZE = 20_000, 64
_MAX_MEAN_DIFFERENCE = 0.05  # of a feature: a tenth of a balanced indicator's standard deviation
_MIN_PAIR_COUNT, _MIN_KEPT_SHARE = 20, 0.25
_PAIRS_PER_REMOVAL = 200  # a larger set loses several pairs in each iteration


def _match_nearest(queries: Array, candidates: Array) -> Array:
    """Return for each query in turn the index of the nearest candidate that is still unused."""
    squared_norms, matches = np.square(candidates).sum(axis=1), []
    for batch in make_slices(len(queries), _QUERY_BATCH_SIZE):
        for products in queries[batch] @ candidates.T:
            matches.append((squared_norms - 2 * products).argmin())
            squared_norms[matches[-1]] = np.inf
    return np.array(matches)


def _select_balanced_pairs(differences: Array) -> Array:
    """Return a mask without the pairs whose `differences` (pairs, features) bias the means most."""
    count, total = len(differences), differences.sum(axis=0)
    is_kept, min_count = np.ones(count, bool), max(_MIN_PAIR_COUNT, _MIN_KEPT_SHARE * count)
    while count > min_count and (is_large := np.abs(total) > _MAX_MEAN_DIFFERENCE * count).any():
        scores = np.where(is_kept, differences @ (total * is_large), -np.inf)
        worst = np.argsort(-scores, kind="stable")[: 1 + count // _PAIRS_PER_REMOVAL]
        is_kept[worst] = False
        count, total = count - len(worst), total - differences[worst].sum(axis=0)
    return is_kept


def match_rows(
    covariates: Sequence[Covariate], sides: Sequence[Array], limit: int | None
) -> tuple[Array, Array]:
    """Match up to `limit` rows of the smaller of two `sides`, which are shuffled row indices.

    Return the indices (2, pairs), and the differences (pairs, features) that remain.
    """
    order = np.argsort(list(map(len, sides)), kind="stable")
    queries = sides[order[0]][:limit]
    candidates = sides[order[1]][: max(_MIN_CANDIDATE_COUNT, len(queries))]
    rows = np.concatenate([queries, candidates])
    points = encode_main_effects([c.select_rows(rows) for c in covariates], len(rows), True)
    matches = len(queries) + _match_nearest(points[: len(queries)], points[len(queries) :])
    indices = np.array([np.arange(len(queries)), matches])[order]
    pairs = rows[indices[:, _select_balanced_pairs(points[indices[0]] - points[indices[1]])]]
    features = encode_main_effects([c.select_rows(pairs.ravel()) for c in covariates], pairs.size)
    differences = np.subtract(*np.split(features, 2))
    return pairs, differences[:, differences.any(axis=0)]
