"""Scheduling the stages of a study in memory."""

from types import SimpleNamespace

import pytest

from cavcore.pipeline.memory_store import MemoryStore

STAGES = {
    name: SimpleNamespace(inputs=inputs, outputs=outputs)
    for name, inputs, outputs in [
        ("tabulate", ["fits", "effects"], ["record", "table"]),
        ("fit", ["gram"], ["fits"]),
        ("measure", ["shard"], ["effects"]),
        ("export", ["gram", "shard"], ["cavs"]),
        ("reduce", ["shard"], ["gram"]),
        ("extract", [], ["shard"]),
    ]
}


@pytest.mark.parametrize(
    ("stored_files", "targets", "expected"),
    [
        ("", "tabulate", "extract reduce fit measure tabulate"),
        ("", "export reduce fit", "extract reduce export fit"),
        ("shard gram effects", "tabulate", "fit tabulate"),
        ("fits effects record", "tabulate", "tabulate"),
        ("record table", "tabulate", ""),
    ],
)
def test_pending_stages_are_ordered_and_exclude_finished_ones(stored_files, targets, expected):
    store = MemoryStore()
    store.values = dict.fromkeys(stored_files.split())
    pending = store.list_pending_stages(map(STAGES.get, targets.split()), STAGES.values())
    assert pending == [STAGES[name] for name in expected.split()]
