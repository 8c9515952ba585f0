"""Time to fit CAVs, compared with scikit-learn."""

import statistics
import warnings
from collections.abc import Callable, Iterator
from functools import partial
from itertools import product
from pathlib import Path
from typing import NamedTuple

import numpy as np
from scipy.linalg import cholesky
from sklearn.base import BaseEstimator
from sklearn.linear_model import LogisticRegression, SGDClassifier
from sklearn.svm import SVC, LinearSVC
from threadpoolctl import threadpool_limits

import cavcore
import data
from cavcore.linalg.spaces import GramSpace
from cavcore.linalg.stack import RowBlock, RowStack
from cavcore.utils.arrays import Array
from cavcore.utils.threads import get_thread_count
from data import make_synthetic_layer
from harness import format_duration, format_table, time_call

METHODS = ("logistic", "hinge")
_HINGE_PENALTY = 0.01  # cavcore's default


class Case(NamedTuple):
    """A batch of fits. Each row of `draws` has the pool indices of one fit's negatives."""

    name: str
    concept: Array
    layer: data.Layer
    draws: Array

    @property
    def row_count(self) -> int:
        """The number of rows in one fit."""
        return len(self.concept) + self.draws.shape[1]

    def fit_cavs(self, method: str) -> cavcore.Cavs:
        """Fit one CAV for each draw."""
        return cavcore.fit_cavs(self.concept, self.layer.pool, self.draws, method)

    def warm_up(self, method: str) -> cavcore.Cavs:
        """Fit once, so that timings exclude compilation, and assert that all fits converge."""
        cavs = self.fit_cavs(method)
        assert cavs.converged.all()
        return cavs

    def build_features(self, draw: Array) -> Array:
        """Return the feature matrix of one fit, with the concept's rows first."""
        return np.concatenate([self.concept, self.layer.pool[draw]])


class _Baseline(NamedTuple):
    solver: str
    seconds_per_fit: float


def _make_case(
    name: str, layer: data.Layer, concept: str, concept_size: int, n_random: int, fit_count: int
) -> Case:
    draws = cavcore.draw_random_sets(len(layer.pool), n_random, fit_count)
    return Case(name, layer.concepts[concept][:concept_size], layer, draws)


def _make_shape_cases(image_directory: Path) -> Iterator[Case]:
    yield _make_case("wide", data.load_resnet_layer(image_directory), "striped", 120, 200, 3000)
    middle_layer = make_synthetic_layer(1000, 25_000)
    yield _make_case("middle", middle_layer, "concept", 50, 300, 2000)
    yield _make_case("narrow", data.load_adult_layer(), "female", 50, 300, 5000)
    yield _make_case("large N", middle_layer, "concept", 50, 10_000, 50)


def _make_study_cases() -> Iterator[Case]:
    yield _make_case("study, d = 32", data.load_adult_layer(), "female", 200, 50, 5000)
    for width, pool_size in ((768, 1000), (2048, 1000), (768, 25_000)):
        name = f"study, d = {width:,}, pool of {pool_size:,}"
        yield _make_case(
            name, make_synthetic_layer(width, pool_size, 200), "concept", 200, 50, 2000
        )


def _make_estimators(method: str, row_count: int, width: int) -> dict[str, BaseEstimator]:
    """Return scikit-learn's estimators for the objective of `method`, by the name of the solver."""
    if method == "logistic":
        solvers = ["lbfgs", "liblinear", "newton-cg"]
        if width <= 1000:
            solvers += ["newton-cholesky", "sag"]
        return {solver: LogisticRegression(solver=solver) for solver in solvers}
    cost = 1 / (_HINGE_PENALTY * row_count)
    return {
        "SGDClassifier": SGDClassifier(alpha=_HINGE_PENALTY, random_state=0),
        "LinearSVC": LinearSVC(loss="hinge", C=cost, random_state=0),
        "SVC": SVC(kernel="linear", C=cost),
    }


def _time_fastest_estimator(
    case: Case, estimators: dict[str, BaseEstimator], build_features: Callable[[Array], Array]
) -> _Baseline:
    """Return the fastest of `estimators` on one thread. `build_features` is not timed."""
    labels = np.arange(case.row_count) < len(case.concept)

    def time_solver(solver: str, draw_count: int) -> float:
        return statistics.median(
            time_call(partial(estimators[solver].fit, build_features(draw), labels), 1)
            for draw in case.draws[:draw_count]
        )

    with threadpool_limits(1), warnings.catch_warnings(action="ignore"):
        # One fit eliminates the slow solvers. The others are timed for about 2 seconds each.
        first_times = {solver: time_solver(solver, 1) for solver in estimators}
        best_time = min(first_times.values())
        draw_count = int(np.clip(2 / best_time, 3, 100))
        baselines = [
            _Baseline(solver, time_solver(solver, draw_count))
            for solver, seconds in first_times.items()
            if seconds < 2 * best_time + 0.02
        ]
    return min(baselines, key=lambda baseline: baseline.seconds_per_fit)


def _format_row(case: Case, method: str, seconds: float, baseline: _Baseline) -> list[str]:
    baseline_seconds = baseline.seconds_per_fit * len(case.draws) / get_thread_count()
    speedup = baseline_seconds / seconds
    return [
        case.name,
        method,
        format_duration(seconds),
        f"{format_duration(baseline_seconds)} ({baseline.solver})",
        f"**{speedup:,.0f}x**" if speedup >= 100 else f"**{speedup:.1f}x**",
    ]


def _compare_on_features(case: Case, method: str) -> list[str]:
    case.warm_up(method)
    seconds = time_call(partial(case.fit_cavs, method), 5)
    estimators = _make_estimators(method, case.row_count, case.concept.shape[1])
    baseline = _time_fastest_estimator(case, estimators, case.build_features)
    return _format_row(case, method, seconds, baseline)


def _compare_on_gram(case: Case, method: str) -> list[str]:
    """Compare from a precomputed Gram matrix, whose Cholesky factor is the logistic's features."""
    cavs = case.warm_up(method)
    concept_indices = cavs.positives[0]

    def build_features(draw: Array) -> Array:
        gram = cavs.space.compute_gram_block(np.concatenate([concept_indices, draw]))
        if method == "hinge":
            return gram
        return cholesky(gram + 1e-5 * gram.max() * np.eye(case.row_count), lower=True)

    if method == "hinge":
        estimators = {"SVC": SVC(kernel="precomputed", C=1 / (_HINGE_PENALTY * case.row_count))}
    else:
        estimators = _make_estimators(method, case.row_count, case.row_count)
    seconds = time_call(
        partial(cavcore.Cavs, cavs.space, concept_indices, cavs.negatives, cavs.fit_config)
    )
    # `cavs.negatives` has the draws as indices of the Gram matrix, which omits unused pool rows.
    case = case._replace(name="wide, given the Gram matrix", draws=cavs.negatives)
    baseline = _time_fastest_estimator(case, estimators, build_features)
    return _format_row(case, method, seconds, baseline)


def benchmark_fits(image_directory: Path) -> str:
    """Time logistic and hinge fits in cavcore and in scikit-learn's fastest solver."""
    cases = [*_make_shape_cases(image_directory), *_make_study_cases()]
    rows = [_compare_on_features(case, method) for case, method in product(cases, METHODS)]
    rows += [_compare_on_gram(cases[0], method) for method in METHODS]
    return format_table(["case", "method", "cavcore", "scikit-learn", "speedup"], rows)


def _time_mean_difference(case: Case) -> list[str]:
    case.warm_up("dom")
    durations = [
        time_call(lambda: case.layer.pool.mean(axis=0, dtype=np.float64)),
        time_call(lambda: case.fit_cavs("dom")),
        time_call(lambda: case.fit_cavs("dom").tcav(case.layer.gradients)),
    ]
    return [case.name, f"{len(case.draws):,}", *map(format_duration, durations)]


def benchmark_dom(image_directory: Path) -> str:
    """Time mean difference CAVs, compared with one pass over the pool."""
    rows = [_time_mean_difference(case) for case in _make_shape_cases(image_directory)]
    return format_table(
        ["case", "fits", "mean of the pool", "fitting", "fitting and scoring"], rows
    )


def benchmark_gram(image_directory: Path) -> str:
    """Compare the throughput of the Gram matrix with BLAS. A symmetric product has R²·d flops."""
    sets = data.extract_stored_rows(data.make_image_config(image_directory), "layer3")
    stack = RowStack([RowBlock(name, sets[name]) for name in ("random", *data.TEXTURES)])
    seconds = time_call(lambda: GramSpace(stack).compute_gram(), 5)
    gflops = stack.row_count**2 * stack.width / seconds / 1e9
    rows = [[f"cavcore, {stack.row_count:,} rows from HDF5 with checksums", f"{gflops:.0f}", ""]]
    block = np.random.default_rng(0).random((stack.row_count, 8192), np.float32)
    # NumPy uses the symmetric product only if both operands are the same array.
    for kind, flop_factor, other in (("symmetric", 1, block), ("general", 2, block.copy())):
        seconds = time_call(partial(np.matmul, block, other.T), 15)
        blas_gflops = flop_factor * block.size * len(block) / seconds / 1e9
        cells = f"{blas_gflops:.0f}", f"{gflops / blas_gflops:.0%}"
        rows.append([f"BLAS {kind} product, in memory", *cells])
    return format_table(["product", "GFLOP/s", "cavcore's relative throughput"], rows)


def benchmark_threads(_image_directory: Path | None = None) -> str:
    """Measure the speedup from threads. The layers are synthetic, so no data are needed."""
    thread_counts = [count for count in (1, 2, 4, 8, 16) if count <= get_thread_count()]
    scale, middle_layer = min(thread_counts[-1], 8), make_synthetic_layer(1000, 25_000)
    wide_layer = make_synthetic_layer(200_704, 1000, 120, 1)
    cases = [
        _make_case("wide", wide_layer, "concept", 120, 200, 1500 * scale),
        _make_case("middle", middle_layer, "concept", 50, 300, 500 * scale),
        _make_case("narrow", make_synthetic_layer(32, 48_842), "concept", 50, 300, 5000 * scale),
        _make_case("large N", middle_layer, "concept", 50, 10_000, 12 * scale),
    ]
    rows = []
    for case, method in product(cases, METHODS):
        case.warm_up(method)
        durations = []
        for thread_count in thread_counts:
            cavcore.set_threads(thread_count)
            repeat_count = 3 if thread_count == thread_counts[-1] or scale < 4 else 1
            durations.append(time_call(partial(case.fit_cavs, method), repeat_count))
        serial, *parallel = durations
        speedups = (f"{serial / seconds:.2f}x" for seconds in parallel)
        rows.append([case.name, method, f"{len(case.draws):,}", format_duration(serial), *speedups])
    cavcore.set_threads(None)
    headers = (f"{count} threads" for count in thread_counts[1:])
    return format_table(["case", "method", "fits", "1 thread", *headers], rows)
