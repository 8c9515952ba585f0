"""Listing the files of a set, and expanding patterns in the paths of concepts."""

from pathlib import Path

import pytest

from cavcore import InputError
from cavcore.datasets.paths import list_example_files


def test_a_directory_listing_skips_hidden_files_other_types_and_symlink_loops(tmp_path):
    Path("inner/.cache").mkdir(parents=True)
    Path("inner/loop").symlink_to(tmp_path)
    ignored = ("inner/.cache/c.png", ".DS_Store", "._b.PNG", "notes.txt", "Thumbs.db")
    for name in ("b.PNG", "inner/a.png", *ignored):
        Path(name).touch()
    assert list_example_files(tmp_path, None) == [tmp_path / "b.PNG", tmp_path / "inner/a.png"]


def test_a_pattern_expands_to_one_concept_per_match(make_study):
    for name in ("v1.0 [a]/train", "dots/train", ".cache/train", "__MACOSX", "random"):
        Path("t[1]", name).mkdir(parents=True)
    Path("t[1]/README.txt").touch()

    def expand_concepts(concepts):
        study = make_study(random="t[1]/random/", concepts=concepts)
        return {name: (concept.path, concept.limit) for name, concept in study.concepts.items()}

    assert expand_concepts("t[1]/*") == {
        "dots": ("t[1]/dots", 200),
        "v1.0 [a]": ("t[1]/v1.0 [a]", 200),
    }
    assert expand_concepts({"t[1]/*/train": {"limit": 5}, "dots": "custom"}) == {
        "dots": ("custom", 200),
        "v1.0 [a]": ("t[1]/v1.0 [a]/train", 5),
    }
    assert list(expand_concepts("t[1]/*.txt")) == ["README"]
    assert list(expand_concepts("bundled:shapes/*")) == ["circle", "square"]
    with pytest.raises(InputError, match=r"nothing matches 'x/\*'"):
        expand_concepts("x/*")
