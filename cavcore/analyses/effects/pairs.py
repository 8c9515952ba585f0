"""Paired sets: checking that their partners are correlated, and testing for a negligible effect."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import NamedTuple

import numpy as np

from cavcore.analyses.effects.additional_examples import find_sampling_units, run_examples
from cavcore.analyses.effects.records import PairSummary
from cavcore.concepts.interventions import InterventionRunner
from cavcore.concepts.invariance import probe_pairs
from cavcore.concepts.layer import POOL, LayerRows
from cavcore.concepts.sampling_units import sketch_rows
from cavcore.datasets.example_set import EXTENDED_PAIR_COUNT, Pairs
from cavcore.extraction.extractor import Extractor
from cavcore.extraction.metadata import SetMetadata, SetName
from cavcore.stats.effects import Comparison
from cavcore.stats.records import EffectEstimate
from cavcore.stats.units import compute_effective_count, count_units
from cavcore.utils.arrays import Array, safe_divide
from cavcore.utils.errors import InputError

_MIN_CORRELATION_PAIR_COUNT = 8  # the correlation of fewer pairs cannot be tested
_MAX_INPUT_COUNT, _TOKEN_BIN_COUNT = 200, 127
_MIN_Z_SCORE, _SUFFICIENT_COSINE = 3.0, 0.8
_CONSTANT_TOLERANCE = 1e-5
# If none of n examples changes, up to 3/n of all others may, at a confidence of 95%.
_RULE_OF_THREE = 3
_UNSEEN_CHANGE = 10  # in standard deviations: about the whole range of the output
_NORMAL_QUANTILE = 1.96
_MIN_SIGN_TEST_COUNT = 6  # the fewest pairs whose equal signs are significant
_ROUNDING_TOLERANCE = 1e-4  # in standard deviations
_MIN_NEGLIGIBLE_PAIR_COUNT = 600  # for a bound of 0: the count that the default bound requires
_EXACT_ZERO = EffectEstimate(0.0, 0.0, math.inf, 0.0, 0.0)


def _normalize_rows(points: Array) -> Array | None:
    """Center and scale a side, so that neither the shift nor a few large values dominate."""
    centered = points - points.mean(axis=0)
    if np.abs(centered).max() <= _CONSTANT_TOLERANCE * np.abs(points).max():
        return None
    centered *= safe_divide(1.0, centered.std(axis=0), 0.0)
    unit_rows = centered * safe_divide(1.0, np.linalg.norm(centered, axis=1), 0.0)[:, None]
    return unit_rows - unit_rows.mean(axis=0)


def _are_correlated(concept: Array, negatives: Array) -> bool | None:
    """Test the partners' cosines against those of shuffled ones; None if a side is constant."""
    left, right = _normalize_rows(concept), _normalize_rows(negatives)
    if left is None or right is None:
        return None
    shuffled_variance = np.vdot(left.T @ left, right.T @ right) / (len(left) - 1)
    threshold = min(_MIN_Z_SCORE * np.sqrt(shuffled_variance), _SUFFICIENT_COSINE * len(left))
    return bool(np.vdot(left, right) > threshold)


def _sketch_inputs(extractor: Extractor, name: SetName) -> Array | None:
    """Sketch the set's model inputs, or token counts for texts, if they have one shape."""
    examples = extractor.get_examples(name)[:_MAX_INPUT_COUNT]
    inputs = [values.ravel() for values in extractor.get_runner().get_input_arrays(examples)]
    if examples.kind == "texts":
        bins = (token_ids.astype(int) % _TOKEN_BIN_COUNT for token_ids in inputs)
        inputs = [np.bincount(values, minlength=_TOKEN_BIN_COUNT) for values in bins]
    if len({values.shape for values in inputs}) > 1:
        return None
    metadata = SetMetadata(role=name[0], name=name[1], examples=len(inputs), shape=inputs[0].shape)
    return sketch_rows(metadata, np.array(inputs))


def check_pairs(layers: Sequence[LayerRows], concept: str, extractor: Extractor | None) -> None:
    """Raise an `InputError` unless a layer or the inputs show the given pairs to be pairs."""
    names: list[SetName] = [("concept", concept), ("negatives", concept)]
    metadata = layers[0].metadata[names[0]]
    if not metadata.design.is_given or metadata.examples < _MIN_CORRELATION_PAIR_COUNT:
        return
    is_testable = False
    for layer in layers:
        sketches = [sketch_rows(*entry) for entry in layer.sets if entry[0].set_name in names]
        if are_correlated := _are_correlated(*sketches):
            return
        is_testable |= are_correlated is not None
    if is_testable and extractor is not None:  # a narrow layer may hold little but the concept
        left, right = (_sketch_inputs(extractor, name) for name in names)
        if left is not None and right is not None and left.shape == right.shape:
            is_testable = not _are_correlated(left, right)
    if is_testable:
        raise InputError(
            f"concepts.{concept}: `paired` is true, but at every layer an example is no more like "
            "its partner than like any other negative. Put both sets in the same order, or leave "
            "out `paired` if they are not the same examples with and without the concept."
        )


class PairEstimate(NamedTuple):
    """The effect on one class, and how single pairs change."""

    estimate: EffectEstimate
    summary: PairSummary


def estimate_pairs(comparison: Comparison, values: Array, labels: Array) -> list[PairEstimate]:
    """Estimate each class's effect from the targets `values` and their sampling units `labels`."""
    changes = comparison.compute_changes(values)
    sides = labels[comparison.concept], labels[comparison.negatives]
    counts = min(map(count_units, sides)), min(map(compute_effective_count, sides))
    estimates = comparison.estimate_effect(values, labels).split_by_class()
    spreads, maxima = changes.std(axis=0).tolist(), np.abs(changes).max(axis=0).tolist()
    summaries = (PairSummary(*counts, *pair) for pair in zip(spreads, maxima, strict=True))
    return list(map(PairEstimate, estimates, summaries))


def _get_largest_changes(rows: list[PairEstimate]) -> Array:
    return np.array([row.summary.largest_change for row in rows])


def add_unseen_margin(estimate: EffectEstimate, pair_count: float, scale: float) -> EffectEstimate:
    """Widen the interval of pairs that hardly change by what rare, unseen examples could add."""
    margin = _RULE_OF_THREE / pair_count * _UNSEEN_CHANGE * scale
    if (variance := (margin / _NORMAL_QUANTILE) ** 2) > estimate.variance:
        return replace(estimate, variance=variance, degrees_of_freedom=math.inf)
    return estimate


def allows_negligible(pair_count: float, bound: float) -> bool:
    """Return whether so many pairs can clear a concept. A positive `bound` decides that itself."""
    return bound > 0 or pair_count >= _MIN_NEGLIGIBLE_PAIR_COUNT


@dataclass(frozen=True)
class PairAssessment:
    """Estimates from pairs, with further tests of those that appear negligible."""

    layers: Sequence[LayerRows]
    runner: InterventionRunner
    scales: Array  # the standard deviation of each class's target over the pool
    bounds: Array  # for each class, the magnitude up to which an effect is negligible
    # By concept, the further pairs that were run, and their changes (pairs, classes).
    extended_changes: dict[str, tuple[Pairs, Array]] = field(default_factory=dict)

    def _estimate_more_pairs(self, concept: str) -> list[PairEstimate] | None:
        """Estimate from further pairs, or return None if the concept's `limit` excluded none."""
        names: list[SetName] = [("concept", concept), ("negatives", concept)]
        examples = self.runner.extractor.get_examples(names[0])
        if examples.reopen_pairs is None or len(examples) >= EXTENDED_PAIR_COUNT:
            return None
        pairs = examples.reopen_pairs(EXTENDED_PAIR_COUNT)
        if len(pairs[0]) == len(examples):
            return None
        outputs = list(map(partial(run_examples, self.runner, self.layers), names, pairs))
        labels = find_sampling_units(self.layers, names, pairs, outputs).stack_labels(names)
        values = [side.targets for side in outputs]
        self.extended_changes[concept] = pairs, values[0] - values[1]
        concept_rows, negative_rows = np.split(np.arange(len(labels)), 2)
        comparison = Comparison(concept_rows, negative_rows, True)
        return estimate_pairs(comparison, np.concatenate(values), labels)

    def _find_invariant_classes(self, concept: str, rows: list[PairEstimate]) -> Array:
        """Return for each class whether the model ignores the inputs in which the pairs differ."""
        tolerances = np.minimum(_ROUNDING_TOLERANCE * self.scales, self.bounds)
        is_unchanged = _get_largest_changes(rows) <= tolerances
        if not is_unchanged.any():
            return is_unchanged
        names: list[SetName] = [("concept", concept), ("negatives", concept), POOL]
        sets = map(self.runner.extractor.get_examples, names)
        return is_unchanged & (probe_pairs(self.runner, *sets) <= tolerances)

    def assess_pairs(
        self, concept: str, comparison: Comparison, targets: Array, labels: Array
    ) -> list[PairEstimate]:
        """Return each class's estimate, with `is_candidate` and `may_be_negligible` set."""
        rows = estimate_pairs(comparison, targets, labels)
        is_candidate = _get_largest_changes(rows) <= self.bounds
        if is_candidate.any() and (extended := self._estimate_more_pairs(concept)):
            choices = zip(is_candidate, extended, rows, strict=True)
            rows = [new if is_extended else old for is_extended, new, old in choices]
        is_invariant, assessed = self._find_invariant_classes(concept, rows), []
        for k, (estimate, summary) in enumerate(rows):
            scale, bound = float(self.scales[k]), float(self.bounds[k])
            pair_count, may_be_negligible = summary.effective_count, False
            tolerance = _ROUNDING_TOLERANCE * scale
            if is_invariant[k]:
                estimate, may_be_negligible = _EXACT_ZERO, True
                summary = replace(summary, spread=0.0, largest_change=0.0)
            elif summary.largest_change <= bound:
                estimate = add_unseen_margin(estimate, pair_count, scale)
                may_be_negligible = allows_negligible(pair_count, bound)
            elif pair_count < _MIN_SIGN_TEST_COUNT and summary.spread <= tolerance:
                # Equal changes give no estimate of the variance, and so few may agree by chance.
                estimate = replace(estimate, variance=estimate.effect**2)
            summary = replace(
                summary, is_candidate=bool(is_candidate[k]), may_be_negligible=may_be_negligible
            )
            assessed.append(PairEstimate(estimate, summary))
        return assessed
