"""The interface through which stages exchange data, in memory or in files."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol, TypeVar

from cavcore.config.base import FrozenModel

if TYPE_CHECKING:
    from cavcore.config.inputs import Setup
    from cavcore.extraction.metadata import SetMetadata, SetName, SetRows
    from cavcore.utils.arrays import Array

Value = TypeVar("Value")


class Shard(FrozenModel):
    """The rows of the examples `start:stop` of one set at one layer. Indices are the setup's."""

    file: str
    set_index: int
    layer_index: int
    start: int
    stop: int

    @property
    def row_count(self) -> int:
        """The number of examples."""
        return self.stop - self.start


class LayerFiles(FrozenModel):
    """The shards of all sets at one layer."""

    slug: str  # the layer's name in paths
    qualifier: str  # what tables add to the layer's name
    sets: list[list[str]]  # for each set, its shards in order

    @property
    def files(self) -> list[str]:
        """The shards of all sets."""
        return [file for files in self.sets for file in files]


class RowWriter(Protocol):
    """Fills one shard."""

    def write_rows(self, indices: Array, rows: Array, /) -> None:
        """Store `rows`, of the shape (examples, width), at the ascending `indices`."""

    def write_metadata(self, metadata: SetMetadata, outputs: Array, /) -> None:
        """Store the shard's metadata and the model's outputs, after the last rows."""


class Store(ABC):
    """Holds the outputs of stages under their paths relative to the study's directory."""

    def __init__(self) -> None:
        self._open_layers: dict[tuple[str, ...], Any] = {}

    @abstractmethod
    def save(self, file: str, value: object, write: Callable[[Path], None]) -> None:
        """Store `value` as `file`. A store on disk calls `write` with the file's path."""

    @abstractmethod
    def load(self, file: str, read: Callable[[Path], Value]) -> Value:
        """Return the value of `file`. A store on disk calls `read` with the file's path."""

    @abstractmethod
    def create_shard(
        self, shard: Shard, width: int, settings: Setup
    ) -> AbstractContextManager[RowWriter]:
        """Return a context that writes a shard. `settings` go into its provenance."""

    @abstractmethod
    def read_set(self, files: Sequence[str]) -> SetRows:
        """Return the metadata and the rows (examples, width) of a set, from its shards."""

    @abstractmethod
    def read_set_outputs(self, files: Sequence[str]) -> Array:
        """Return the model's outputs (examples, outputs) on a set, from its shards."""

    def read_sets(self, layer: LayerFiles) -> list[SetRows]:
        """Return the metadata and the rows of every set at `layer`."""
        return list(map(self.read_set, layer.sets))

    def read_outputs(self, layer: LayerFiles) -> dict[SetName, Array]:
        """Return the model's outputs on every set. They are the same at every `layer`."""
        return {
            self.read_set(files)[0].set_name: self.read_set_outputs(files) for files in layer.sets
        }

    def open_layer(self, layer: LayerFiles, create: Callable[[list[SetRows], str], Value]) -> Value:
        """Return `create(sets, qualifier)`, once for each layer, so stages share its caches."""
        if (key := tuple(layer.files)) not in self._open_layers:
            self._open_layers[key] = create(self.read_sets(layer), layer.qualifier)
        return self._open_layers[key]
