"""The analyses of a study, as functions of the activation and gradient arrays of one layer."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field, fields
from typing import TYPE_CHECKING, Any

from numpy.typing import ArrayLike

from cavcore.analyses.base import Scope
from cavcore.analyses.effects.measurement import Measurement
from cavcore.analyses.effects.records import RelativeStepEffect, StepEffect
from cavcore.analyses.relative import Relative
from cavcore.analyses.score_tables import ObservedScores, build_scores
from cavcore.analyses.scores import ScoreAnalysis, Scores
from cavcore.analyses.variability import VariabilityCurves
from cavcore.concepts.layer import LayerRows
from cavcore.concepts.reduced_layer import ReducedLayer
from cavcore.concepts.sampling_units import SamplingUnits
from cavcore.config.inputs import Role
from cavcore.config.options import FitSettings, Options, Precision
from cavcore.extraction.metadata import SetMetadata, SetRows
from cavcore.io.tables import to_dataframe
from cavcore.linalg.stack import flatten_examples
from cavcore.stats.direction_plan import compute_direction_plan
from cavcore.stats.score_estimate import SOURCES, Uncertainty
from cavcore.stats.verdicts import add_test_results
from cavcore.utils.errors import InputError
from cavcore.utils.tables import PartialResult

if TYPE_CHECKING:
    import pandas as pd

_DEFAULTS = Options()
_DEFAULT_METHOD = _DEFAULTS.cav.methods[0]
_ERROR_HEADING = "An argument is not valid"
_CENTERING_ROW_COUNT = 16


@dataclass(frozen=True)
class Significance:
    """A concept's TCAV score and first-order effect for one class, with their tests.

    The attributes are the columns of the same names in `scores.csv` and `effects.csv`.

    Attributes
    ----------
    effect, effect_low, effect_high : float
        The inner product of the mean gradient with the concept's mean difference, and its 95%
        confidence interval.
    tcav, tcav_low, tcav_high : float
        The mean TCAV score over the runs, and its 95% confidence interval. They are NaN if every
        fit is degenerate.
    alignment : float
        The mean cosine between the CAVs and the gradients.
    p_value : float
        The two-sided p-value of `effect`, without a correction for multiple tests.
    direction : int
        The sign of `effect`.
    random_p : float
        The p-value of the permutation test, which ranks `alignment` among those of random
        examples. It is NaN if most fits are degenerate.
    t_test_p : float
        The p-value of the classic t-test against random CAVs, for comparison only.
    auc : float
        The cross-validated area under the ROC curve of the CAVs.
    fits, degenerate_fits, uncertified_fits : int
        The number of CAVs, of those that are zero, and of those not certified as optimal.
    degenerate_random_share : float
        The share of the random-against-random CAVs that are zero.
    """

    effect: float
    effect_low: float
    effect_high: float
    tcav: float
    tcav_low: float
    tcav_high: float
    alignment: float
    p_value: float
    direction: int
    random_p: float
    t_test_p: float
    auc: float
    fits: int
    degenerate_fits: int
    uncertified_fits: int
    degenerate_random_share: float
    uncertainty: Uncertainty = field(repr=False)

    @property
    def shares(self) -> dict[str, float]:
        """Each source's share of the variance of `tcav`.

        The keys are "runs", "pool_examples", "concept_examples" and "class_examples".
        """
        return dict(zip(SOURCES, self.uncertainty.shares[0].tolist(), strict=True))

    def plan(self, margin: float = _DEFAULTS.precision.margin) -> dict[str, Any]:
        """Return the numbers of runs and examples that narrow the interval of `tcav`.

        Parameters
        ----------
        margin : float, default=0.05
            The target half-width of the interval, from 0.001 to below 1.

        Returns
        -------
        dict
            "advice" names the next step. "runs_needed", "pool_examples_needed",
            "concept_examples_needed" and "class_examples_needed" are total counts. They are NaN if
            there is no score, or if `auc` shows that the layer does not encode the concept.

        Raises
        ------
        InputError
            If `margin` is out of range.
        """
        margin = Precision.from_values({"margin": margin}, _ERROR_HEADING).margin
        plan = self.uncertainty.plan_counts(margin, 1.0 if math.isnan(self.auc) else self.auc)
        return {name: values.item() for name, values in vars(plan).items()}


def _make_options(
    method: str, penalty: float | None, seed: int, cav: Mapping[str, Any], **sections: Any
) -> Options:
    """Validate the arguments of a call as the config keys that they correspond to."""
    cav = {**cav, "methods": [method], "penalty": None if penalty is None else {method: penalty}}
    return Options.from_values({"seed": seed, "cav": cav, **sections}, _ERROR_HEADING)


def _make_sets(
    concepts: Mapping[str, ArrayLike], pool: ArrayLike, gradients: ArrayLike | None
) -> list[SetRows]:
    inputs: list[tuple[Role, str, ArrayLike]] = [("concept", *item) for item in concepts.items()]
    inputs.append(("random", "random", pool))
    if gradients is not None:
        inputs.append(("class", "gradients", gradients))
    sets, shape = [], None
    for role, name, values in inputs:
        rows, example_shape = flatten_examples("pool" if role == "random" else name, values, shape)
        shape = shape or example_shape
        sets.append((SetMetadata(role=role, name=name, examples=len(rows), shape=shape), rows))
    return sets


def _compute_significances(
    analysis_class: type[ScoreAnalysis],
    options: Options,
    concepts: Mapping[str, ArrayLike],
    pool: ArrayLike,
    gradients: ArrayLike | None,
) -> dict[str | None, Significance]:
    if gradients is None:
        raise InputError("gradients is None. Give the class's gradients, as from Tcav.gradients.")
    sets = _make_sets(concepts, pool, gradients)
    units = SamplingUnits([sets])
    layer = ReducedLayer.from_sets(sets, units=units)
    scope = Scope(concepts=layer.concepts, classes=layer.classes.names)
    analysis = analysis_class.from_options(options, scope)
    effects = Measurement(options.effects, scope.classes, [LayerRows(sets)], units).compute_result()
    result = PartialResult.from_parts([effects, analysis.compute_shard(layer)])
    steps = result.get_records(RelativeStepEffect if analysis.is_relative else StepEffect)
    tests = {step.concept: test for step, test in add_test_results(steps, analysis.level)}
    scores = PartialResult(build_scores(result, analysis.level, analysis.is_relative))
    (columns, rows), significances = scores.build_table(analysis.tables[0], {}), {}
    for row, observed in zip(rows, result.get_records(ObservedScores), strict=True):
        values = vars(tests[observed.concept]) | dict(zip(columns, row, strict=True))
        values["uncertainty"] = observed.uncertainty
        attributes = (values[attribute.name] for attribute in fields(Significance))
        significances[observed.concept] = Significance(*attributes)
    return significances


def significance(
    concept: ArrayLike,
    pool: ArrayLike,
    gradients: ArrayLike,
    method: str = _DEFAULT_METHOD,
    n_random: int = _DEFAULTS.cav.n_random,
    runs: int = _DEFAULTS.cav.runs,
    permutations: int | str = _DEFAULTS.significance.permutations,
    seed: int = _DEFAULTS.seed,
    penalty: float | None = None,
    class_weight: str | None = None,
) -> Significance:
    """Estimate and test a concept's mean TCAV score and first-order effect for one class.

    Parameters
    ----------
    concept : array-like of shape (concept examples, ...)
        The activations of the concept's examples. All arrays may be tensors, and must have the same
        shape after their first axis.
    pool : array-like of shape (pool examples, ...)
        The activations of the random examples.
    gradients : array-like of shape (class examples, ...)
        The gradients of the class's output with respect to the activations.
    method : {"logistic", "hinge", "dom", "sgd"}, default="logistic"
        The CAV method.
    n_random : int, optional
        The number of random examples that each CAV is fitted against. The default is that of the
        config key `cav.n_random`.
    runs : int, optional
        The number of CAVs to average over. The default is that of `cav.runs`.
    permutations : int or "auto", default="auto"
        The number of random sets in the permutation test. "auto" is 99.
    seed : int, default=0
        The seed of all random draws.
    penalty : float, optional
        The regularization strength. The default depends on `method`.
    class_weight : {"auto", "balanced", "none"}, optional
        The weighting of the two classes in a fit. The default, "auto", balances them only where the
        hinge loss would otherwise give zero CAVs.

    Returns
    -------
    Significance
        The score, the effect, their intervals and their tests.

    Raises
    ------
    InputError
        If an argument is out of range, the shapes differ, an array has values that are not finite,
        or every example of `pool` equals one of `concept`.

    Examples
    --------
    >>> import numpy as np, cavcore
    >>> concept, pool, gradients = np.random.default_rng(0).normal(size=(3, 200, 8))
    >>> result = cavcore.significance(concept + 1, pool, gradients + 1)
    >>> result.direction, result.p_value < 0.05
    (1, True)
    """
    cav = {"n_random": n_random, "runs": runs, "class_weight": class_weight}
    options = _make_options(method, penalty, seed, cav, significance={"permutations": permutations})
    return _compute_significances(Scores, options, {"concept": concept}, pool, gradients)["concept"]


def relative_significance(
    concepts: Mapping[str, ArrayLike],
    gradients: ArrayLike,
    method: str = _DEFAULT_METHOD,
    n_random: int = _DEFAULTS.cav.n_random,
    runs: int = _DEFAULTS.cav.runs,
    permutations: int | str = _DEFAULTS.significance.permutations,
    seed: int = _DEFAULTS.seed,
    penalty: float | None = None,
    class_weight: str | None = None,
) -> dict[str, Significance]:
    """Run `significance` for each concept, with the other concepts in place of the pool.

    Parameters
    ----------
    concepts : mapping of str to array-like of shape (examples, ...)
        The activations of at least two concepts, by name.
    gradients : array-like of shape (class examples, ...)
        The gradients of the class's output with respect to the activations.
    method, n_random, runs, permutations, seed, penalty, class_weight
        As for `significance`.

    Returns
    -------
    dict of str to Significance
        The result of each concept, in the order of `concepts`.

    Raises
    ------
    InputError
        If there are fewer than two concepts, if the other concepts contain only the examples of
        one concept, or for the reasons given for `significance`.

    Examples
    --------
    >>> import numpy as np, cavcore
    >>> striped, dotted, gradients = np.random.default_rng(0).normal(size=(3, 100, 8))
    >>> concepts = {"striped": striped + 1, "dotted": dotted}
    >>> cavcore.relative_significance(concepts, gradients + 1)["dotted"].direction
    -1
    """
    if not isinstance(concepts, Mapping) or len(concepts) < 2:
        raise InputError("Relative CAVs need `concepts` to be a dict of at least two concepts.")
    cav = {"n_random": n_random, "runs": runs, "class_weight": class_weight}
    options = _make_options(method, penalty, seed, cav, significance={"permutations": permutations})
    by_name = {str(name): rows for name, rows in concepts.items()}
    # No fit uses the pool here, but a layer is centered on it, so a few examples replace it.
    pool = flatten_examples(min(by_name), by_name[min(by_name)])[0][:_CENTERING_ROW_COUNT]
    results = _compute_significances(Relative, options, by_name, pool, gradients)
    if missing := [name for name in by_name if name not in results]:
        raise InputError(
            f"The other concepts have no examples besides those of {missing[0]!r}. Give "
            "`concepts` with different examples."
        )
    return {name: results[str(name)] for name in concepts}


def variability(
    concept: ArrayLike,
    pool: ArrayLike,
    gradients: ArrayLike | None = None,
    method: str = _DEFAULT_METHOD,
    n_random: int | Sequence[int] = tuple(_DEFAULTS.variability.n_random),
    draws: int = _DEFAULTS.variability.draws,
    repeats: int = _DEFAULTS.variability.repeats,
    budget: int | None = None,
    seed: int = _DEFAULTS.seed,
    penalty: float | None = None,
    class_weight: str | None = None,
) -> "dict[str, pd.DataFrame]":
    """Measure how CAVs, sensitivities and TCAV scores vary over draws of random examples.

    Parameters
    ----------
    concept, pool : array-like of shape (examples, ...)
        The activations of the concept's examples, and those of the random examples.
    gradients : array-like of shape (class examples, ...), optional
        The gradients of a class's output. Without them, only the CAVs are measured.
    method, seed, penalty, class_weight
        As for `significance`.
    n_random : int or sequence of int, optional
        The numbers of random examples per CAV at which to measure. The default is that of the
        config key `variability.n_random`.
    draws : int, optional
        The number of CAVs behind each variance. The default is that of `variability.draws`.
    repeats : int, optional
        How often each variance is measured. The default is that of `variability.repeats`.
    budget : int, optional
        The total number of random examples that the table "multi_run" splits over several CAVs.
        The default is 2000, but at most a quarter of the pool.

    Returns
    -------
    dict of str to pandas.DataFrame
        The non-empty tables of a study's analysis `variability`, such as "cav_variance" and
        "curve_fits", without the columns layer, concept, class and method.

    Raises
    ------
    InputError
        For the reasons given for `significance`.

    Examples
    --------
    >>> import numpy as np, cavcore
    >>> concept, pool = np.random.default_rng(0).normal(size=(2, 200, 8))
    >>> tables = cavcore.variability(concept + 1, pool, n_random=[10, 50])
    >>> tables["cav_variance"].n_random.tolist()
    [10, 10, 50, 50]
    """
    grid = {"n_random": n_random, "draws": draws, "repeats": repeats, "budget": budget}
    options = _make_options(method, penalty, seed, {"class_weight": class_weight}, variability=grid)
    layer = ReducedLayer.from_sets(_make_sets({"concept": concept}, pool, gradients))
    scope = Scope(concepts=layer.concepts, classes=layer.classes.names)
    analysis = VariabilityCurves.from_options(options, scope)
    tables = analysis.build_tables({"": [analysis.compute_shard(layer)]}, scope)
    labels = ["layer", "concept", "class", "method"]
    frames = {name: to_dataframe(table) for name, table in tables.items()}
    return {
        name: frame.drop(columns=labels, errors="ignore")
        for name, frame in frames.items()
        if len(frame)
    }


def plan_direction(
    concept: ArrayLike,
    pool: ArrayLike,
    cosine: float = _DEFAULTS.precision.cosine,
    method: str = _DEFAULT_METHOD,
    n_random: int = _DEFAULTS.cav.n_random,
    seed: int = _DEFAULTS.seed,
    penalty: float | None = None,
    class_weight: str | None = None,
) -> dict[str, Any]:
    """Return the `n_random` and runs at which `Cavs.mean_direction` is reproducible across seeds.

    Parameters
    ----------
    concept, pool : array-like of shape (examples, ...)
        The activations of the concept's examples, and those of the random examples.
    cosine : float, default=0.95
        The target for the expected cosine between the directions of two seeds, between 0 and 1.
    method, seed, penalty, class_weight
        As for `significance`.
    n_random : int, optional
        The number of random examples per CAV at which the search starts. The default is that of the
        config key `cav.n_random`.

    Returns
    -------
    dict
        "cosine_now" is the cosine between two single CAVs at `n_random`, and "cosine_wanted" is
        `cosine`. "n_random_needed" and "runs_needed" reach it. "cosine_across_examples" is the
        cosine between two samples of the concept, and "concept_examples_needed" is the example
        count at which that reaches `cosine`. A value that cannot be estimated is NaN.

    Raises
    ------
    InputError
        For the reasons given for `significance`.

    Examples
    --------
    >>> import numpy as np, cavcore
    >>> concept, pool = np.random.default_rng(0).normal(size=(2, 200, 8))
    >>> cavcore.plan_direction(concept + 1, pool, cosine=0.9)["runs_needed"]
    1
    """
    cav = {"n_random": n_random, "class_weight": class_weight}
    options = _make_options(method, penalty, seed, cav, precision={"cosine": cosine})
    layer = ReducedLayer.from_sets(_make_sets({"concept": concept}, pool, None))
    settings = FitSettings.from_config(options)
    contrast = layer.make_contrast("concept", settings.methods[0], settings)
    plan = compute_direction_plan(contrast, options.precision.cosine)
    return {name: value for name, value in asdict(plan).items() if name not in plan.labels}
