"""Pairing the texts of two sets."""

from pathlib import Path

import pytest

from cavcore import InputError
from cavcore.datasets.loading import open_sets

TOPICS = [f"topic{k} subject{k} matter{k}" for k in range(12)]
POLITE, CURT = ([f"{start} {topic}" for topic in TOPICS] for start in ("please", "now"))


@pytest.fixture
def read_pairs(make_study):
    """Return a function that writes two lists of lines to files, and opens them as pairs."""

    def write_and_read(concept_lines, negative_lines, suffix="txt", **options):
        for name, lines in (("concept", concept_lines), ("negatives", negative_lines)):
            Path(f"{name}.{suffix}").write_text("\n".join(lines) + "\n")
        negatives = {"path": f"negatives.{suffix}", **options}
        concept = {"path": f"concept.{suffix}", "negatives": negatives, "paired": True, **options}
        _, *sets = open_sets(make_study(random=negatives, concepts={"c": concept}).setups[""])
        return list(zip(*(examples.load_items() for examples in sets), strict=True))

    return write_and_read


def clear_lines(lines, *indices):
    return ["" if index in indices else line for index, line in enumerate(lines)]


@pytest.mark.parametrize("blank_indices", [(2,), (2, 4)])
def test_lines_pair_by_their_number(read_pairs, blank_indices):
    expected = [(POLITE[k], CURT[k]) for k in range(12) if k not in (*blank_indices, 9)]
    assert read_pairs(clear_lines(POLITE, *blank_indices), clear_lines(CURT, 9)) == expected


def test_lines_without_common_words_pair_by_their_number(read_pairs):
    left, right = ([f"{side}{k}" for k in range(12)] for side in "ab")
    expected = [(left[k], right[k]) for k in range(12) if k not in (2, 9)]
    assert read_pairs(clear_lines(left, 2), clear_lines(right, 9)) == expected


@pytest.mark.parametrize("index", [0, 5])
def test_an_extra_blank_line_shifts_no_pair(read_pairs, index):
    spaced = [*POLITE[:index], "", *POLITE[index:]]
    assert read_pairs(spaced, CURT) == list(zip(POLITE, CURT, strict=True))


def test_a_title_above_one_table_shifts_no_pair(read_pairs):
    left, right = (
        ["id,text", *(f"{k},{t}" for k, t in enumerate(texts))] for texts in (POLITE, CURT)
    )
    pairs = read_pairs(["Polite requests", *left], right, "csv", column="text")
    assert pairs == list(zip(POLITE, CURT, strict=True))


def test_misaligned_pairs_are_rejected_with_the_line_number(read_pairs):
    with pytest.raises(InputError, match=r"concepts\.c: the pairs are misaligned near line 5\."):
        read_pairs(POLITE[:4] + POLITE[5:], CURT[:-1])
