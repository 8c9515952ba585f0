"""The sampling units of a study's sets, which every interval and test uses."""

import math
from collections.abc import Iterable, Sequence
from functools import partial
from typing import Any

import numpy as np

from cavcore.concepts.layer import POOL
from cavcore.extraction.metadata import SetMetadata, SetName, SetRows
from cavcore.stats.units import PoolProfile, detect_units, join_labels
from cavcore.utils.arrays import Array
from cavcore.utils.threads import make_slices

_SKETCH_WIDTH = 127  # a prime, so that no axis of a layer folds onto itself
_MIN_CHANNEL_COUNT = 16
_BLOCK_VALUE_COUNT, _MIN_BLOCK_WIDTH = 1 << 23, 4096


def _sum_columns(rows: Any, channel_count: int, run_length: int) -> Array:
    """Sum by channel. Column j belongs to channel j // `run_length` % `channel_count`."""
    sums = np.zeros((rows.shape[0], channel_count))
    step = run_length * max(1, max(_MIN_BLOCK_WIDTH, _BLOCK_VALUE_COUNT // len(sums)) // run_length)
    for columns in make_slices(rows.shape[1], step):
        block = np.asarray(rows[:, columns])
        if run_length > 1:
            block = block.reshape(len(block), -1, run_length).sum(axis=2)
        first = columns.start // run_length % channel_count
        for start in range(-first, block.shape[1], channel_count):
            part = block[:, max(0, start) : start + channel_count]
            sums[:, max(0, -start) :][:, : part.shape[1]] += part
    return sums


def sketch_rows(metadata: SetMetadata, rows: Any) -> Array:
    """Reduce each row to a few values. Positions are summed, so that crops of a photo agree."""
    axis = metadata.channel_axis if len(metadata.shape) > 1 else None
    if axis is not None and metadata.shape[axis] >= _MIN_CHANNEL_COUNT:
        rows = _sum_columns(rows, metadata.shape[axis], math.prod(metadata.shape[axis + 1 :]))
    return _sum_columns(rows, min(_SKETCH_WIDTH, rows.shape[1]), 1)


class SamplingUnits:
    """Examples share a unit if they share a group, or if they are near-duplicates at any layer."""

    def __init__(self, layers: Sequence[Sequence[SetRows]]) -> None:
        self._layers = [
            {metadata.set_name: (metadata, rows) for metadata, rows in sets} for sets in layers
        ]
        self._labels: dict[SetName, Array] = {}
        self._pools = [PoolProfile(partial(sketch_rows, *sets[POOL])) for sets in self._layers]

    def _detect_in_layer(self, layer_index: int, name: SetName) -> Array:
        sets = self._layers[layer_index]
        with np.errstate(invalid="ignore", over="ignore"):
            sketch = sketch_rows(*sets[name])
        if not np.isfinite(sketch).all():  # the check of the layer reports the example
            return np.arange(len(sketch))
        # A class's rows are gradients, which the pool's activations say nothing about.
        reference = PoolProfile(lambda: sketch) if name[0] == "class" else self._pools[layer_index]
        return detect_units(sketch, sets[name][0].inputs, reference)

    def _get_declared_groups(self, name: SetName) -> list[Array]:
        """Return the set's groups. A side of given pairs without any uses those of the other."""
        sets, (role, concept) = self._layers[0], name
        groups = sets[name][0].groups
        if role in ("concept", "negatives") and sets["concept", concept][0].design.is_given:
            groups = groups or sets["concept", concept][0].groups
            groups = groups or sets["negatives", concept][0].groups
        return [np.array(groups)] if groups else []

    def _find_labels(self, name: SetName) -> Array:
        metadata, groups = self._layers[0][name][0], self._get_declared_groups(name)
        if metadata.design.is_derived:  # each example is an edit of its negative
            return join_labels(*groups) if groups else self.get_labels(("negatives", name[1]))
        detected = (self._detect_in_layer(k, name) for k in range(len(self._layers)))
        labels = join_labels(*groups, *detected)
        if name[0] == "negatives" and not labels.any():
            concept = self._layers[0]["concept", name[1]][0]
            # One partner for all is a fixed baseline, not a sample.
            if concept.design.evidence == "paired" and not concept.design.is_derived:
                return np.arange(len(labels))
        return labels

    def get_labels(self, name: SetName) -> Array:
        """Return the unit of each example of the set, numbered from 0."""
        if name not in self._labels:
            self._labels[name] = self._find_labels(name)
        return self._labels[name]

    def stack_labels(self, names: Iterable[SetName]) -> Array:
        """Return the labels of several sets, concatenated. Each set's labels start at 0."""
        return np.concatenate(list(map(self.get_labels, names)))
