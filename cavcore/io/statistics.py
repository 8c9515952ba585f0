"""HDF5 files that hold the partial result of one job of an analysis.

A file has a group for each table, and in it a group for each column, with one of these encodings:

- `numbers`: booleans, integers or floats, one for each record.
- `arrays` and `shapes`: NumPy arrays, flattened and concatenated.
- `bytes` and `shapes`: the same for byte strings.
- `distinct` and `indices`: anything else, as a JSON list of the distinct values and an index into
  it for each record. Names repeat often, so this keeps both the file and the loaded column small.
"""

import json
import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import h5py
import numpy as np

from cavcore.io.checksums import Integrity, verify_checksum
from cavcore.io.hdf5 import create_hdf5, open_hdf5
from cavcore.io.provenance import Provenance, make_damaged_error
from cavcore.utils.arrays import Array
from cavcore.utils.tables import PartialResult

_NUMBER_TYPES = ((bool, np.bool_), (int, np.integer), (float, np.floating))


def _convert_scalar(value: object) -> object:
    if not isinstance(value, np.generic):
        raise TypeError(
            f"A record's field holds a {type(value).__name__}, which cannot be stored. Use "
            "numbers, strings, None or lists, or an array in that field of every record."
        )
    return value.item()


def _write_column(group: h5py.Group, values: list[Any]) -> None:
    types = set(map(type, values))
    if any(all(issubclass(found, allowed) for found in types) for allowed in _NUMBER_TYPES):
        group["numbers"] = np.array(values)
    elif types == {np.ndarray}:
        group["arrays"] = np.concatenate([array.ravel() for array in values])
        group["shapes"] = np.array([array.shape for array in values], int)
    elif types == {bytes}:
        group["bytes"] = np.frombuffer(b"".join(values), np.uint8)
        group["shapes"] = np.array([[len(value)] for value in values])
    else:
        distinct: dict[str, int] = {}
        texts = map(json.JSONEncoder(default=_convert_scalar).encode, values)
        indices = [distinct.setdefault(text, len(distinct)) for text in texts]
        group["indices"] = np.array(indices, np.min_scalar_type(len(distinct)))
        group["distinct"] = f"[{','.join(distinct)}]"


def _split_arrays(flattened: Array, shapes: Array) -> Iterator[Array]:
    start = 0
    for shape in shapes.tolist():
        stop = start + math.prod(shape)
        yield flattened[start:stop].reshape(shape)
        start = stop


def _read_column(group: h5py.Group) -> list[Any]:
    data = {name: dataset[()] for name, dataset in group.items()}
    if "numbers" in data:
        return data["numbers"].tolist()
    if "arrays" in data:
        return list(_split_arrays(data["arrays"], data["shapes"]))
    if "bytes" in data:
        return [array.tobytes() for array in _split_arrays(data["bytes"], data["shapes"])]
    distinct = json.loads(data["distinct"])
    return [distinct[index] for index in data["indices"].tolist()]


def write_statistics(path: str | Path, result: PartialResult, provenance: Provenance) -> None:
    """Write `result` atomically, with a checksum."""
    with create_hdf5(path, provenance) as file:
        tables = file.create_group("tables", track_order=True)
        for table, columns in result.columns_by_table.items():
            group = tables.create_group(table, track_order=True)
            for name, values in columns.items():
                _write_column(group.create_group(name), values)


def read_statistics(path: str | Path) -> tuple[PartialResult, Provenance]:
    """Read what `write_statistics` wrote. Raise a `DamagedFileError` if it was modified."""
    if verify_checksum(Path(path)) is Integrity.MODIFIED:
        raise make_damaged_error(path, "its checksum does not match")
    result = PartialResult()
    with open_hdf5(path) as file:
        for table, group in file["tables"].items():
            result.add_columns(table, {name: _read_column(group[name]) for name in group})
        return result, Provenance.model_validate_json(file.attrs["provenance"])
