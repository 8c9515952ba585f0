"""Selecting and matching the examples of a concept with `adjust_for`."""

import numpy as np
import pandas as pd
import pytest

from cavcore import InputError
from cavcore.datasets.loading import open_sets

RNG = np.random.default_rng(0)
ROW_COUNT = 300
SITES = RNG.choice(["north", "south", ""], ROW_COUNT)
IS_MARKED = RNG.random(ROW_COUNT) < np.where(SITES == "north", 0.7, 0.2)
TABLE = pd.DataFrame(
    {
        "text": [f"text {k}" for k in range(ROW_COUNT)],
        "mark": np.where(IS_MARKED, "yes", RNG.choice(["no", "unknown"], ROW_COUNT)),
        "site": SITES,
        "age": RNG.normal(50, 10, ROW_COUNT).round(2),
        "patient": RNG.integers(40, size=ROW_COUNT),
        "left": (LEFT := RNG.integers(2, size=ROW_COUNT)),
        "right": LEFT ^ IS_MARKED,
        "notes": "",
        "camera": np.where(IS_MARKED, "a", "b"),
        "ward": np.where(IS_MARKED, 0, RNG.integers(8, size=ROW_COUNT)),
    }
)
TEXTS = {"path": "t.csv", "column": "text"}


@pytest.fixture
def open_concept(make_study):
    """Return a function that opens the marked texts with the given keys, and their negatives."""
    TABLE.to_csv("t.csv", index=False)
    TABLE.drop(columns="age").assign(patient=TABLE.patient + 20).to_csv("other.csv", index=False)
    pd.Series(["a", "b"]).to_csv("pool.txt", index=False)

    def open_pairs(**keys):
        concept = TEXTS | {"where": {"mark": "yes"}} | keys
        return open_sets(make_study(random="pool.txt", concepts={"c": concept}).setups[""])[1:]

    return open_pairs


def select_rows(examples):
    return TABLE.iloc[examples.source_indices]


@pytest.mark.parametrize(
    ("negatives", "marks"),
    [(None, {"no", "unknown"}), (TEXTS, {"no", "unknown"}), ({"where": {"mark": "no"}}, {"no"})],
)
def test_negatives_lack_the_concept_and_are_matched(open_concept, negatives, marks):
    pairs = open_concept(adjust_for="Site", negatives=negatives)
    concept, matched = map(select_rows, pairs)
    assert set(concept.mark) == {"yes"} and set(matched.mark) == marks
    assert matched.index.is_unique
    assert abs(np.mean(concept.site == "north") - np.mean(matched.site == "north")) <= 0.05
    assert len(pairs[0].adjustment_sample.sides[1]) == TABLE.mark.isin(marks).sum()


def test_the_finding_samples_the_common_support_and_the_gap_all_rows(open_concept):
    concept, _ = open_concept(adjust_for=["ward"], limit=4)
    sample = concept.adjustment_sample
    negatives, is_negative = select_rows(sample.sides[1]), ~sample.has_concept
    assert len(concept) == 4
    assert negatives.ward[sample.is_supported[is_negative]].tolist() == [0] * 20
    assert negatives.ward[sample.is_random[is_negative]].nunique() > 4
    assert sample.find_overlap()[1] == pytest.approx(np.mean(TABLE.ward == 0))


def test_a_group_has_one_id_in_two_tables(open_concept):
    negatives = {"path": "other.csv", "column": "text", "group_by": "patient"}
    concept, _ = open_concept(adjust_for="site", group_by="patient", negatives=negatives)
    sample = concept.adjustment_sample
    first, second = (select_rows(side).patient for side in sample.sides)
    patients = np.concatenate([first, second + 20])
    assert np.array_equal(pd.factorize(sample.groups)[0], pd.factorize(patients)[0])


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"adjust_for": "sight"}, "c.adjust_for: t.csv has no column 'sight'. Did you mean"),
        (
            {"adjust_for": "age", "negatives": {"path": "other.csv", "column": "text"}},
            "c.adjust_for: other.csv has no column 'age'",
        ),
        ({"adjust_for": ["site", "camera"]}, "c.adjust_for: .*no overlap: the column 'camera'"),
        ({"adjust_for": ["site", "notes"]}, "c.adjust_for: the column 'notes' is empty"),
        ({"adjust_for": ["site", "text"]}, "no overlap: the column 'text'"),
        ({"adjust_for": "age", "where": {"age": {"min": 50}}}, "no overlap: the column 'age'"),
        ({"adjust_for": ["left", "right"]}, "no overlap: .*'(left|right)'.* with '(left|right)'"),
        ({"adjust_for": "site", "negatives": {"where": {"camera": "a"}}}, "0 of the negatives"),
        ({"adjust_for": "site", "where": None}, "give 'where' or 'negatives'"),
        ({"adjust_for": "site", "paired": True}, "remove 'adjust_for' or 'paired'"),
        ({"adjust_for": "site", "words": "text"}, "'words' or 'adjust_for', not both"),
        ({"adjust_for": "site", "negatives": "x.npy"}, "c.negatives: .*x.npy is not one"),
    ],
)
def test_invalid_adjustments_are_rejected(open_concept, keys, message):
    np.save("x.npy", np.eye(3))
    with pytest.raises(InputError, match=message):
        open_concept(**keys)


def test_an_attribute_is_not_adjusted_for_its_complement(make_study):
    TABLE.assign(marked=IS_MARKED, plain=~IS_MARKED).to_csv("t.csv")
    study = make_study(random=TEXTS, attributes=TEXTS | {"columns": ["marked", "plain", "left"]})
    concepts = open_sets(study.setups[""])[1::2]
    columns = [[entry.name for entry in c.adjustment_sample.covariates] for c in concepts]
    assert columns == [["left"], ["left"], ["marked", "plain"]]
