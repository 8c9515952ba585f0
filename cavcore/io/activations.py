"""The HDF5 file of one shard of an example set at one layer: activations, or class gradients."""

import json
import math
import threading
from collections.abc import Sequence
from functools import cached_property, lru_cache
from typing import Any

import h5py
import numpy as np

from cavcore.extraction.metadata import SetMetadata, check_same_model
from cavcore.io.hdf5 import open_checked_file, open_hdf5, wrap_read_errors
from cavcore.io.provenance import make_damaged_error
from cavcore.utils.arrays import Array, compute_row_checksums

_CHUNK_ROW_COUNT = 16
_CHUNK_COLUMN_COUNT = 4096  # the Gram matrix is accumulated over blocks of this many columns
_MAX_CONTIGUOUS_WIDTH = 4 * _CHUNK_COLUMN_COUNT  # wider rows are stored in chunks
_MAX_OPEN_FILE_COUNT = 64


class _ChunkWriter:
    """Buffers rows until they fill a row of chunks, which HDF5 writes twice as fast.

    HDF5's chunk cache would do the same, but it crashes the process when the disk is full.
    """

    def __init__(self, dataset: h5py.Dataset) -> None:
        self._dataset = dataset
        self._row_count, width = dataset.shape
        self._column_starts = range(0, width, _CHUNK_COLUMN_COUNT)
        self._chunks = np.zeros((len(self._column_starts), *dataset.chunks), np.float32)
        self._pending: dict[int, dict[int, Array]] = {}  # rows by their chunk's start and offset

    def add_row(self, index: int, row: Array) -> None:
        chunk_height = self._chunks.shape[1]
        offset = index % chunk_height
        row_start = index - offset
        rows = self._pending.setdefault(row_start, {})
        rows[offset] = row
        if len(rows) == min(chunk_height, self._row_count - row_start):
            self._write_chunks(row_start, self._pending.pop(row_start))

    def _write_chunks(self, row_start: int, rows: dict[int, Array]) -> None:
        last_start = self._column_starts[-1]  # the last chunk may be only partly filled
        for offset, row in rows.items():
            self._chunks[:-1, offset] = row[:last_start].reshape(-1, _CHUNK_COLUMN_COUNT)
            self._chunks[-1, offset, : len(row) - last_start] = row[last_start:]
        for column_start, chunk in zip(self._column_starts, self._chunks, strict=True):
            self._dataset.id.write_direct_chunk((row_start, column_start), chunk)


class ShardWriter:
    """Writes a float32 matrix of shape (row_count, width) to a new file, in any order of rows."""

    def __init__(self, file: h5py.File, row_count: int, width: int) -> None:
        is_chunked = row_count > 0 and width > _MAX_CONTIGUOUS_WIDTH
        chunks = (min(row_count, _CHUNK_ROW_COUNT), _CHUNK_COLUMN_COUNT) if is_chunked else None
        self._file = file
        self._rows = file.create_dataset("rows", (row_count, width), np.float32, chunks=chunks)
        self._chunk_writer = _ChunkWriter(self._rows) if is_chunked else None
        self._checksums = np.zeros(row_count, np.uint32)

    def write_rows(self, indices: Array, rows: Array) -> None:
        """Write `rows` at the ascending `indices`. They may be buffered, so do not modify them."""
        if self._chunk_writer:
            for index, row in zip(indices.tolist(), rows, strict=True):
                self._chunk_writer.add_row(index, row)
        else:
            is_contiguous = indices[-1] - indices[0] == len(indices) - 1
            self._rows[slice(indices[0], indices[-1] + 1) if is_contiguous else indices] = rows
        self._checksums[indices] = compute_row_checksums(rows)

    def write_metadata(self, metadata: SetMetadata, outputs: Array) -> None:
        """Complete the file, after all rows. `outputs` has the model's outputs for each row."""
        self._file.create_dataset("outputs", data=outputs, fletcher32=outputs.size > 0)
        self._file["checksums"] = self._checksums
        self._file.attrs["facts"] = np.bytes_(json.dumps(metadata.model_dump()))


def read_set_metadata(path: str) -> SetMetadata:
    """Read the metadata of one shard."""
    with open_hdf5(path) as file:
        # cavcore 0.1 stored a set's role and name in the provenance.
        settings = json.loads(file.attrs["provenance"])["settings"]
        legacy_fields = {key: settings.get(key, "random") for key in ("role", "name")}
        return SetMetadata(**legacy_fields | json.loads(file.attrs["facts"]))


@lru_cache(maxsize=_MAX_OPEN_FILE_COUNT)
def _open_rows(shard: "_ShardReader") -> h5py.Dataset:
    """Return a shard's rows. The cache keeps the file open between blocks."""
    return open_checked_file(shard.path)["rows"]


class _ShardReader:
    def __init__(self, path: str) -> None:
        self.path, self._lock = path, threading.Lock()
        self._read_column_count, self._checksums = 0, np.zeros(1, np.uint32)

    def read_columns(self, columns: slice) -> Array:
        """Read a block of columns, and verify the checksums once the blocks cover whole rows."""
        with wrap_read_errors(self.path):
            rows = _open_rows(self)
            block = rows[:, columns]
            block_checksums = compute_row_checksums(block)
            with self._lock:
                self._read_column_count += block.shape[1]
                self._checksums = self._checksums + block_checksums
                if self._read_column_count == rows.shape[1]:
                    if not np.array_equal(self._checksums, rows.file["checksums"][:]):
                        raise make_damaged_error(self.path, "its checksums do not match")
                    self._read_column_count, self._checksums = 0, np.zeros(1, np.uint32)
        return block


class StoredRows:
    """The shards of a set as one matrix of shape (examples, width). Files are opened lazily."""

    dtype = np.dtype(np.float32)

    def __init__(self, paths: Sequence[str], metadata: SetMetadata) -> None:
        self._shards = [_ShardReader(path) for path in paths]
        self.shape = metadata.examples, math.prod(metadata.shape)

    @cached_property
    def _row_starts(self) -> Array:
        return np.cumsum([0, *(read_set_metadata(shard.path).examples for shard in self._shards)])

    def __getitem__(self, index: Any) -> Array:
        """Read one row by its index, or a block of columns as `[:, columns]`."""
        if isinstance(index, tuple):
            blocks = [shard.read_columns(index[1]) for shard in self._shards]
            return blocks[0] if len(blocks) == 1 else np.concatenate(blocks)
        shard_index = int(np.searchsorted(self._row_starts, index, side="right")) - 1
        shard = self._shards[shard_index]
        with wrap_read_errors(shard.path):
            return _open_rows(shard)[index - self._row_starts[shard_index]]


def read_outputs(paths: Sequence[str]) -> Array:
    """Read the model's outputs on a set's examples from its shards."""
    outputs = []
    for path in paths:
        with open_hdf5(path) as file:
            outputs.append(file["outputs"][:])
    return np.concatenate(outputs)


def read_set(paths: Sequence[str]) -> tuple[SetMetadata, StoredRows]:
    """Open a set's shards. Raise `InputError` if they come from different models."""
    shard_metadata = list(map(read_set_metadata, paths))
    check_same_model(shard_metadata)
    metadata = SetMetadata.from_shards(shard_metadata)
    return metadata, StoredRows(paths, metadata)
