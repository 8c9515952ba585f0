"""scikit-learn's SGDClassifier with Captum's settings, for comparison with published results.

SGD is invariant under rotation, so a wide layer is fitted in the span of the fit's rows. It is not
invariant under translation, so the centring of the rows is undone.
"""

import numpy as np
from sklearn.linear_model import SGDClassifier

from cavcore.cav.batch import PADDING_INDEX, Fits, concatenate_fits
from cavcore.cav.fit_config import FitConfig, Fitter, Method
from cavcore.cav.solvers import problem
from cavcore.linalg.spaces import FeatureSpace, Space
from cavcore.linalg.subspace import Subspace
from cavcore.utils.arrays import Array, make_rng


def _fit_cav(
    space: Space, config: FitConfig, positives: Array, negatives: Array, fit_index: int
) -> Fits:
    positives = positives[positives != PADDING_INDEX]
    indices = np.concatenate([positives, negatives[negatives != PADDING_INDEX]])
    if isinstance(space, FeatureSpace):
        subspace, points, origin = None, space.get_coordinates(indices), space.origin
    else:
        subspace = Subspace(space, np.append(indices, space.row_count))  # the last is the origin
        points, origin = subspace.points[:-1], subspace.points[-1]
    classifier = SGDClassifier(
        alpha=config.penalty,
        max_iter=1000,
        tol=1e-3,
        class_weight="balanced" if config.balanced else None,
        random_state=int(make_rng(config.seed, "sgd", fit_index).integers(2**31)),
    ).fit(points - origin, np.arange(len(indices)) < len(positives))
    w = classifier.coef_
    record = np.zeros((1, problem.RECORD_LENGTH))
    record[0, problem.INTERCEPT] = classifier.intercept_[0] - w[0] @ origin
    record[0, problem.SQUARED_NORM] = w[0] @ w[0]
    record[0, problem.ERROR_BOUND] = np.inf
    record[0, problem.STATUS] = problem.FAILED if w.any() else problem.DEGENERATE
    return Fits(w if subspace is None else subspace.to_weights(w), record)


def _make_fitter(space: Space, config: FitConfig, _rows_per_fit: int, _fit_count: int) -> Fitter:
    _ = space.origin  # computes a Gram matrix once, before the threads start

    def fit_slice(positives: Array, negatives: Array, first_index: int) -> Fits:
        indexed_sets = enumerate(zip(positives, negatives, strict=True), first_index)
        return concatenate_fits([_fit_cav(space, config, *sets, k) for k, sets in indexed_sets])

    return fit_slice


METHOD = Method(_make_fitter, is_exact=False)
