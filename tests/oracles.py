"""Synthetic activations, and reference solutions that share no code with cavcore's solvers."""

import numpy as np
from scipy.optimize import linprog, lsq_linear
from sklearn.linear_model import LogisticRegression
from sklearn.svm import SVC


def make_layer(width, n=20, pool_size=120, shift=1.0, seed=0, dtype=np.float32):
    """Return correlated, rectified activations of `n` concept examples and of a pool."""
    rng = np.random.default_rng(seed)
    mixing = rng.standard_normal((6, width))

    def sample_rows(count, mean):
        common = rng.standard_normal((count, 6)) @ mixing * 0.3
        return np.maximum(common + rng.standard_normal((count, width)) + mean, -0.5).astype(dtype)

    concept_mean = shift * rng.standard_normal(width) * 2 / width**0.5
    return sample_rows(n, concept_mean), sample_rows(pool_size, 0)


def _make_training_set(positives, negatives, balanced):
    """Return the float64 rows, their labels of ±1 and their sample weights."""
    points = np.concatenate([positives, negatives]).astype(np.float64)
    labels = np.r_[np.ones(len(positives)), -np.ones(len(negatives))]
    class_sizes = np.where(labels > 0, len(positives), len(negatives))
    return points, labels, len(points) / (2 * class_sizes) if balanced else np.ones(len(points))


def solve_logistic(positives, negatives, penalty=1.0, balanced=False):
    """Return the CAV and intercept of scikit-learn's exact Newton solver."""
    points, labels, weights = _make_training_set(positives, negatives, balanced)
    centre = points.mean(axis=0)
    # The optimum is in the span of the rows, where that solver is fast enough.
    basis = np.linalg.qr((points - centre).T).Q
    model = LogisticRegression(C=1 / penalty, solver="newton-cholesky", tol=1e-14, max_iter=500)
    model.fit((points - centre) @ basis, labels, sample_weight=weights)
    w = basis @ model.coef_[0]
    return w, model.intercept_[0] - w @ centre


def solve_hinge(positives, negatives, penalty=0.01, balanced=False):
    """Return libsvm's CAV."""
    points, labels, weights = _make_training_set(positives, negatives, balanced)
    model = SVC(kernel="linear", C=1 / (penalty * len(points)), tol=1e-8)
    return model.fit(points - points.mean(axis=0), labels, sample_weight=weights).coef_[0]


def compute_hinge_violation(positives, negatives, w, intercept, penalty=0.01, balanced=False):
    """Return the smallest subgradient's norm relative to ‖w‖, for problems too hard for libsvm."""
    points, labels, weights = _make_training_set(positives, negatives, balanced)
    costs = weights / (penalty * len(points))
    margins = labels * (points @ w + intercept)
    centred = points - points.mean(axis=0)
    intercept_column = np.full(len(points), np.abs(centred).max())
    signed_rows = np.column_stack([centred, intercept_column]) * labels[:, None]
    is_on_margin, is_violated = np.abs(margins - 1) <= 1e-5, margins < 1 - 1e-5
    residual = (np.r_[w, 0] - costs[is_violated] @ signed_rows[is_violated]) / np.linalg.norm(w)
    if not is_on_margin.any():
        return np.linalg.norm(residual)
    margin_terms = signed_rows[is_on_margin] * costs[is_on_margin, None] / np.linalg.norm(w)
    # An orthogonal transformation preserves the norm and makes the system small.
    system = np.linalg.qr(np.vstack([margin_terms, residual]).T, mode="r")
    solution = lsq_linear(system[:, :-1], system[:, -1], (0, 1), method="bvls", tol=1e-15)
    return np.linalg.norm(solution.fun)


def is_hinge_optimum_zero(positives, negatives):
    """Return whether the smaller class's mean is in the reduced convex hull of the larger class."""
    small, large = sorted((positives.astype(float), negatives.astype(float)), key=len)
    equations = np.vstack([large.T, np.ones(len(large))])
    sums = np.r_[small.sum(axis=0), len(small)]
    return linprog(np.zeros(len(large)), A_eq=equations, b_eq=sums, bounds=(0, 1)).status == 0


def compute_relative_error(actual, expected):
    """Return ‖actual - expected‖ / ‖expected‖."""
    return np.linalg.norm(actual - expected) / np.linalg.norm(expected)
