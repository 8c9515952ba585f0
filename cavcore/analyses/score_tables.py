"""The records of the analyses of TCAV scores, and how those of all layers become their tables."""

import math
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from cavcore.analyses.effects.records import RelativeStepEffect, StepEffect
from cavcore.stats.score_estimate import CountPlan, MeanScore, ScoreDiagnostics, Uncertainty
from cavcore.stats.verdicts import add_test_results, compute_permutation_p_value
from cavcore.utils.arrays import Array
from cavcore.utils.tables import PartialResult, Record
from cavcore.utils.threads import make_slices


@dataclass(frozen=True)
class ObservedScores(Record):
    """A concept's scores before they are tested."""

    table = "observed_scores"
    class_names: list[str]
    mean: MeanScore
    uncertainty: Uncertainty
    diagnostics: ScoreDiagnostics
    class_weight: str
    null_key: str
    statistics: Array  # (classes,) for the permutation test; empty if the test is not valid


@dataclass(frozen=True)
class NullStatistics(Record):
    """A batch of permutations of the null distribution with `null_key`."""

    table = "null_statistics"
    null_key: str
    first_permutation: int
    statistics: Array  # (permutations, classes)


@dataclass(frozen=True)
class SetDescription(Record):
    """An example set. The fields are described in `SetMetadata`."""

    table = "examples"
    role: str
    name: str
    examples: int
    available: int | None
    cut: int
    index: int | None
    label: str
    predicted_share: float | None
    model_accuracy: float | None


@dataclass(frozen=True)
class LayerDescription(Record):
    """A layer, and the gradients of one class at it."""

    table = "layers"
    class_name: str
    pooling: str
    shape: str
    width: int
    constant_gradient: bool
    zero_gradients: int


@dataclass(frozen=True)
class Score(Record):
    """A concept's scores, with the tests of its effects and the permutation test."""

    table = "scores"
    class_names: list[str]
    mean: MeanScore
    p_value: Array
    p_adjusted: Array
    significant: Array
    direction: Array
    effect: Array
    random_p: Array
    diagnostics: ScoreDiagnostics
    permutations: int
    class_weight: str


class RelativeScore(Score):
    """The scores against the other concepts."""

    table = "relative_scores"


@dataclass(frozen=True)
class SourceShares:
    """The share of the scores' variance that each of `SOURCES` adds."""

    runs_share: Array
    pool_examples_share: Array
    concept_examples_share: Array
    class_examples_share: Array


@dataclass(frozen=True)
class SourceCounts:
    """The current count of each of `SOURCES`."""

    runs: Array
    pool_examples: Array
    concept_examples: Array
    class_examples: Array


@dataclass(frozen=True)
class ScorePrecision(Record):
    """The margin of a concept's scores, each source's share and count, and the counts needed."""

    table = "uncertainty"
    class_names: list[str]
    margin: Array
    margin_wanted: float
    shares: SourceShares
    counts: SourceCounts
    plan: CountPlan


def build_scores(result: PartialResult, level: float | None, is_relative: bool) -> Iterator[Score]:
    """Yield a tested record for each `ObservedScores` in `result`, in their order."""
    null_batches = defaultdict(list)
    for batch in sorted(result.get_records(NullStatistics), key=lambda b: b.first_permutation):
        key = batch.model, batch.layer, batch.method, batch.null_key
        null_batches[key].append(batch.statistics)
    steps = result.get_records(RelativeStepEffect if is_relative else StepEffect)
    test_by_key = {
        (step.model, step.layer, step.concept, step.class_name): test
        for step, test in add_test_results(steps, level)
    }
    for observed in result.get_records(ObservedScores):
        model, layer = observed.model, observed.layer
        null = np.concatenate(null_batches[model, layer, observed.method, observed.null_key])
        tests = [test_by_key[model, layer, observed.concept, name] for name in observed.class_names]
        effects, random_p = np.array([test.effect for test in tests]), np.full(len(tests), np.nan)
        if observed.statistics.size:
            random_p = compute_permutation_p_value(observed.statistics, null)
        yield (RelativeScore if is_relative else Score)(
            **observed.labels,
            class_names=observed.class_names,
            mean=observed.mean,
            p_value=np.array([test.p_value for test in tests]),
            p_adjusted=np.array([test.p_adjusted for test in tests]),
            significant=np.array([test.verdict in ("raises", "lowers") for test in tests]),
            direction=np.sign(effects).astype(int),
            effect=effects,
            random_p=random_p,
            diagnostics=observed.diagnostics,
            permutations=len(null),
            class_weight=observed.class_weight,
        )


def _plan_precision(records: list[ObservedScores], margin: float) -> Iterator[ScorePrecision]:
    """Plan for all records at once, which is much faster than for each in turn."""
    if not records:
        return
    best_aucs: dict[tuple[str | None, str | None], float] = defaultdict(float)
    for record in records:
        # An AUC that could not be measured does not rule out a plan.
        auc = 1.0 if math.isnan(record.diagnostics.auc) else record.diagnostics.auc
        best_aucs[record.model, record.concept] = max(auc, best_aucs[record.model, record.concept])
    class_count = len(records[0].class_names)
    aucs = np.repeat([best_aucs[record.model, record.concept] for record in records], class_count)
    uncertainty = Uncertainty.from_parts([record.uncertainty for record in records])
    margins, shares = uncertainty.margin, uncertainty.shares
    plan = uncertainty.plan_counts(margin, aucs)
    for record, rows in zip(records, make_slices(len(aucs), class_count), strict=True):
        yield ScorePrecision(
            **record.labels,
            class_names=record.class_names,
            margin=margins[rows],
            margin_wanted=margin,
            shares=SourceShares(*shares[rows].T),
            counts=SourceCounts(*uncertainty.counts[rows].T),
            plan=CountPlan(*(values[rows] for values in vars(plan).values())),
        )


def build_score_tables(result: PartialResult, level: float | None, margin: float) -> PartialResult:
    """Return the records of all tables of the analysis `scores`."""
    tables = result.select_tables(LayerDescription)
    # Every layer describes the same sets.
    sets = {(row.model, row.role, row.name): row for row in result.get_records(SetDescription)}
    tables.add_records(replace(row, layer=None) for row in sets.values())
    tables.add_records(build_scores(result, level, is_relative=False))
    tables.add_records(_plan_precision(result.get_records(ObservedScores), margin))
    return tables
