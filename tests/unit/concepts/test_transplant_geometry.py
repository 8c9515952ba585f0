"""Properties of the windows and spans that transplants move."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn.metrics import roc_auc_score

from cavcore.concepts.transplants import spans, windows
from cavcore.concepts.transplants.detector import compute_auc
from cavcore.datasets.words import find_words, replace_spans

TEXTS = st.lists(st.sampled_from([*"ab.!? \n,'é猫。", "<br />"]), max_size=25).map("".join)
SIDES = st.tuples(st.integers(0, 19), st.integers(1, 20)).map(
    lambda x: slice(x[0], min(20, sum(x)))
)


@given(SIDES, SIDES)
def test_a_control_window_has_the_size_of_its_box_and_does_not_overlap_it(rows, columns):
    image = np.zeros((20, 20))
    image[rows, columns] = 1
    window = windows.find_control_window((rows, columns), image.shape)
    if window is None:
        assert all(max(x.start, 20 - x.stop) < x.stop - x.start for x in (rows, columns))
    else:
        np.testing.assert_array_equal(image[np.ix_(*window)], 0 * image[rows, columns], strict=True)


@given(*[st.lists(st.integers(0, 5), min_size=1, max_size=12)] * 2)
def test_the_auc_equals_that_of_scikit_learn(concept, negatives):
    expected = roc_auc_score([1] * len(concept) + [0] * len(negatives), concept + negatives)
    assert compute_auc(np.array(concept), np.array(negatives)) == pytest.approx(expected)


@given(TEXTS.filter(lambda text: text.replace("<br />", "").strip()))
def test_sentences_are_disjoint_and_hold_all_of_the_text(text):
    found = spans.find_sentences(text)
    assert np.all(np.diff(np.ravel(found)) >= 0)
    joined = "".join(text[start:stop] for start, stop in found)
    assert "".join(joined.split()) == "".join(text.replace("<br />", "").split())


@pytest.mark.parametrize(
    ("text", "word", "expected"),
    [
        ("An Oscar winner.", "Oscar", "An winner."),
        ("Oscar won.", "Oscar", "won."),
        ("It won an Oscar.", "Oscar", "It won an."),
        ("Q: Oscar\nA: ", "Oscar", "Q:\nA: "),
        ("first ‖ Oscar won", "Oscar", "first ‖ won"),
        ("first ‖ Oscar.", "Oscar", "first ‖ ."),
        ("first Oscar ‖ won", "Oscar", "first ‖ won"),
        ("我的猫很好", "猫", "我的很好"),
    ],
)
def test_removing_a_word_leaves_no_stray_space(text, word, expected):
    (span,) = (span for span in find_words(text) if text[slice(*span)] == word)
    assert replace_spans(text, [(span, "")]) == expected
