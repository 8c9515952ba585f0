"""Testing the measured effects, and selecting the findings."""

import math
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, replace

from cavcore.analyses.effects.model_differences import compare_models
from cavcore.analyses.effects.records import (
    AdjustmentSummary,
    ConceptDesign,
    GapEffect,
    ObservedGapEffect,
    Overlap,
    PairSummary,
    StepEffect,
    TopOutput,
    TransplantSummary,
)
from cavcore.analyses.effects.transplant_records import ConceptTransplant, TransplantEffect
from cavcore.stats.records import ClassEffect
from cavcore.stats.verdicts import EffectT, EffectTest, add_test_results, is_mixed
from cavcore.utils.tables import PartialResult, Record

_MAX_ERROR_RATIO = 0.6  # the step's standard error over the gap's, below which it is preferred
# A mean that is not significant is small if, with two standard errors, it is at most this share
# of the standard deviation of the single changes.
_MAX_MEAN_PER_SPREAD = 0.5
_NO_PAIRS = PairSummary()

_Key = tuple[str | None, str | None, str]  # model, concept and class
_Tested = tuple[EffectT, EffectTest]


@dataclass(frozen=True)
class LayerEffect(Record):
    """A tested step."""

    table = "effects"
    class_name: str
    test: EffectTest


@dataclass(frozen=True)
class Finding(Record):
    """The best estimate of a concept's effect on a class. docs/files.md defines the columns."""

    table = "findings"
    class_name: str
    effect: float
    effect_low: float
    effect_high: float
    p_adjusted: float
    verdict: str
    evidence: str
    gap: float
    gap_low: float
    gap_high: float
    p_value: float
    bound: float
    units: str | None
    from_layer: str
    examples: int
    class_share: float | None
    negatives_class_share: float | None
    columns: str
    related_columns: str
    task: str | None
    label: str | None
    independent_examples: int
    spread: float
    largest_change: float
    outliers: int
    adjustment: AdjustmentSummary
    transplant: TransplantSummary


def _index_tests(tested: list[_Tested[EffectT]]) -> dict[_Key, _Tested[EffectT]]:
    """Return the last tested record of each model, concept and class."""
    return {(row.model, row.concept, row.class_name): (row, test) for row, test in tested}


def _is_step_better(
    step: StepEffect, step_test: EffectTest, gap: GapEffect, gap_test: EffectTest
) -> bool:
    """Return whether a step should replace an unpaired gap.

    The step can be far more precise, but a layer's shift may carry only a part of the concept.
    """
    is_more_precise = step.estimate.variance < _MAX_ERROR_RATIO**2 * gap.estimate.variance
    is_consistent = gap_test.effect_low <= step_test.effect <= gap_test.effect_high
    return is_more_precise and is_consistent and step_test.verdict != "negligible"


def _refine_verdict(row: ClassEffect, test: EffectTest, pairs: PairSummary, evidence: str) -> str:
    """Refine the verdict on the mean with the kind of evidence, and the changes of single pairs."""
    if evidence in ("unpaired", "first order"):
        return "associated" if test.verdict in ("raises", "lowers") else "unclear"
    if evidence in ("paired", "transplanted"):
        max_mean = abs(test.effect) + 2 * math.sqrt(row.estimate.variance)
        is_mean_small = max_mean <= _MAX_MEAN_PER_SPREAD * pairs.spread
        if is_mixed(test.verdict, pairs.largest_change, row.bound, is_mean_small):
            return "mixed"
    if test.verdict == "negligible" and not pairs.may_be_negligible:
        return "unclear"
    return test.verdict


def _select_findings(
    result: PartialResult, steps: list[_Tested[StepEffect]], level: float | None
) -> Iterator[Finding]:
    """Select and test the transplant, the gap or the deepest step of each concept and class."""
    designs = {(row.model, row.concept): row for row in result.get_records(ConceptDesign)}
    gaps = _index_tests(add_test_results(result.get_records(GapEffect), level))
    observed_gaps = _index_tests(add_test_results(result.get_records(ObservedGapEffect), level))
    deepest_steps = _index_tests(sorted(steps, key=lambda pair: pair[0].depth))
    summaries = {(x.model, x.concept): x.summary for x in result.get_records(ConceptTransplant)}
    transplants = {
        (row.model, row.concept, row.class_name): row
        for row in result.get_records(TransplantEffect)
    }
    selected: list[ClassEffect] = []
    for key, (step, step_test) in deepest_steps.items():
        is_unpaired = designs[step.model, step.concept].evidence == "unpaired"
        uses_step = key not in gaps or (
            is_unpaired and _is_step_better(step, step_test, *gaps[key])
        )
        selected.append(transplants.get(key) or (step if uses_step else gaps[key][0]))
    for key, (row, test) in zip(deepest_steps, add_test_results(selected, level), strict=True):
        design = designs[row.model, row.concept]
        gap = gaps[key][0] if key in gaps else None
        _, gap_test = observed_gaps.get(key) or gaps.get(key) or (None, None)
        pairs, outliers = (gap.pairs, gap.outliers) if gap and row is gap else (_NO_PAIRS, 0)
        evidence = design.evidence if gap else "first order"
        if gap and evidence == "adjusted" and not gap.adjustment.adjusted_for:
            evidence = "unpaired"  # an attribute that no other one could be held equal for
        if key in transplants:
            evidence, pairs = "transplanted", transplants[key].pairs
        yield Finding(
            model=row.model,
            concept=row.concept,
            class_name=row.class_name,
            **vars(replace(test, verdict=_refine_verdict(row, test, pairs, evidence))),
            evidence=evidence,
            gap=gap_test.effect if gap_test else math.nan,
            gap_low=gap_test.effect_low if gap_test else math.nan,
            gap_high=gap_test.effect_high if gap_test else math.nan,
            bound=row.bound,
            units=gap.units if gap else None,
            from_layer=row.layer or "",
            examples=design.examples,
            class_share=gap.class_share if gap else None,
            negatives_class_share=gap.negatives_class_share if gap else None,
            columns="; ".join(design.columns),
            related_columns="; ".join(design.related_columns),
            task=gap.task if gap else None,
            label=gap.label if gap else None,
            independent_examples=pairs.independent_examples or design.independent_examples,
            spread=pairs.spread,
            largest_change=pairs.largest_change,
            outliers=outliers,
            adjustment=gap.adjustment if gap else AdjustmentSummary(),
            transplant=summaries.get((row.model, row.concept), TransplantSummary()),
        )


def _rank_findings(findings: list[Finding], models: list[str | None]) -> list[Finding]:
    """Sort by descending magnitude, with all models' rows on one concept and class adjacent."""
    magnitudes: dict[tuple[str | None, str], float] = defaultdict(float)
    for finding in findings:
        key = finding.concept, finding.class_name
        magnitudes[key] = max(abs(finding.effect), magnitudes[key])

    def get_sort_key(finding: Finding) -> tuple[float, tuple[str | None, str], int]:
        key = finding.concept, finding.class_name
        return -magnitudes[key], key, models.index(finding.model)

    return sorted(findings, key=get_sort_key)


def build_finding_tables(result: PartialResult, level: float | None) -> PartialResult:
    """Return the records of all tables of the analysis `findings`."""
    steps = add_test_results(result.get_records(StepEffect), level)
    models = list(dict.fromkeys(step.model for step, _ in steps))
    tables = result.select_tables(TopOutput, Overlap)
    tables.add_records(_rank_findings(list(_select_findings(result, steps, level)), models))
    tables.add_records(LayerEffect(step.class_name, test, **step.labels) for step, test in steps)
    tables.add_records(compare_models(result, level))
    return tables
