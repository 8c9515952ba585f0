"""The store of the workflow: HDF5, JSON and CSV files in the study's directory."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from cavcore.config.inputs import Setup
from cavcore.extraction.metadata import SetRows
from cavcore.io.activations import ShardWriter, read_outputs, read_set
from cavcore.io.hdf5 import create_hdf5
from cavcore.io.provenance import Provenance
from cavcore.pipeline.store import Shard, Store, Value
from cavcore.utils.arrays import Array


class FileStore(Store):
    """Reads under `directory`, and writes there too unless `output_directory` is given."""

    def __init__(self, directory: Path, output_directory: Path | None = None) -> None:
        super().__init__()
        self._directory, self._output_directory = directory, output_directory or directory

    def save(self, file: str, value: object, write: Callable[[Path], None]) -> None:
        """Write `file` with `write`."""
        write(self._output_directory / file)

    def load(self, file: str, read: Callable[[Path], Value]) -> Value:
        """Read `file` with `read`."""
        return read(self._directory / file)

    @contextmanager
    def create_shard(self, shard: Shard, width: int, settings: Setup) -> Iterator[ShardWriter]:
        """Create an HDF5 file that gets its name only if the block succeeds."""
        provenance = Provenance.from_settings(settings)
        with create_hdf5(self._output_directory / shard.file, provenance) as file:
            yield ShardWriter(file, shard.row_count, width)

    def read_set(self, files: Sequence[str]) -> SetRows:
        """Return a set's metadata, and rows that are read on demand."""
        return read_set([str(self._directory / file) for file in files])

    def read_set_outputs(self, files: Sequence[str]) -> Array:
        """Read the model's outputs on a set."""
        return read_outputs([str(self._directory / file) for file in files])
