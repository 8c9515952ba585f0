"""The caveats of a single finding, and advice on it. This module loads without NumPy."""

import math
from collections.abc import Collection, Iterable, Iterator

from cavcore.visualization.evidence import CAUSAL_EVIDENCE, DIRECTED_VERDICTS, PLAIN_EVIDENCE
from cavcore.visualization.report.amounts import (
    format_amount,
    format_estimate,
    format_magnitude,
    format_share,
)
from cavcore.visualization.report.rows import Finding

# The effect size, in half-widths of the 95% interval, at which the test has a power of 80%.
_DETECTABLE_HALF_WIDTHS = 2.8 / 1.96
_MIN_INDEPENDENT_SHARE = 0.8  # below it, a note gives the count of independent examples
_SAMPLE_SIZE_MARGIN = 1.05
# The class share above which, and the excess over the negatives' share by which, a concept's
# examples may simply be examples of the class.
_MAX_CLASS_SHARE, _MAX_CLASS_SHARE_EXCESS = 0.5, 0.25
_MIN_COVERED_SHARE = 0.95  # below it, a note gives the share of the examples that were measured


def _round_count(count: float) -> float:
    """Round to two significant digits."""
    return float(f"{count:.2g}")


def _format_advice(finding: Finding, is_encoded: bool) -> str:
    """Return what data would resolve a finding whose verdict is "unclear"."""
    half_width = (finding.effect_high - finding.effect_low) / 2
    magnitude, is_paired = abs(finding.effect), finding.evidence in CAUSAL_EVIDENCE
    if finding.largest_change <= finding.bound:
        largest_change = format_amount(finding.largest_change)
        advice = f"No example moved by more than {largest_change}, but rare ones may."
        slack = finding.bound - magnitude
        if half_width > slack > 0 and math.isfinite(half_width):
            pair_count = finding.independent_examples or finding.examples
            required_count = _round_count(_SAMPLE_SIZE_MARGIN * pair_count * half_width / slack)
            advice += (
                f" About {required_count:,.0f} independent pairs would settle it, and it has "
                f"{pair_count:,.0f}."
            )
        return advice
    if not is_encoded:
        return "No layer tells its examples from their negatives, so more of them will not help."
    required_half_width = magnitude / _DETECTABLE_HALF_WIDTHS
    min_half_width = finding.bound / _DETECTABLE_HALF_WIDTHS
    if not half_width > required_half_width > min_half_width or math.isinf(half_width):
        remedy = "More pairs" if is_paired else "Paired examples, run through the model,"
        return f"{remedy} would settle it."
    growth = (half_width / required_half_width) ** 2
    if finding.evidence == "transplanted":
        required_count = _round_count(growth * (finding.independent_examples or finding.examples))
        return f"If the estimate holds, {required_count:,.0f} independent pairs would settle it."
    required_count = _round_count(growth * finding.examples)
    alternative = "" if is_paired else ", or far fewer in pairs"
    return (
        f"If the estimate holds, {required_count:,.0f} examples and negatives would settle "
        f"it{alternative}."
    )


def _is_gap_different(finding: Finding) -> bool:
    """Return whether the gap and the effect each lie outside the other's interval."""
    return (
        (finding.gap < finding.effect_low or finding.gap > finding.effect_high)
        and (finding.effect < finding.gap_low or finding.effect > finding.gap_high)
        and abs(finding.gap - finding.effect) > finding.bound
    )


def _iter_gap_notes(finding: Finding) -> Iterator[str]:
    """Yield how the plain difference in the output relates to the reported effect."""
    gap = format_estimate(finding.gap, finding.gap_low, finding.gap_high)
    if finding.evidence == "unpaired":
        if finding.outliers:
            yield f"It leaves out negatives with an extreme output: {finding.outliers:,.0f}."
        if finding.from_layer or finding.outliers:
            yield f"The plain difference in the output is {gap}."
    elif finding.evidence in ("transplanted", "adjusted"):
        if _is_gap_different(finding):
            yield (
                f"The plain difference between its examples and the negatives (the gap) is {gap}, "
                "which counts all else in its examples."
            )
    elif finding.columns and (finding.gap_low > 0 or finding.gap_high < 0):
        gap = format_magnitude(finding.gap, finding.gap_low, finding.gap_high)
        gap += " higher" if finding.gap > 0 else " lower"
        if finding.has_unused_columns:
            yield f"Yet the rows that have it score {gap} than the others, through other columns."
        else:
            yield f"The rows that have it score {gap} than the others, other columns included."


def _iter_concept_notes(finding: Finding) -> Iterator[str]:
    """Yield the caveats that come from the concept's examples, and so hold for every class."""
    if finding.evidence in PLAIN_EVIDENCE and finding.not_isolated:
        yield f"cavcore made no pairs, because {finding.not_isolated.removesuffix('.')}."
    if finding.evidence == "transplanted" and finding.located_share < _MIN_COVERED_SHARE:
        locator = f"The layer “{finding.located_by}”" if finding.located_by else "Its words"
        yield f"{locator} located it in {format_share(finding.located_share)} of its examples."
    if finding.overlap_share < _MIN_COVERED_SHARE:
        yield (
            f"Only {format_share(finding.overlap_share)} of the examples have values of the "
            "adjusted columns that occur both with and without it."
        )
    effective_count = finding.independent_examples
    if effective_count is not None and effective_count < _MIN_INDEPENDENT_SHARE * finding.examples:
        if finding.evidence == "transplanted":  # cavcore may make fewer pairs than it has examples
            yield f"The finding rests on {effective_count:,.0f} independent pairs."
        else:
            yield (
                f"Its {finding.examples:,.0f} examples count as {effective_count:,.0f}, as they "
                "are grouped or are near-copies of each other."
            )
    if finding.related_columns:
        yield (
            f"It is all but fixed by {finding.related_columns}, which the pairs leave as it was. "
            "Add that to the concept's conditions to change both."
        )


def iter_finding_notes(finding: Finding, is_encoded: bool = True) -> Iterator[str]:
    """Yield the caveats of a finding. `is_encoded` is false if no layer encodes its concept."""
    yield from _iter_gap_notes(finding)
    yield from _iter_concept_notes(finding)
    if finding.verdict in DIRECTED_VERDICTS and not math.isnan(finding.robustness_value):
        yield (
            "To remove this effect, an unlabelled confounder would have to explain "
            f"{format_share(finding.robustness_value)} of the residual variance of both the "
            "concept and the output."
        )
    max_share = max(_MAX_CLASS_SHARE, finding.negatives_class_share + _MAX_CLASS_SHARE_EXCESS)
    if finding.evidence == "unpaired" and finding.class_share > max_share:
        yield (
            f"The model assigns {finding.class_share:.0%} of its examples to this class, against "
            f"{finding.negatives_class_share:.0%} of the negatives. If they simply are of the "
            "class, give it negatives of the same class, or pairs."
        )
    if finding.verdict == "unclear":
        yield _format_advice(finding, is_encoded)


def list_notes(findings: Iterable[Finding], unencoded: Collection[object] = ()) -> list[list[str]]:
    """Return each finding's notes. A note on a concept is given only with its first finding.

    `unencoded` has the pairs (model, concept) that no layer encodes.
    """
    note_lists, given = [], set[tuple[str, str, str]]()
    for finding in findings:
        key = finding.model, finding.concept
        notes = iter_finding_notes(finding, key not in unencoded)
        note_lists.append([note for note in notes if (*key, note) not in given])
        given.update((*key, note) for note in _iter_concept_notes(finding))
    return note_lists
