"""A minimal analysis, from its tasks to its table."""

from dataclasses import dataclass
from functools import partial

import numpy as np
import pytest

from cavcore.analyses.base import CavAnalysis, Scope, Task
from cavcore.concepts.reduced_layer import ReducedLayer
from cavcore.config.options import Options
from cavcore.extraction.metadata import SetMetadata
from cavcore.utils.tables import Record


@dataclass(frozen=True)
class Length(Record):
    table = "lengths"
    length: float


class Lengths(CavAnalysis):
    tables = ("lengths",)

    def make_tasks(self, layer):
        for concept in layer.concepts:
            for method in self.methods:
                contrast = layer.make_contrast(concept, method, self, runs=10)
                yield Task(partial(compute_length, contrast), concept, method)


def compute_length(contrast):
    return [Length(contrast.cavs.norms.mean())]


@pytest.mark.parametrize("shard_count", [1, 3])
def test_rows_are_labeled_and_ordered_for_any_shard_count(shard_count):
    values = {("random", "random"): [0, 0], ("concept", "a"): [3, 4], ("concept", "z"): [0, 2]}
    sets = [
        (
            SetMetadata(role=role, name=name, layer="x", examples=5, shape=(2,)),
            np.full((5, 2), v, float),
        )
        for (role, name), v in values.items()
    ]
    layer, scope = ReducedLayer.from_sets(sets), Scope(concepts=["z", "a"], classes=[])
    analysis = Lengths.from_options(Options(cav={"methods": ["dom"]}), scope)
    parts = [analysis.compute_shard(layer, shard, shard_count) for shard in range(shard_count)]
    columns, rows = analysis.build_tables({"": parts}, scope)["lengths"]
    assert columns == ["layer", "concept", "method", "length"]
    assert list(rows) == [("x", "z", "dom", pytest.approx(2)), ("x", "a", "dom", pytest.approx(5))]
