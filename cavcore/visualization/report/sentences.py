"""Sentences that describe findings, worded to claim no more than their evidence supports.

This module loads without NumPy.
"""

import math
from collections.abc import Iterable

from cavcore.visualization.evidence import CAUSAL_EVIDENCE, PLAIN_EVIDENCE, SIGNED_VERDICTS
from cavcore.visualization.report.amounts import (
    format_amount,
    format_estimate,
    format_interval,
    format_magnitude,
    format_share,
    join_names,
)
from cavcore.visualization.report.rows import Finding, ModelDifference

_MAX_CARRIED_SHARE = 1.5  # above this multiple of the finding, a step is said to exceed it
_TARGET_BY_TASK = {
    "multilabel": "the label “{name}”",
    "regression": "the predicted “{name}”",
    "next_token": "the next token {label}",
    "masked_token": "the masked token {label}",
    "function": "the value of “{name}”",
}
_QUALIFIER_BY_EVIDENCE = {
    "unpaired": ", counting all that comes with its examples",
    "first order": " to first order, counting all that comes with its examples",
}
_QUALIFIER_BY_OPERATION = {
    "pasted": " when its region{area} is pasted onto negatives",
    "removed": ", measured by deleting it from its texts",
    "inserted": " when it is inserted into negatives",
    "swapped": " when it is swapped for a negative's own sentence",
}


def _describe_target(finding: Finding) -> str:
    """Return the noun phrase for the output that a finding is about."""
    template = _TARGET_BY_TASK.get(finding.task, "“{name}”")
    return template.format(name=finding.class_name, label=finding.label)


def _describe_conditions(finding: Finding) -> str:
    """Return the clause that says how a transplanted or adjusted effect was measured."""
    if finding.evidence == "transplanted":
        share = finding.region_share
        area = "" if math.isnan(share) else f", {format_share(share)} of the image,"
        return _QUALIFIER_BY_OPERATION.get(finding.operation, "").format(area=area)
    if finding.evidence == "adjusted":
        covariates = join_names(finding.adjusted_for.split("; ")) or "the other attributes"
        return f", with {covariates} held equal"
    return ""


def describe_finding(finding: Finding) -> str:
    """Return the sentence for a finding, without its subject, which is the concept's name."""
    low, high, target = finding.effect_low, finding.effect_high, _describe_target(finding)
    is_causal, conditions = finding.evidence in CAUSAL_EVIDENCE, _describe_conditions(finding)
    if finding.has_unused_columns:
        return (
            f"has no effect of its own on {target}, as the model does not read {finding.columns}."
        )
    if finding.verdict == "negligible":
        if finding.evidence == "paired" and low == high == finding.largest_change == 0:
            return f"has no effect on {target}, which does not depend on what its pairs change."
        change = f"changes {target} by" if is_causal else f"goes with a difference in {target} of"
        max_effect = format_amount(max(-low, high))
        return f"{change} at most {max_effect} on average{conditions}, which is negligible."
    if finding.verdict == "mixed":
        return (
            f"has a mixed effect on {target}{conditions}: {format_interval(low, high)} on average, "
            f"but single examples move by up to {format_amount(finding.largest_change)} (standard "
            f"deviation {format_amount(finding.spread)})."
        )
    if finding.verdict == "unclear":
        return f"is unclear for {target}{conditions}: the data allow {format_interval(low, high)}."
    magnitude = format_magnitude(finding.effect, low, high)
    if is_causal:
        return f"{finding.verdict} {target} by {magnitude}{conditions}."
    direction = "higher" if finding.effect > 0 else "lower"
    change = f"{magnitude} {direction}{_QUALIFIER_BY_EVIDENCE.get(finding.evidence, conditions)}"
    verb = "is associated with" if finding.evidence in PLAIN_EVIDENCE else "goes with"
    if layer := finding.from_layer:
        return f"{verb} a shift at the layer “{layer}” that makes {target} {change}."
    return f"{verb} {target} being {change}."


def describe_evidence(finding: Finding) -> str:
    """Return the kind of evidence, with the operation or the covariates that it rests on."""
    if finding.evidence == "transplanted" and finding.operation:
        has_area = finding.operation == "pasted" and not math.isnan(finding.region_share)
        area = f" over {format_share(finding.region_share)} of the image" if has_area else ""
        return f"transplanted ({finding.operation}{area})"
    if finding.evidence == "adjusted" and finding.adjusted_for:
        return f"adjusted for {join_names(finding.adjusted_for.split('; '))}"
    return finding.evidence


def describe_layer(finding: Finding) -> str:
    """Return the phrase on the layer that carries a finding, or "" if it has no direction."""
    if finding.carrying_layer is None or finding.verdict not in SIGNED_VERDICTS:
        return ""
    if not finding.carrying_layer:
        return "no studied layer carries most of it"
    step = format_amount(finding.carrying_step, signed=True)
    if finding.carrying_step / finding.effect > _MAX_CARRIED_SHARE:
        return f"the layer “{finding.carrying_layer}” carries it and more ({step})"
    return f"the layer “{finding.carrying_layer}” carries it ({step})"


def describe_difference(row: ModelDifference) -> str:
    """Return the sentence for a difference between two models, without the concept's name."""
    is_gap = row.evidence in PLAIN_EVIDENCE
    quantity = "its gap, which counts all that comes with its examples," if is_gap else "its effect"
    values = (
        f"{format_amount(row.effect, signed=True)} in “{row.model}” and "
        f"{format_amount(row.effect_against, signed=True)} in “{row.against}”"
    )
    if math.isnan(row.effect):
        values = f"compared in “{row.model}” and “{row.against}”"
    difference = format_estimate(row.difference, row.difference_low, row.difference_high)
    conclusion = {
        "negligible": ", which is negligible",
        "mixed": " on average, but larger on single examples",
        "unclear": ", which may be chance",
    }.get(row.verdict, "")
    return (
        f"on “{row.class_name}”: {quantity} is {values}. The difference is "
        f"{difference}{conclusion}."
    )


def format_units(units: Iterable[str]) -> str:
    """Return the distinct `units` of the effects, joined by "or"."""
    return " or ".join(sorted({name or "the target's units" for name in units}))
