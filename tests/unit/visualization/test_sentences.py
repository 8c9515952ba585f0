"""The sentences that describe findings."""

import csv

import pytest

from cavcore.visualization.report.notes import iter_finding_notes, list_notes
from cavcore.visualization.report.rows import Finding, ModelDifference
from cavcore.visualization.report.sentences import describe_difference, describe_finding
from cavcore.visualization.report.summary import (
    NO_FINDINGS_MESSAGE,
    summarize_findings,
    summarize_findings_file,
)

FINDING = Finding(
    concept="c",
    class_name="k",
    effect=-2.3,
    effect_low=-2.4,
    effect_high=-2.2,
    verdict="lowers",
    evidence="first order",
    gap=-2.0,
    gap_low=-2.5,
    gap_high=-1.5,
    bound=0.1,
    units="logits",
    from_layer="l",
    examples=40,
    class_share=0.0,
    negatives_class_share=0.0,
    columns="",
    related_columns="",
)


def write_findings_csv(directory, rows):
    """Write only the columns that every version's table has, and one that `Finding` lacks."""
    defaults = {
        field.removesuffix("_name"): value
        for field, value in FINDING._asdict().items()
        if field not in Finding._field_defaults
    }
    with open(path := directory / "findings.csv", "w", newline="", encoding="utf-8") as file:
        writer = csv.DictWriter(file, [*defaults, "p_value"])
        writer.writeheader()
        writer.writerows(defaults | row for row in rows)
    return path


@pytest.mark.parametrize(
    "evidence", ["paired", "transplanted", "adjusted", "unpaired", "first order"]
)
def test_only_pairs_are_worded_causally(evidence):
    finding = FINDING._replace(evidence=evidence, concept="a\x1b[2J")
    line = summarize_findings("s", [finding], 5)[1]
    assert ("lowers" in line) == (evidence in ("paired", "transplanted"))
    assert "2.30" in line
    assert line.isprintable()


def test_a_small_effect_is_not_rounded_to_zero():
    finding = FINDING._replace(effect=-2e-4, effect_low=-3e-4, effect_high=-1e-4)
    assert "0.0002 (0.0001 to 0.0003) lower" in summarize_findings("s", [finding], 5)[1]


def test_a_findings_file_keeps_names_as_text_and_is_truncated(tmp_path):
    rows = [{"concept": "'=a", "class": "007", "evidence": "paired", "gap": ""}, {}, {}]
    assert summarize_findings_file("s", write_findings_csv(tmp_path, rows), 1) == [
        "Findings of s, in logits, with 95% intervals:",
        "  =a lowers “007” by 2.30 (2.20 to 2.40).",
        "  The table `findings` has 2 more.",
    ]


def test_an_empty_findings_file_gives_a_message(tmp_path):
    path = write_findings_csv(tmp_path, [])
    assert summarize_findings_file("s", path, 5) == [NO_FINDINGS_MESSAGE]


def join_notes(**fields):
    return " ".join(iter_finding_notes(FINDING._replace(**fields)))


@pytest.mark.parametrize("verdict", ["lowers", "mixed", "negligible", "unclear"])
@pytest.mark.parametrize(
    ("operation", "expected"),
    [
        ("pasted", "11% of the image, is pasted"),
        ("removed", "deleting it"),
        ("inserted", "inserted into"),
        ("swapped", "swapped for"),
    ],
)
def test_a_transplanted_finding_names_its_operation(verdict, operation, expected):
    fields = {"verdict": verdict, "operation": operation, "region_share": 1 / 9}
    assert expected in describe_finding(FINDING._replace(evidence="transplanted", **fields))


@pytest.mark.parametrize("evidence", ["transplanted", "adjusted"])
def test_the_gap_is_stated_only_if_it_differs_from_the_effect(evidence):
    assert "+4.30 (+4.00 to +4.60)" in join_notes(
        evidence=evidence, gap=4.3, gap_low=4.0, gap_high=4.6
    )
    assert not join_notes(evidence=evidence)


def test_notes_give_the_limits_of_each_kind_of_evidence():
    assert (
        join_notes(verdict="associated", not_isolated="it is in no region")
        == "cavcore made no pairs, because it is in no region."
    )
    located = {"evidence": "transplanted", "located_share": 0.6}
    assert "“l2” located it in 60%" in join_notes(located_by="l2", **located)
    assert "Its words located it in 60%" in join_notes(**located)
    notes = join_notes(evidence="adjusted", overlap_share=0.7, robustness_value=0.004)
    assert "Only 70%" in notes
    assert "explain 0.4% of the residual variance" in notes


def test_an_adjusted_finding_names_its_covariates():
    finding = FINDING._replace(evidence="adjusted", from_layer="", adjusted_for="a; b; c")
    assert describe_finding(finding).endswith("lower, with a, b and c held equal.")


@pytest.mark.parametrize("verdict", ["higher", "mixed", "negligible", "unclear"])
@pytest.mark.parametrize(("evidence", "quantity"), [("paired", "effect"), ("unpaired", "gap")])
def test_a_model_difference_states_both_values(verdict, evidence, quantity):
    row = ModelDifference("c", "k", "clean", "old", 0.23, 0.2, 0.26, verdict, evidence, -0.1, -0.33)
    sentence = describe_difference(row)
    assert f"its {quantity}" in sentence
    assert "−0.10 in “clean” and −0.33 in “old”" in sentence


def test_a_transplant_counts_its_pairs_rather_than_the_concepts_examples():
    interval = {"effect": 1.0, "effect_low": -0.4, "effect_high": 2.4, "gap": 1.0}
    notes = join_notes(
        evidence="transplanted", verdict="unclear", independent_examples=8, **interval
    )
    assert notes == (
        "The finding rests on 8 independent pairs. If the estimate holds, 32 independent "
        "pairs would settle it."
    )


def test_a_note_on_a_concept_is_not_repeated_for_each_class():
    finding = FINDING._replace(not_isolated="it is in no region", verdict="unclear")
    others = finding._replace(class_name="j"), finding._replace(concept="d")
    first, same_concept, other_concept = list_notes([finding, *others])
    assert len(first) == 2
    assert (same_concept, other_concept) == (first[1:], first)
