"""Reading sets from text files and array files, and subsampling them."""

from pathlib import Path

import numpy as np
import pytest

from cavcore import InputError


@pytest.mark.parametrize("encoding", [None, "utf-8-sig", "utf8"])
@pytest.mark.parametrize("lines", [["It is ", " a b"], [" he", " she"]])
def test_a_line_keeps_its_spaces_and_its_number(open_set, encoding, lines):
    Path("t.txt").write_bytes("{}\r\n \r\n{}\r\n".format(*lines).encode("utf-8-sig"))
    examples = open_set("t.txt", encoding=encoding)
    assert list(examples.load_items()) == lines
    assert list(examples.selected_origins.values) == [1, 3]


def test_a_legacy_word_list_needs_its_encoding_and_is_stripped(load_items):
    Path("words.txt").write_bytes("café \r\n\r\n  naïve\r\n".encode("cp1252"))
    with pytest.raises(InputError, match="encoding: cp1252"):
        load_items("words.txt")
    assert load_items("words.txt", encoding="cp1252") == ["café", "naïve"]


def test_a_larger_limit_extends_the_random_sample(load_items):
    Path("t.txt").write_text("\n".join(map(str, range(100))))
    small, large = (set(load_items("t.txt", limit=limit)) for limit in (10, 30))
    assert (len(small), len(large)) == (10, 30)
    assert small < large
    assert small != set(map(str, range(10)))


def test_an_npy_file_with_the_suffix_npz_is_rejected(open_set):
    with open("a.npz", "wb") as file:
        np.save(file, np.ones((3, 2)))
    with pytest.raises(InputError, match=r"give it the suffix \.npy"):
        open_set("a.npz")
