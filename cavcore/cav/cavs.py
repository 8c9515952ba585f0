"""A batch of fitted CAVs, with their statistics and TCAV scores."""

import math
from functools import cached_property
from typing import Any

import numpy as np

from cavcore.cav.batch import build_batch, concatenate_fits
from cavcore.cav.fit_config import FitConfig
from cavcore.cav.forecast import forecast_variance
from cavcore.cav.solvers import problem
from cavcore.linalg.parallel import get_thread_budget, map_parallel
from cavcore.linalg.spaces import ProjectedVectors, Space, multiply_weights, to_dense
from cavcore.linalg.stack import flatten_examples
from cavcore.utils.arrays import Array, safe_divide
from cavcore.utils.threads import make_slices

# Long tasks amortise Python's overhead, and several for each thread balance the load.
_MAX_ROWS_PER_TASK, _TASKS_PER_THREAD = 50_000, 4
# These bound the temporary arrays of a slice of fits.
_MAX_WEIGHT_COUNT, _MAX_SENSITIVITY_COUNT = 1 << 22, 1 << 21


class Cavs:
    """A batch of CAVs, one for each random set. Create it with `fit_cavs`.

    For a wide layer it refers to the activations without copying them, so do not modify them.
    Methods that take `gradients` raise `InputError` unless they are finite and have the shape of
    the activations.

    Parameters
    ----------
    space : FeatureSpace or GramSpace
        The activations.
    positives : ndarray of shape (n_concept,) or (count, n_concept)
        Row indices into `space` of the positive class, for all fits or for each.
    negatives : ndarray of shape (count, n_random)
        Row indices into `space` of each fit's random set.
    fit_config : FitConfig
        The method and its settings.
    shape : tuple of int, optional
        Shape of one example's activations. The default is flat.

    Attributes
    ----------
    converged : ndarray of bool, of shape (count,)
        Whether the fit has a certificate of optimality. "sgd" fits have none.
    degenerate : ndarray of bool, of shape (count,)
        Whether the CAV is zero, so that it has no direction.
    error_bounds : ndarray of shape (count,)
        The certificate: a bound on ‖w - optimum‖ / ‖w‖.
    """

    def __init__(
        self,
        space: Space,
        positives: Array,
        negatives: Array,
        fit_config: FitConfig,
        shape: tuple[int, ...] | None = None,
    ) -> None:
        fit_count = len(negatives)
        positives = np.broadcast_to(positives, (fit_count, positives.shape[-1]))
        self.space, self.fit_config, self.shape = space, fit_config, shape or (space.width,)
        self.positives, self.negatives = positives, negatives
        rows_per_fit = positives.shape[1] + negatives.shape[1]
        fit_slice = fit_config.method.make_fitter(space, fit_config, rows_per_fit, fit_count)
        thread_count = get_thread_budget()
        task_count = 1 if thread_count == 1 else _TASKS_PER_THREAD * thread_count
        task_size = min(_MAX_ROWS_PER_TASK // rows_per_fit, math.ceil(fit_count / task_count))
        results = map_parallel(
            lambda fits: fit_slice(positives[fits], negatives[fits], fits.start),
            make_slices(fit_count, task_size),
        )
        self.weights, self._records = concatenate_fits(list(results))
        self.degenerate: Array = self._records[:, problem.STATUS] == problem.DEGENERATE
        self.converged: Array = self._records[:, problem.STATUS] != problem.FAILED
        self.error_bounds: Array = self._records[:, problem.ERROR_BOUND]

    def __len__(self) -> int:
        return len(self._records)

    def __repr__(self) -> str:
        method_name = self.fit_config.method_name
        return f"<{len(self)} {method_name} CAVs, {self.degenerate.sum()} degenerate>"

    @cached_property
    def _complete_records(self) -> Array:
        """The records, with the norms and midpoint intercepts if the method left them NaN."""
        records = self._records
        if np.isnan(records[:, problem.INTERCEPT]).all():
            for fits in make_slices(len(self), _MAX_WEIGHT_COUNT // self.weights.shape[1]):
                batch = build_batch(self.positives[fits], self.negatives[fits])
                factors, weights = np.abs(batch.compute_mean_factors()) / 2, self.weights[fits]
                midpoints = self.space.combine_rows(batch.indices, factors, batch.row_counts)
                coordinates = self.space.project_weights(weights)
                records[fits, problem.SQUARED_NORM] = (coordinates * to_dense(weights)).sum(axis=1)
                records[fits, problem.INTERCEPT] = -(coordinates * to_dense(midpoints)).sum(axis=1)
        return records

    @cached_property
    def norms(self) -> Array:
        """The Euclidean norms of the CAVs, of shape (count,)."""
        return np.sqrt(np.maximum(self._complete_records[:, problem.SQUARED_NORM], 0.0))

    @property
    def centred_intercepts(self) -> Array:
        """The intercepts for the centred rows of `space`, of shape (count,)."""
        return self._complete_records[:, problem.INTERCEPT]

    @cached_property
    def intercepts(self) -> Array:
        """The intercepts for the activations as given, of shape (count,)."""
        return self.centred_intercepts + self.weights @ self.space.origin

    def vectors(self, unit: bool = False) -> Array:
        """Compute the CAVs as flat vectors.

        Parameters
        ----------
        unit : bool, default False
            Whether to normalise each CAV.

        Returns
        -------
        ndarray of shape (count, n_features)
            The CAVs. A degenerate one is zero, or NaN with `unit=True`.
        """
        vectors = self.space.compute_vectors(self.weights)
        if unit:
            vectors *= safe_divide(1.0, np.sqrt(np.einsum("ij,ij->i", vectors, vectors)))[:, None]
        return vectors

    def mean_direction(self) -> Array:
        """Compute the normalised mean of the unit CAVs that are not degenerate.

        Returns
        -------
        ndarray
            A unit vector in the shape of one example, or NaN if all CAVs are degenerate.
        """
        vector = self.space.compute_vectors(self.compute_mean_weights(unit=True)[None])[0]
        return safe_divide(vector, np.linalg.norm(vector)).reshape(self.shape)

    def variance(self, unit: bool = False, among: slice = slice(None)) -> float:
        """Compute the trace of the sample covariance of the CAVs over the random sets.

        Parameters
        ----------
        unit : bool, default False
            Whether to use the unit CAVs, which excludes the degenerate ones.
        among : slice, optional
            The fits to include. The default is all.

        Returns
        -------
        float
            The unbiased variance (ddof=1), or NaN for fewer than two CAVs.
        """
        norms = self.norms[among]
        squared_norms = np.ones(np.count_nonzero(norms)) if unit else norms**2
        fit_count = len(squared_norms)
        if fit_count < 2:
            return np.nan
        mean = self.compute_mean_weights(unit, among)
        biased_variance = squared_norms.mean() - self.space.project_weights(mean[None])[0] @ mean
        return max(0.0, float(biased_variance)) * fit_count / (fit_count - 1)

    def predicted_variance(self, unit: bool = False) -> Array:
        """Predict `variance` from each fit alone.

        "logistic" and "dom" use the influence function, and "hinge" uses a jackknife.

        Parameters
        ----------
        unit : bool, default False
            Whether to predict the variance of the unit CAVs.

        Returns
        -------
        ndarray of shape (count,)
            The predictions. They are NaN for "sgd" and for random sets of one example.
        """
        forecast = forecast_variance(self, range(len(self)))
        return forecast.unit if unit else forecast.raw

    def _project_gradients(self, gradients: Any) -> ProjectedVectors:
        if isinstance(gradients, ProjectedVectors):
            return gradients
        return self.space.project_vectors(flatten_examples("gradients", gradients, self.shape)[0])

    def sensitivities(self, gradients: Any) -> Array:
        """Compute the dot product of each CAV, not normalised, with each gradient.

        Parameters
        ----------
        gradients : array-like of shape (n_examples, ...)
            Gradients of the target with respect to the layer's activations.

        Returns
        -------
        ndarray of shape (count, n_examples)
            The sensitivities.
        """
        return multiply_weights(self.weights, self._project_gradients(gradients).coordinates.T)

    def tcav(self, gradients: Any) -> Array:
        """Compute each CAV's TCAV score: the fraction of examples with a positive sensitivity.

        Parameters
        ----------
        gradients : array-like of shape (n_examples, ...)
            Gradients of the target with respect to the layer's activations.

        Returns
        -------
        ndarray of shape (count,)
            The scores, or NaN for a degenerate CAV.
        """
        coordinates, norms = self._project_gradients(gradients)
        # Column-major order saves a copy in each sparse product.
        projected = ProjectedVectors(np.asfortranarray(coordinates), norms)
        return self.compute_class_scores(projected, np.array([len(norms)]))[:, 0]

    def alignment(self, gradients: Any) -> Array:
        """Compute each CAV's mean cosine with the gradients. A zero gradient counts as 0.

        Parameters
        ----------
        gradients : array-like of shape (n_examples, ...)
            Gradients of the target with respect to the layer's activations.

        Returns
        -------
        ndarray of shape (count,)
            The mean cosines, or NaN for a degenerate CAV.
        """
        coordinates, norms = self._project_gradients(gradients)
        mean_unit_gradient = safe_divide(1.0, norms, 0.0) @ coordinates / len(norms)
        cosines = safe_divide(self.weights @ mean_unit_gradient, self.norms)
        return np.where(self.degenerate, np.nan, cosines)

    # The methods below take and return values in terms of `space`, for cavcore's statistics.

    def compute_class_scores(self, gradients: ProjectedVectors, class_sizes: Array) -> Array:
        """Return the TCAV scores, (count, classes), of `gradients` that are ordered by class."""
        coordinates, class_starts = gradients.coordinates.T, np.cumsum(class_sizes) - class_sizes
        positive_counts = []
        for fits in make_slices(len(self), _MAX_SENSITIVITY_COUNT // coordinates.shape[1]):
            is_positive = multiply_weights(self.weights[fits], coordinates) > 0
            positive_counts.append(np.add.reduceat(is_positive, class_starts, 1, np.int32))
        scores = np.concatenate(positive_counts) / class_sizes
        return np.where(self.degenerate[:, None], np.nan, scores)

    def compute_margins(self, indices: Array) -> Array:
        """Return w·x + intercept, (count, len(indices)), for the rows of `space` at `indices`."""
        products = multiply_weights(self.weights, self.space.get_coordinates(indices).T)
        return products + self.centred_intercepts[:, None]

    def compute_mean_weights(self, unit: bool = False, among: slice = slice(None)) -> Array:
        """Return the mean CAV as weights, (axes,). `unit` and `among` are as in `variance`."""
        scales = safe_divide(1.0, self.norms[among], 0.0) if unit else np.ones(len(self))[among]
        return scales @ self.weights[among] / max(1, np.count_nonzero(scales))
