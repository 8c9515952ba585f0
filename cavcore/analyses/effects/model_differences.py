"""Testing the differences between the effects of a study's models."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import combinations

import numpy as np

from cavcore.analyses.effects.records import (
    AdjustedInfluence,
    ConceptDesign,
    GapEffect,
    TargetValues,
)
from cavcore.analyses.effects.transplant_records import TransplantEffect
from cavcore.stats.effects import Comparison
from cavcore.stats.records import ClassEffect, EffectEstimate
from cavcore.stats.units import join_labels
from cavcore.stats.verdicts import add_test_results, is_mixed
from cavcore.utils.errors import InputError
from cavcore.utils.tables import PartialResult, Record

_DIFFERENCE_VERDICTS = {"raises": "higher", "lowers": "lower"}


@dataclass(frozen=True)
class ModelDifference(Record):
    """The effect in `model` minus that in the model `against`."""

    table = "model_differences"
    against: str | None
    class_name: str
    difference: float
    difference_low: float
    difference_high: float
    p_value: float
    p_adjusted: float
    verdict: str
    evidence: str
    effect: float
    effect_against: float


@dataclass(frozen=True)
class _EffectDifference(ClassEffect):
    old: ClassEffect
    new: ClassEffect
    evidence: str
    largest_change: float


def _subtract_estimates(new: EffectEstimate, old: EffectEstimate) -> EffectEstimate:
    return EffectEstimate(
        effect=new.effect - old.effect,
        variance=new.variance + old.variance,
        degrees_of_freedom=min(new.degrees_of_freedom, old.degrees_of_freedom),
        slope_below=max(new.slope_below, old.slope_above),
        slope_above=max(new.slope_above, old.slope_below),
    )


def _estimate_from_targets(
    design: ConceptDesign, first: TargetValues, second: TargetValues
) -> tuple[list[EffectEstimate], list[float]]:
    """Return each class's difference between two models' gaps, and the largest one of a pair."""
    changes = second.values - first.values
    sides = np.arange(*design.concept_range), np.arange(*design.negatives_range)
    comparison = Comparison(*sides, design.evidence == "paired")
    labels = first.unit_labels.copy()
    for rows in sides:  # either model may reveal duplicates
        labels[rows] = join_labels(first.unit_labels[rows], second.unit_labels[rows])
    estimates, _ = comparison.estimate_without_outliers(changes, labels)
    if not comparison.paired:
        return estimates, [0.0] * len(estimates)
    return estimates, np.abs(comparison.compute_changes(changes)).max(axis=0).tolist()


def _estimate_differences(
    result: PartialResult, first: TargetValues, second: TargetValues
) -> Iterator[_EffectDifference]:
    """Yield the effect in the `second` model minus that of the `first`, by concept and class."""
    gaps = {(gap.model, gap.concept, gap.class_name): gap for gap in result.get_records(GapEffect)}
    transplants = {
        (r.model, r.concept, r.class_name): r for r in result.get_records(TransplantEffect)
    }
    influences = {(r.model, r.concept): r.influence for r in result.get_records(AdjustedInfluence)}
    for design in result.get_records(ConceptDesign):
        if design.model != first.model:
            continue
        if design.evidence == "adjusted":
            before, after = (
                influences[targets.model, design.concept] for targets in (first, second)
            )
            estimates = after.subtract_influence(before).estimate_effect().split_by_class()
            largest_changes = [0.0] * len(estimates)
        else:
            estimates, largest_changes = _estimate_from_targets(design, first, second)
        for name, estimate, largest in zip(first.classes, estimates, largest_changes, strict=True):
            old, new = (gaps[targets.model, design.concept, name] for targets in (first, second))
            if old.units != new.units:
                raise InputError(
                    f"The model {old.model!r} is measured in {old.units} and "
                    f"{new.model!r} in {new.units}. Set `target: log_odds` for both."
                )
            if old.pairs.is_candidate and new.pairs.is_candidate:
                # These gaps may use further pairs, which `TargetValues` does not contain.
                estimate = _subtract_estimates(new.estimate, old.estimate)
                largest = abs(new.pairs.largest_change - old.pairs.largest_change)
            bound, evidence = min(old.bound, new.bound), str(design.evidence)
            pair = [transplants.get((gap.model, gap.concept, name)) for gap in (old, new)]
            if pair[0] and pair[1]:  # each model locates the concept itself, so their pairs differ
                estimate, evidence = (
                    _subtract_estimates(pair[1].estimate, pair[0].estimate),
                    "transplanted",
                )
                yield _EffectDifference(name, estimate, bound, pair[0], pair[1], evidence, 0.0)
            else:
                yield _EffectDifference(name, estimate, bound, old, new, evidence, largest)


def compare_models(result: PartialResult, level: float | None) -> Iterator[ModelDifference]:
    """Yield each model's effects minus those of each earlier model, by descending magnitude."""
    pairs = combinations(result.get_records(TargetValues), 2)
    differences = [row for pair in pairs for row in _estimate_differences(result, *pair)]
    tested = add_test_results(differences, level)
    for row, test in sorted(tested, key=lambda pair: -abs(pair[1].effect)):
        verdict = "mixed" if is_mixed(test.verdict, row.largest_change, row.bound) else test.verdict
        yield ModelDifference(
            against=row.old.model,
            class_name=row.class_name,
            difference=test.effect,
            difference_low=test.effect_low,
            difference_high=test.effect_high,
            p_value=test.p_value,
            p_adjusted=test.p_adjusted,
            verdict=_DIFFERENCE_VERDICTS.get(verdict, verdict),
            evidence=row.evidence,
            effect=row.new.estimate.effect,
            effect_against=row.old.estimate.effect,
            **row.new.labels,
        )
