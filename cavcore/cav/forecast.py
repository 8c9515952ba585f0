"""Forecasts of the variance of CAVs over random sets, each from a single fit."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from cavcore.cav.batch import PADDING_INDEX, build_batch
from cavcore.cav.fit_config import FittedRows
from cavcore.linalg.parallel import map_parallel
from cavcore.linalg.spaces import multiply_weights
from cavcore.linalg.subspace import Subspace
from cavcore.utils.arrays import Array, safe_divide

if TYPE_CHECKING:
    from cavcore.cav.cavs import Cavs

_JACKKNIFE_GROUP_COUNT = 10


class Forecast(NamedTuple):
    """Predicted variances. The forecast from a single fit lacks the first axis."""

    raw: Array  # (fits,): the trace of the covariance of the CAVs
    unit: Array  # (fits,): the same for the unit CAVs
    sensitivities: Array  # (fits, gradients)


def _forecast_by_influence(cavs: "Cavs", index: int, gradients: Array) -> Forecast:
    config, fit = cavs.fit_config, slice(index, index + 1)
    compute_influence = config.method.compute_influence
    assert compute_influence is not None
    batch = build_batch(cavs.positives[fit], cavs.negatives[fit])
    rows = (0, slice(batch.row_counts[0]))
    multiplicities, costs = batch.multiplicities[rows], batch.compute_costs(config.balanced)[rows]
    subspace = Subspace(cavs.space, batch.indices[rows])
    w = subspace.project_weights(cavs.weights[fit])[0]
    margins = subspace.points @ w + cavs.centred_intercepts[index]
    changes = compute_influence(FittedRows(subspace.points, multiplicities, costs, margins), config)
    counts = -multiplicities[multiplicities < 0]
    deviations = (changes - counts @ changes / counts.sum()) * np.sqrt(counts)[:, None]
    raw = np.sum(deviations**2)
    # Normalising removes the variance along w.
    unit = safe_divide(raw - safe_divide(np.sum((deviations @ w) ** 2), w @ w), w @ w)
    if len(gradients) == 0:
        return Forecast(raw, unit, np.empty(0))
    sensitivity_deviations = multiply_weights(subspace.to_weights(deviations), gradients.T)
    return Forecast(raw, unit, np.sum(sensitivity_deviations**2, axis=0))


def _forecast_by_jackknife(cavs: "Cavs", index: int, gradients: Array) -> Forecast:
    """Use a grouped jackknife, because leave-one-out is inconsistent for a non-smooth loss."""
    negatives = cavs.negatives[index]
    group_count = min(_JACKKNIFE_GROUP_COUNT, len(negatives))
    is_omitted = np.arange(len(negatives)) % group_count == np.arange(group_count)[:, None]
    subsets = np.where(is_omitted, PADDING_INDEX, negatives)
    refits = type(cavs)(cavs.space, cavs.positives[index], subsets, cavs.fit_config)
    scale = (group_count - 1) ** 2 / group_count
    return Forecast(
        np.array(scale * refits.variance()),
        np.array(scale * refits.variance(unit=True)),
        scale * multiply_weights(refits.weights, gradients.T).var(axis=0, ddof=1),
    )


def forecast_variance(
    cavs: "Cavs", indices: Sequence[int], gradients: Array | None = None
) -> Forecast:
    """Return a forecast from each fit in `indices`. `gradients` is `ProjectedVectors.coordinates`.

    The forecasts are NaN for random sets of one row, and for a method that is not exact.
    """
    gradients = np.empty((0, cavs.weights.shape[1])) if gradients is None else gradients
    method = cavs.fit_config.method
    if cavs.negatives.shape[1] < 2 or not method.is_exact:
        nans = np.full((len(indices), 2 + len(gradients)), np.nan)
        return Forecast(nans[:, 0], nans[:, 1], nans[:, 2:])
    _ = cavs.centred_intercepts  # fills the cache before the threads start
    forecast_fit = _forecast_by_influence if method.compute_influence else _forecast_by_jackknife
    forecasts = map_parallel(lambda index: forecast_fit(cavs, index, gradients), indices)
    raw, unit, sensitivities = map(np.array, zip(*forecasts, strict=True))
    return Forecast(raw, np.minimum(unit, 1.0), sensitivities)  # 1 is the maximum for unit vectors
