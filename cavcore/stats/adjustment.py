"""The effect of a concept adjusted for covariates, by augmented inverse propensity weighting.

The outcome model is a ridge regression with fixed penalties. The estimate is then a weighted sum of
the outputs whose weights depend only on the covariates, so fitting cannot bias it, and one set of
weights serves every class and every model.
"""

from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from cavcore.stats.effects import Estimate, Variance, compute_sum_variance, compute_tail_slope
from cavcore.stats.units import compute_effective_count, join_labels, normalize_labels
from cavcore.utils.arrays import Array, safe_divide

if TYPE_CHECKING:  # it loads pandas, which the jobs that only test effects lack
    from cavcore.datasets.adjustment import OverlapSample

# Each is a prior standard deviation of coefficients, in units of the residuals'. Main effects are
# almost unpenalized, so the weights balance them. The others are set by simulation.
_MAIN_EFFECT_SCALE, _NONLINEAR_SCALE, _MODIFIER_SCALE = 1000.0, 10.0, 0.3
_SMOOTH_PENALTY = 300.0  # of a second fit, whose distance from the first measures the bias
_MIN_EIGENVALUE = 1e-6
_MIN_RESIDUAL_SHARE = 1e-10  # the lower limit of 1 - leverage


@dataclass(frozen=True)
class Influence:
    """An adjusted effect, and each row's contribution to its error. All are linear in outputs."""

    effects: Array  # (classes,)
    biases: Array  # (classes,); the probable size of the outcome model's approximation error
    terms: Array  # (rows, classes); the concept's rows come first
    unit_labels: Array  # (rows,); a unit may have rows on both sides
    concept_count: int
    degrees_of_freedom: float

    def subtract_influence(self, other: "Influence") -> "Influence":
        """Return the difference from another model's effect on the same rows."""
        labels = join_labels(self.unit_labels, other.unit_labels)  # either may reveal duplicates
        degrees = min(self.degrees_of_freedom, other.degrees_of_freedom)
        effects, terms = self.effects - other.effects, self.terms - other.terms
        biases = self.biases - other.biases
        return Influence(effects, biases, terms, labels, self.concept_count, degrees)

    def estimate_effect(self) -> Estimate:
        """Return the effects with their cluster-robust variance, plus their squared bias."""
        variance = compute_sum_variance(self.terms, self.unit_labels)
        terms = np.split(self.terms, [self.concept_count])
        labels = np.split(self.unit_labels, [self.concept_count])
        first, second = map(compute_sum_variance, terms, labels)
        tail_slope = compute_tail_slope(first, second, *map(compute_effective_count, labels))
        degrees = min(variance.degrees_of_freedom, self.degrees_of_freedom)
        variance = variance._replace(degrees_of_freedom=degrees, tail_slope=tail_slope)
        return Estimate(self.effects, [variance, Variance.from_values(self.biases**2, degrees)])


class AdjustedEffect(NamedTuple):
    """The result of `adjust_effect`."""

    influence: Influence
    robustness_values: Array  # (classes,)
    effective_count: float  # the smaller side's number of equally weighted, independent examples


def _center_by_side(values: Array, has_concept: Array) -> Array:
    means = np.array([values[side].mean(axis=0) for side in (~has_concept, has_concept)])
    return values - means[has_concept.astype(int)]


def _compute_inverse_propensity_weights(sample: "OverlapSample", shares: Array) -> Array:
    """Return weights that sum to 1 over the concept's rows, and to -1 over the negatives."""
    has_concept, propensity = sample.has_concept, sample.propensity
    prevalence = shares[has_concept].sum()
    density = prevalence * propensity + (1 - prevalence) * (1 - propensity)
    weights = density / np.where(has_concept, propensity, 1 - propensity)
    totals = np.where(has_concept, weights[has_concept].sum(), -weights[~has_concept].sum())
    return weights / totals


def _correct_for_leverage(weights: Array, factor: Array, labels: Array) -> tuple[Array, float]:
    """Return the weights of the residuals in the variance, and its degrees of freedom.

    These are the CR2 correction and the approximation of Bell and McCaffrey. Residuals of white
    noise have the covariance I - `factor` `factor`ᵀ.
    """
    leverage = np.square(factor).sum(axis=1)
    corrected = weights / np.sqrt(np.maximum(1 - leverage, _MIN_RESIDUAL_SHARE))
    projections = np.zeros((labels.max() + 1, factor.shape[1]))
    for unit in np.flatnonzero(np.bincount(labels) > 1):
        rows = np.flatnonzero(labels == unit)
        vectors, singular_values, _ = np.linalg.svd(factor[rows], full_matrices=False)
        gains = np.maximum(1 - singular_values**2, _MIN_RESIDUAL_SHARE) ** -0.5 - 1
        corrected[rows] = weights[rows] + vectors @ (gains * (weights[rows] @ vectors))
    np.add.at(projections, labels, corrected[:, None] * factor)
    squared_norms = np.square(projections).sum(axis=1)
    diagonal = np.bincount(labels, corrected**2) - squared_norms
    off_diagonal = np.square(projections.T @ projections).sum() - squared_norms @ squared_norms
    degrees = safe_divide(diagonal.sum() ** 2, diagonal @ diagonal + off_diagonal, 1.0)
    return corrected, max(1.0, float(degrees))


def _compute_robustness_values(effects: Array, bias_scales: Array) -> Array:
    """Return the share of residual variance with which a confounder explains each effect away.

    This is the robustness value of Cinelli and Hazlett: it solves share² / (1 - share) = f², where
    Cohen's f is the effect divided by its entry of `bias_scales`.
    """
    return safe_divide(
        2 * np.abs(effects), np.abs(effects) + np.hypot(effects, 2 * bias_scales), 0.0
    )


def adjust_effect(sample: "OverlapSample", values: Array, labels: Array) -> AdjustedEffect:
    """Estimate the mean effect of the concept on `values` (rows, classes) over `sample`.

    `labels` has each row's sampling unit.
    """
    has_concept, labels = sample.has_concept, normalize_labels(labels)
    shares = sample.multiplicities / sample.multiplicities.sum()
    main_effects, nonlinear_terms = sample.main_effects, sample.nonlinear_terms
    # Centered on the target population, the modifiers add nothing to the mean effect.
    modifiers = _MODIFIER_SCALE * np.hstack([main_effects, nonlinear_terms])
    modifiers -= shares @ modifiers
    blocks = _MAIN_EFFECT_SCALE * main_effects, _NONLINEAR_SCALE * nonlinear_terms
    features = np.hstack([*blocks, (has_concept - has_concept.mean())[:, None] * modifiers])

    # Centering leaves each side's intercept unpenalized.
    centered = _center_by_side(features, has_concept)
    eigenvalues, eigenvectors = np.linalg.eigh(centered.T @ centered)
    is_spanned = eigenvalues > _MIN_EIGENVALUE
    eigenvalues, eigenvectors = eigenvalues[is_spanned], eigenvectors[:, is_spanned]
    components = centered @ eigenvectors
    values = np.asarray(values, float)
    deviations = _center_by_side(values, has_concept)
    coefficients = components.T @ deviations / (eigenvalues + 1)[:, None]
    residuals = deviations - components @ coefficients

    weights = _compute_inverse_propensity_weights(sample, shares)
    imbalance = weights @ features @ eigenvectors
    weights -= components @ (imbalance / (eigenvalues + 1))
    effects = weights @ (values - values[0])  # a constant output gives exactly 0
    # Without noise in the outputs, this error exceeds the sampling error.
    biases = imbalance * (_SMOOTH_PENALTY - 1) / (eigenvalues + _SMOOTH_PENALTY) @ coefficients

    sides = np.column_stack([has_concept, ~has_concept])
    hat_factor = components * np.sqrt(eigenvalues + 2) / (eigenvalues + 1)
    factor = np.hstack([sides / np.sqrt(sides.sum(axis=0)), hat_factor])
    corrected, degrees = _correct_for_leverage(weights, factor, labels)
    modifier_loadings = eigenvectors[features.shape[1] - modifiers.shape[1] :]
    heterogeneity = shares[:, None] * (modifiers @ (modifier_loadings @ coefficients))
    terms = corrected[:, None] * residuals + heterogeneity
    influence = Influence(effects, biases, terms, labels, int(has_concept.sum()), degrees)

    residual_count = max(1.0, len(values) - np.square(factor).sum())
    residual_variances = np.square(residuals).sum(axis=0) / residual_count
    bias_scales = np.sqrt(residual_variances * len(values) * (weights @ weights))
    unit_weights = [np.bincount(labels[side], np.abs(weights[side])) for side in sides.T]
    effective_count = min(float(sums.sum() ** 2 / (sums @ sums)) for sums in unit_weights)
    robustness_values = _compute_robustness_values(effects, bias_scales)
    return AdjustedEffect(influence, robustness_values, effective_count)
