"""The store of `run_study`, and the scheduling of stages that Snakemake does for the workflow."""

import tempfile
from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import Any

import numpy as np

from cavcore.config.inputs import Setup
from cavcore.extraction.metadata import SetMetadata, SetRows
from cavcore.pipeline.stages import Stage
from cavcore.pipeline.store import Shard, Store, Value
from cavcore.utils.arrays import Array

_MAX_LAYER_BYTES = 1 << 28  # the rows of a larger layer go to a temporary file


def _allocate_rows(row_count: int, width: int) -> Array:
    if 4 * row_count * width <= _MAX_LAYER_BYTES:
        return np.empty((row_count, width), np.float32)
    with tempfile.TemporaryFile() as file:
        return np.asarray(np.memmap(file, np.float32, shape=(row_count, width)))


class _MemoryShard:
    metadata: SetMetadata
    outputs: Array

    def __init__(self, rows: Array) -> None:
        self.rows = rows

    def write_rows(self, indices: Array, rows: Array) -> None:
        self.rows[indices] = rows

    def write_metadata(self, metadata: SetMetadata, outputs: Array) -> None:
        self.metadata, self.outputs = metadata, outputs


class MemoryStore(Store):
    """Holds Python objects. Each set is one shard, for which `allocate_layer` makes room."""

    def __init__(self) -> None:
        super().__init__()
        self.values: dict[str, Any] = {}
        self._buffers: dict[str, Array] = {}

    def allocate_layer(self, shards: Sequence[Shard], width: int) -> None:
        """Allocate one array for the `shards` of a layer, so that it needs at most one file."""
        ends = np.cumsum([shard.row_count for shard in shards])
        buffers = np.split(_allocate_rows(int(ends[-1]), width), ends[:-1])
        self._buffers.update(zip((shard.file for shard in shards), buffers, strict=True))

    def save(self, file: str, value: object, write: Callable[[Path], None]) -> None:
        """Keep `value`."""
        self.values[file] = value

    def load(self, file: str, read: Callable[[Path], Value]) -> Value:
        """Return the value that was saved as `file`."""
        return self.values[file]

    def create_shard(
        self, shard: Shard, width: int, settings: Setup
    ) -> AbstractContextManager[_MemoryShard]:
        """Return a writer into the shard's part of its layer's array."""
        self.values[shard.file] = _MemoryShard(self._buffers.pop(shard.file))
        return nullcontext(self.values[shard.file])

    def read_set(self, files: Sequence[str]) -> SetRows:
        """Return a set's metadata and its rows."""
        (file,) = files
        return self.values[file].metadata, self.values[file].rows

    def read_set_outputs(self, files: Sequence[str]) -> Array:
        """Return the model's outputs on a set."""
        (file,) = files
        return self.values[file].outputs

    def list_pending_stages(self, targets: Iterable[Stage], stages: Iterable[Stage]) -> list[Stage]:
        """Return the `targets` that lack an output, each after the `stages` that it waits for."""
        producers = {file: stage for stage in stages for file in stage.outputs}
        available, pending = set(self.values), list[Stage]()

        def add_stage(stage: Stage) -> None:
            for file in stage.inputs:
                if file not in available:
                    add_stage(producers[file])
            available.update(stage.outputs)
            pending.append(stage)

        for target in targets:
            if not available.issuperset(target.outputs):
                add_stage(target)
        return pending
