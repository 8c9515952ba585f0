"""Pairs of texts that differ in the `words` of a concept."""

from pathlib import Path

import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st

from cavcore import InputError
from cavcore.config.loading import read_config, restore_strings
from cavcore.datasets.loading import open_sets
from cavcore.datasets.words import WordEditor

VOCABULARY = ["he", "she", "the", "here", "él", "नम", "नमी", "c++", "c"]


@pytest.fixture
def open_pairs(make_study):
    """Return a function that opens a concept with the given keys, over a pool of `lines`."""

    def open_concept(lines, **keys):
        Path("pool.txt").write_text("\n".join(lines), encoding="utf-8")
        return open_sets(make_study(random="pool.txt", concepts={"c": keys}).setups[""])[1:]

    return open_concept


@pytest.mark.parametrize(
    ("replacements", "text", "expected"),
    [
        ({"award": ""}, "An AWARD, awards and an award.", "An, awards and an."),
        ({"award": ""}, "Award  award winner (award here)", "winner (here)"),
        ({"award": ""}, ' a\n  award b "award c" d award', ' a\n  b "c" d'),
        ({"award": ""}, "a  b award 'c' x_award award2", "a  b 'c' x_award award2"),
        ({"he": "she", "she": "he"}, "He saw SHE did; he's here", "She saw HE did; she's here"),
        ({"new": "old", "new york": "los angeles"}, "New\xa0\nYork is new", "Los Angeles is old"),
        ({"John": "the man", "city": "Paris"}, "John, city, JOHN", "the man, Paris, THE MAN"),
        ({"He": "She", "i": "we"}, "I think he did", "We think she did"),
        ({"can": "may", "don't": "do"}, "can can't don’t", "may can't do"),
        ({"café": "bar", "straße": "weg"}, "cafe\u0301 cafés STRASSE", "bar cafés WEG"),
        ({"cafe": ""}, "un cafe\u0301", "un cafe\u0301"),
        ({"猫": "犬", "AI": ""}, "私の猫はAIです。", "私の犬はです。"),
        ({"แมว": ""}, "ฉันรักแมวมาก", "ฉันรักมาก"),
        ({":)": "", "a.b": "x"}, "fine:) a.b acb", "fine x acb"),
    ],
)
def test_words_are_replaced_or_deleted(replacements, text, expected):
    assert WordEditor(replacements).edit_text(text) == expected


@given(
    st.lists(st.sampled_from(VOCABULARY[:-1]), max_size=8),
    st.dictionaries(
        st.sampled_from(VOCABULARY[:-1]), st.sampled_from(["", *VOCABULARY]), min_size=1
    ),
)
def test_editing_a_text_equals_editing_its_list_of_words(words, replacements):
    expected = " ".join(filter(None, (replacements.get(word, word) for word in words)))
    assert WordEditor(replacements).edit_text(" ".join(words)) == expected


def test_the_limit_applies_to_the_texts_that_hold_a_word(open_pairs):
    lines = [f"{k} award" if k % 3 == 0 else f"{k} awards" for k in range(30)]
    concept, negatives = open_pairs(["award", "", *lines], words="award", limit=4)
    assert [f"{text} award" for text in negatives.load_items()] == list(concept.load_items())
    assert [lines[k - 2] for k in concept.source_indices] == list(concept.load_items())
    extended = concept.reopen_pairs(100)[0]
    assert (len(concept), concept.design.evidence) == (4, "paired")
    assert set(concept.load_items()) < set(extended.load_items()) == set(lines[::3])


def test_both_texts_of_a_pair_are_edited_and_keep_their_group(make_study):
    rows = ["he came,he left,x,1", "he,ok,x,1", "so,was he,y,1", "he is,out,z,0", "no,one,y,1"]
    Path("t.csv").write_text("\n".join(["q,a,author,kept", *rows]))
    pool = {"path": "t.csv", "column": ["q", "a"], "group_by": "author"}
    study = make_study(random=pool, concepts={"c": {"words": ["he"], "where": {"kept": 1}}})
    _, concept, negatives = open_sets(study.setups[""])
    assert list(negatives.load_items()) == [("came", "left"), ("so", "was")]
    assert concept.source_indices.tolist() == [0, 2]
    assert concept.selected_groups == negatives.selected_groups == [0, 1]


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"words": "one"}, r"c.words: 2 of 3 texts hold 'one' .* 1 of them hold nothing else"),
        ({"words": "on"}, r"c.words: 0 of 3 texts hold 'on' as a whole word\."),
        ({"words": []}, "c.words: give at least one"),
        ({"words": ["a", " "]}, "no blank one"),
        ({"words": [False]}, "in quotes"),
        ({"words": {"a": "a"}}, "replaced by itself"),
        ({"words": {"a": "b", "A": "c"}}, "two replacements"),
        ({"words": "a", "edit": "e.py:f"}, "'edit' or 'words', not both"),
        ({"words": "a", "negatives": "pool.txt"}, "remove 'negatives'"),
        ({"words": "a", "path": "t.csv"}, "c.words: this key needs texts.*Set `column`"),
    ],
)
def test_invalid_words_are_rejected(open_pairs, keys, message):
    Path("t.csv").write_text("text,stars\na b,1\na c,2\n")
    with pytest.raises(InputError, match=message):
        open_pairs(["one", "one two", "two"], **keys)


def test_words_keep_their_spelling_in_yaml():
    text = """
    Concepts:
      listed: {words: [no, Off, 1.50, 007, null], limit: 5}
      mapped: {Words: {yes: no, 1: 2.0, never: }}
      single: {words: on}
      words: {paired: yes}
    """
    Path("c.yaml").write_text(text)
    config = read_config("c.yaml")
    assert config["Concepts"] == {
        "listed": {"words": ["no", "Off", "1.50", "007", "null"], "limit": 5},
        "mapped": {"Words": {"yes": "no", "1": "2.0", "never": None}},
        "single": {"words": "on"},
        "words": {"paired": True},
    }
    parsed = yaml.safe_load(
        text.replace("1: 2.0, ", "")
    )  # in Python, the keys True and 1 are equal
    del config["Concepts"]["mapped"]["Words"]["1"]
    assert restore_strings(parsed, config) == config
