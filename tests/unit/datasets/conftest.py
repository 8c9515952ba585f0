"""Fixtures for the tests of example sets."""

import pytest

from cavcore.config.inputs import ExampleSet, NamedSet
from cavcore.config.study import load_study
from cavcore.datasets.loading import SetLoader


@pytest.fixture(autouse=True)
def enter_temporary_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="session")
def open_set():
    """Return a function that opens the set at a path as the concept `c`."""

    def open_concept(path, **options):
        spec = ExampleSet(path=str(path), **options)
        return SetLoader(0).open_set(NamedSet(role="concept", name="c", examples=spec))

    return open_concept


@pytest.fixture(scope="session")
def load_items(open_set):
    """Return a function that loads the set at a path: a `Table`, or else a list."""

    def load_concept(path, **options):
        examples = open_set(path, **options)
        return examples.load_items() if examples.kind == "rows" else list(examples.load_items())

    return load_concept


@pytest.fixture(scope="session")
def make_study():
    """Return a function that adds the given keys to a config whose model is never loaded."""
    base_config = {
        "name": "study",
        "model": {"source": "python", "name": "unused.py:build"},
        "layers": [0],
        "classes": {"k": {"index": 0}},
    }
    return lambda **keys: load_study(base_config | keys)
