"""Overlap: which rows have covariates that occur both with and without a concept."""

import numpy as np

from cavcore.datasets.covariates import Covariate
from cavcore.utils.arrays import Array, make_rng

# Of a propensity that gives both sides equal weight. Beyond it, they differ 19-fold in density.
MIN_PROPENSITY = 0.05
_BIN_COUNT = 20
_FOLD_COUNT, _MIN_UNIT_COUNT = 5, 10
_CALIBRATION_INVERSE_PENALTY = 100


def _count_by_side(codes: Array, has_concept: Array) -> Array:
    """Return (2, codes): how often each code occurs with the concept, and without it."""
    length = codes.max() + 1
    return np.array([np.bincount(codes[s], minlength=length) for s in (has_concept, ~has_concept)])


def find_common_support(covariate: Covariate, has_concept: Array) -> Array:
    """Return a mask of the rows whose category, or whose number's range, both sides have."""
    values = covariate.values
    codes = np.isnan(values).astype(int) if covariate.is_continuous else values
    is_shared = _count_by_side(codes, has_concept).min(axis=0)[codes] > 0
    if covariate.is_continuous:
        for side in (has_concept, ~has_concept):
            low, high = np.fmin.reduce(values[side]), np.fmax.reduce(values[side])
            is_shared &= ~((values < low) | (values > high))
    return is_shared


def compute_overlap_coefficient(covariate: Covariate, has_concept: Array) -> float:
    """Return the probability mass that the covariate's distributions on both sides share."""
    codes = covariate.values
    if covariate.is_continuous:
        bins = (covariate.compute_ranks() * _BIN_COUNT).astype(int)
        codes = np.where(np.isnan(codes), _BIN_COUNT, bins)
    counts = _count_by_side(codes, has_concept)
    return float((counts / counts.sum(axis=1, keepdims=True)).min(axis=0).sum())


def estimate_propensity(features: Array, has_concept: Array, units: Array) -> Array:
    """Return each row's cross-fitted probability of the concept, if both sides were equally large.

    Rows with one label in `units` share a fold. A second logistic regression calibrates the
    held-out logits, so that uninformative features give 0.5 however many there are.
    """
    from sklearn.linear_model import LogisticRegression  # slow to load, and most jobs need none

    distinct, units = np.unique(units, return_inverse=True)
    # Units are dealt to the folds by side, so that every training set has both sides.
    order = make_rng(0, "folds").permutation(len(distinct))
    concept_shares = np.bincount(units, has_concept) / np.bincount(units)
    order = order[np.argsort(concept_shares[order], kind="stable")]
    folds = (np.argsort(order) % _FOLD_COUNT)[units]
    constant = np.full(len(units), 0.5)
    unit_count = min(len(np.unique(units[side])) for side in (has_concept, ~has_concept))
    if unit_count < _MIN_UNIT_COUNT or not features.size:
        return constant
    model = LogisticRegression(class_weight="balanced", solver="newton-cholesky", warm_start=True)
    logits = np.empty((len(units), 1))
    for fold in range(_FOLD_COUNT):
        is_held_out = folds == fold
        model.fit(features[~is_held_out], has_concept[~is_held_out])
        logits[is_held_out, 0] = model.decision_function(features[is_held_out])
    calibration = LogisticRegression(C=_CALIBRATION_INVERSE_PENALTY, class_weight="balanced")
    calibration.fit(logits, has_concept)
    return calibration.predict_proba(logits)[:, 1] if calibration.coef_.item() > 0 else constant
