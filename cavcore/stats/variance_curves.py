"""The variance of CAVs, sensitivities and scores over draws of N examples, and its forecast.

The table `multi_run` compares one large fit with many small ones, for a fixed number of examples.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from scipy.special import ndtri

from cavcore.cav.cavs import Cavs
from cavcore.cav.forecast import forecast_variance
from cavcore.config.options import Variability
from cavcore.stats.class_gradients import ClassGradients
from cavcore.stats.contrast import Contrast, count_fits
from cavcore.stats.records import FitCounts
from cavcore.utils.arrays import Array, compute_nanmean, compute_nanvar, safe_divide
from cavcore.utils.tables import Record
from cavcore.utils.threads import make_slices

# Each forecast is a product with every class example, so many examples get fewer forecasts.
_FORECAST_COUNT_RANGE, _TOTAL_FORECAST_EXAMPLE_COUNT = (3, 10), 5000
_MIN_BORDERLINE_SHARE = 0.05  # of the fits that give an example's sensitivity the rarer sign
_SET_COUNTS = (1, 2, 5, 10, 20, 40)
_MIN_SET_SIZE = 5
_SAMPLES_PER_REPEAT = 4
_PAPER_BUDGET = 2000
_DECIMAL_COUNT = 12  # rounding makes equal scores give a variance of exactly 0


@dataclass(frozen=True)
class CavVariance(Record):
    """The total variance of the CAVs. As in the other records, `_sd` is taken over repeats."""

    table = "cav_variance"
    n_random: int
    vectors: str  # "raw" or "unit"
    variance: float
    variance_sd: float
    predicted: float
    counts: FitCounts


@dataclass(frozen=True)
class SensitivityVariance(Record):
    """The geometric mean, over a class's examples, of the variance of their sensitivity."""

    table = "sensitivity_variance"
    class_names: list[str]
    n_random: int
    variance: Array
    variance_sd: Array
    predicted: Array
    counts: FitCounts


@dataclass(frozen=True)
class ScoreVariance(Record):
    """The mean and the variance of the TCAV scores."""

    table = "score_variance"
    class_names: list[str]
    n_random: int
    tcav: Array
    variance: Array
    variance_sd: Array
    borderline_share: Array
    counts: FitCounts


@dataclass(frozen=True)
class ScaledIntercept(Record):
    """N · exp(intercept) of logistic fits, with the rows centered on the concept's mean."""

    table = "intercept"
    n_random: int
    scaled_intercept: float
    scaled_intercept_sd: float
    counts: FitCounts


@dataclass(frozen=True)
class OptimiserVariance(Record):
    """The part of the unit CAVs' variance that an inexact solver causes on a fixed draw."""

    table = "optimiser"
    n_random: int
    variance: float
    same_draw_variance: float
    share: float
    counts: FitCounts


@dataclass(frozen=True)
class NormalQuantile(Record):
    """A point of the normal Q-Q plot of the CAVs along the difference between two examples."""

    table = "normality"
    n_random: int
    normal: float
    sample: float
    counts: FitCounts


@dataclass(frozen=True)
class CurveFit(Record):
    """The result of `fit_curve`. A quantity of the CAVs alone has the single class name ""."""

    table = "curve_fits"
    class_names: list[str]
    quantity: str
    a: Array
    b: Array
    slope: Array


@dataclass(frozen=True)
class BudgetSplit(Record):
    """The mean score of `sets` CAVs that each use `n_random` examples of the budget."""

    table = "multi_run"
    class_names: list[str]
    budget: int
    sets: int
    n_random: int
    tcav: Array
    variance: Array
    variance_sd: Array
    whole_pool_tcav: Array
    bias: Array
    squared_error: Array
    rows_fitted: int
    class_weight: str
    counts: FitCounts


def _summarize_repeats(values: Array) -> tuple[Array, Array]:
    """Return the mean and the standard deviation along the first axis, ignoring NaN."""
    values = np.asarray(values, float)
    return compute_nanmean(values), np.sqrt(compute_nanvar(values))


def _compute_normal_quantiles(cavs: Cavs, n_random: int) -> list[NormalQuantile]:
    margins = cavs.compute_margins(np.array([cavs.positives[0, 0], cavs.negatives[0, 0]]))
    values, counts = np.sort(margins[:, 0] - margins[:, 1]), count_fits(cavs)
    sample = safe_divide(values - values.mean(), values.std())
    expected = ndtri((np.arange(len(values)) + 0.5) / len(values))
    points = zip(expected.tolist(), sample.tolist(), strict=True)
    return [NormalQuantile(n_random, x, y, counts) for x, y in points]


def _measure_class_variances(
    cavs: Cavs, classes: ClassGradients, n_random: int, draws: int, forecasts: Array
) -> Iterator[Record]:
    """Yield the records by class. `forecasts` (fits, examples) are predicted variances."""
    sensitivities, counts = cavs.sensitivities(classes.gradients), count_fits(cavs)
    shape = (len(cavs) // draws, draws, -1)
    variances = classes.compute_geometric_means(sensitivities.reshape(shape).var(axis=1, ddof=1))
    variance, deviation = _summarize_repeats(variances)
    predicted = classes.compute_geometric_means(forecasts.mean(axis=0))
    yield SensitivityVariance(classes.names, n_random, variance, deviation, predicted, counts)

    is_positive = sensitivities > 0
    scores = np.where(cavs.degenerate[:, None], np.nan, classes.compute_means(is_positive))
    variance, deviation = _summarize_repeats(compute_nanvar(scores.reshape(shape), axis=1))
    shares = safe_divide(is_positive[~cavs.degenerate].sum(axis=0), np.sum(~cavs.degenerate))
    borderline = classes.compute_means(np.minimum(shares, 1 - shares) >= _MIN_BORDERLINE_SHARE)
    borderline = np.where(cavs.degenerate.all(), np.nan, borderline)
    tcav = compute_nanmean(scores)
    yield ScoreVariance(classes.names, n_random, tcav, variance, deviation, borderline, counts)


def _measure_variances(
    cavs: Cavs, contrast: Contrast, classes: ClassGradients, n_random: int, draws: int
) -> Iterator[Record]:
    """Yield the records of one `n_random`. Each `draws` consecutive CAVs are one repeat."""
    counts, gradients = count_fits(cavs), classes.gradients.coordinates
    forecast_count = _TOTAL_FORECAST_EXAMPLE_COUNT // max(1, len(gradients))
    forecast_count = min(np.clip(forecast_count, *_FORECAST_COUNT_RANGE), len(cavs))
    forecast = forecast_variance(cavs, range(forecast_count), gradients)
    for kind, forecasts in (("raw", forecast.raw), ("unit", forecast.unit)):
        variances = [cavs.variance(kind == "unit", part) for part in make_slices(len(cavs), draws)]
        variance, deviation = map(float, _summarize_repeats(np.array(variances)))
        predicted = float(compute_nanmean(forecasts))
        yield CavVariance(n_random, kind, variance, deviation, predicted, counts)
    if classes:
        yield from _measure_class_variances(cavs, classes, n_random, draws, forecast.sensitivities)
    if contrast.fit_config.method_name == "logistic":
        intercepts = cavs.compute_margins(contrast.concept).mean(axis=1)
        mean, deviation = map(float, _summarize_repeats(n_random * np.exp(intercepts)))
        yield ScaledIntercept(n_random, mean, deviation, counts)
    if not contrast.fit_config.method.is_exact:
        refits = contrast.fit(np.tile(cavs.negatives[0], (len(cavs), 1)))
        total, same_draw = cavs.variance(unit=True), refits.variance(unit=True)
        share = float(safe_divide(same_draw, total))
        yield OptimiserVariance(n_random, total, same_draw, share, counts)


def _fit_line(x: Array, y: Array) -> tuple[Array, Array]:
    """Return the least-squares slope and intercept for each column of `y`, ignoring NaN."""
    x = x + 0 * y  # NaN where y is
    x_mean, y_mean = compute_nanmean(x), compute_nanmean(y)
    slope = safe_divide(np.nansum((x - x_mean) * (y - y_mean), 0), np.nansum((x - x_mean) ** 2, 0))
    return slope, y_mean - slope * x_mean


def fit_curve(sizes: Array, variances: Array) -> tuple[Array, Array, Array]:
    """Fit a/N + b with a, b ≥ 0 to each column of `variances` (sizes, curves), by least squares.

    Return a, b, and the slope of the log variance on log N.
    """
    sizes = sizes[:, None]
    a, b = _fit_line(1 / sizes, variances)
    # Variances are not negative, so at most one bound is active.
    squared_norms = np.nansum(sizes**-2.0 + 0 * variances, 0)
    a_without_b = safe_divide(np.nansum(variances / sizes, 0), squared_norms)
    slope, _ = _fit_line(np.log(sizes), np.log(np.where(variances > 0, variances, np.nan)))
    bounded_a = np.where(b < 0, a_without_b, np.maximum(a, 0))
    bounded_b = np.where(a < 0, compute_nanmean(variances), np.maximum(b, 0))
    return bounded_a, bounded_b, slope


def _compare_budget_splits(
    contrast: Contrast, classes: ClassGradients, budget: int | None, repeats: int
) -> Iterator[BudgetSplit]:
    """Yield a record for each number of sets.

    The default `budget` is the paper's, but at most a quarter of the pool, so that repeats differ.
    """
    contrast, random = contrast.balance_if_degenerate(None), contrast.random
    budget = min(budget or min(_PAPER_BUDGET, max(1, len(random) // 4)), len(random))
    sample_count = repeats * _SAMPLES_PER_REPEAT
    reference = classes.compute_scores(contrast.fit(random[None]))[0]
    for set_count in _SET_COUNTS:
        set_size = budget // set_count
        if set_count > 1 and set_size < _MIN_SET_SIZE:
            break
        rng, shape = contrast.make_rng("multi-run", set_count), (set_count, set_size)
        samples = [rng.choice(random, shape, replace=False) for _ in range(sample_count)]
        cavs = contrast.fit(np.concatenate(samples))
        fit_scores = classes.compute_scores(cavs).reshape(sample_count, set_count, -1)
        scores = compute_nanmean(fit_scores, axis=1)
        variance = compute_nanvar(scores.round(_DECIMAL_COUNT))
        errors = np.round(scores - reference, _DECIMAL_COUNT)
        yield BudgetSplit(
            class_names=classes.names,
            budget=budget,
            sets=set_count,
            n_random=set_size,
            tcav=compute_nanmean(scores),
            variance=variance,
            variance_sd=variance * np.sqrt(2 / max(1, np.sum(~np.isnan(scores[:, 0])) - 1)),
            whole_pool_tcav=reference,
            bias=compute_nanmean(errors),
            squared_error=compute_nanmean(errors**2),
            rows_fitted=set_count * (set_size + len(contrast.concept)),
            class_weight=contrast.fit_config.class_weight,
            counts=count_fits(cavs),
        )


def measure_variability(
    contrast: Contrast, classes: ClassGradients, grid: Variability
) -> Iterator[Record]:
    """Yield the records of each `grid.n_random`, then the curve fits and the budget splits."""
    sizes = grid.n_random
    cav_curves: dict[str, list[float]] = {}
    class_curves: dict[str, list[Array]] = {}
    for n_random in sizes:
        cavs = contrast.fit_draws(n_random, grid.draws * grid.repeats, "variability")
        for record in _measure_variances(cavs, contrast, classes, n_random, grid.draws):
            yield record
            if isinstance(record, CavVariance):
                quantity = f"{record.vectors}_{record.table}"
                cav_curves.setdefault(quantity, []).append(record.variance)
            elif isinstance(record, SensitivityVariance | ScoreVariance):
                class_curves.setdefault(record.table, []).append(record.variance)
        if n_random in (min(sizes), max(sizes)):
            yield from _compute_normal_quantiles(cavs, n_random)
    for quantity, curve in cav_curves.items():
        yield CurveFit([""], quantity, *fit_curve(np.array(sizes), np.array(curve)[:, None]))
    for quantity, curves in class_curves.items():
        yield CurveFit(classes.names, quantity, *fit_curve(np.array(sizes), np.array(curves)))
    if classes:
        yield from _compare_budget_splits(contrast, classes, grid.budget, grid.repeats)
