"""The table of the examples that each concept moves most."""

import numpy as np

from cavcore.analyses import example_effects
from cavcore.analyses.base import Scope
from cavcore.analyses.effects.records import PairChanges
from cavcore.io.tables import to_dataframe
from cavcore.utils.tables import PartialResult

CHANGES = np.array([[1.0, 0.3], [-3, 0.1], [2, -0.2]])
RECORDS = [
    PairChanges(["k", "j"], ["007", "b", "c"], np.array([7, 8, 9]), factor * CHANGES, concept=name)
    for name, factor in (("a", 1), ("z", 2))
]


def build_table(records, models=("",)):
    scope = Scope(models=[*filter(None, models)], concepts=["z", "a"], classes=["k", "j"])
    parts = {model: [PartialResult(records)] for model in models}
    tables = example_effects.ExampleEffects().build_tables(parts, scope)
    return to_dataframe(tables["example_effects"])


def test_rows_descend_in_magnitude_within_concept_and_class():
    table = build_table(RECORDS)
    assert list(table.concept + table["class"]) == [*np.repeat(["zk", "zj", "ak", "aj"], 3)]
    assert table.tail(6)[["example", "effect", "example_index", "rank"]].values.tolist() == [
        *(["b", -3, 8, 1], ["c", 2, 9, 2], ["007", 1, 7, 3]),
        *(["007", 0.3, 7, 1], ["c", -0.2, 9, 2], ["b", 0.1, 8, 3]),
    ]


def test_a_large_table_keeps_the_largest_changes_of_each_model(monkeypatch):
    monkeypatch.setattr(example_effects, "_MAX_ROW_COUNT", 12)
    table = build_table(RECORDS, ["old", "new"])
    assert list(table.model) == ["old"] * 4 + ["new"] * 4
    assert list(table.effect) == [-6, 0.6, -3, 0.3] * 2


def test_a_study_without_pairs_has_the_same_header():
    for models in ([""], ["old", "new"]):
        assert list(build_table([], models)) == list(build_table(RECORDS, models))
