"""Reading precomputed activations and gradients from HDF5 and .npz files."""

import os
import zipfile
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import h5py
import numpy as np

from cavcore.datasets.example_set import NUMERIC_DTYPE_KINDS
from cavcore.utils.arrays import Array
from cavcore.utils.errors import InputError, suggest_choices


def _open_file(path: Path) -> h5py.File | np.lib.npyio.NpzFile:
    try:
        if path.suffix.lower() != ".npz":
            # HDF5 opens a file twice in one process only with the same locking flags, so the
            # default flags are tried first. They fail on a file system without locks.
            with suppress(OSError):
                return h5py.File(path, "r")
            return h5py.File(path, "r", locking=False)
        if not zipfile.is_zipfile(path):
            raise ValueError("it is not an archive. If np.save wrote it, give it the suffix .npy")
        return np.lib.npyio.NpzFile(path)  # type: ignore[arg-type]
    except (OSError, ValueError, zipfile.BadZipFile) as error:
        raise InputError(f"{path} cannot be read: {error}") from error


def _get_array(arrays: Mapping[str, Any], source: Path | str, key: str) -> Any:
    try:
        return arrays[key]
    except (ValueError, zipfile.BadZipFile) as error:
        raise InputError(f"{source}: {key!r} cannot be read: {error}") from error


def _iterate_members(
    group: h5py.Group, prefix: str = "", ancestors: tuple[h5py.Group, ...] = ()
) -> Iterator[tuple[str, h5py.HLObject]]:
    """Yield each descendant of `group` with its name. Unlike `visititems`, this follows links."""
    for name in group:
        member = group.get(name)
        if member is None:
            raise InputError(f"{group.file.filename}: the link {prefix + name!r} has no target.")
        yield prefix + name, member
        if isinstance(member, h5py.Group) and member not in (*ancestors, group):
            yield from _iterate_members(member, f"{prefix}{name}/", (*ancestors, group))


def _list_array_names(file: h5py.File | np.lib.npyio.NpzFile) -> list[str]:
    if not isinstance(file, h5py.File):
        return list(file)
    return [name for name, member in _iterate_members(file) if isinstance(member, h5py.Dataset)]


def _find_virtual_source(dataset: h5py.Dataset, file_name: str) -> Path:
    """Search for a source file as HDF5 does, which silently reads zeros if it finds none."""
    owner = Path(dataset.file.filename)
    source = Path(owner.name if file_name == "." else file_name)
    for candidate in (owner.parent / source, owner.parent / source.name, source):
        if candidate.is_file():
            return candidate
    raise InputError(f"{owner}: the source {source} of {dataset.name!r} is missing.")


def _collect_linked_files(path: Path, files: set[Path]) -> None:
    files.add(path)
    with _open_file(path) as file:
        for _, member in _iterate_members(file):
            files.add(Path(member.file.filename))
            if not isinstance(member, h5py.Dataset):
                continue
            files.update(Path(name) for name, *_ in member.external or ())
            for source in member.virtual_sources() if member.is_virtual else ():
                if (source_file := _find_virtual_source(member, source.file_name)) not in files:
                    _collect_linked_files(source_file, files)


def find_linked_files(path: Path) -> list[Path]:
    """List the files that `path` refers to by HDF5 links, virtual datasets or external storage."""
    files: set[Path] = set()
    if path.suffix.lower() != ".npz":
        _collect_linked_files(path, files)
    return sorted({Path(os.path.relpath(file)) for file in files if not file.samefile(path)})


@dataclass(frozen=True)
class StoredArrays:
    """One array of shape (examples, ...) for each layer, in a file or in memory."""

    source: Path | str  # the file, or the config key of the arrays in memory
    prefix: str  # precedes the layer's name in the name of its array
    layers: list[str]
    in_memory: Mapping[str, Any] | None = None

    def __len__(self) -> int:
        return self._example_count

    @cached_property
    def _example_count(self) -> int:
        counts = {name: len(self.get_layer(name)) for name in self.layers}
        if len(set(counts.values())) > 1:
            raise InputError(
                f"{self.source}: its layers must have equally many examples, not {counts}."
            )
        return counts[self.layers[0]]

    def get_layer(self, name: str) -> Any:
        """Return the layer's array, which for HDF5 is a dataset that stays on disk.

        Raises InputError if the array is missing, is not numeric or has fewer than two axes.
        """
        key = self.prefix + name
        if name not in self.layers:
            hint = suggest_choices(key, (self.prefix + layer for layer in self.layers))
            raise InputError(f"{self.source} holds no {key!r}. {hint}")
        values = _get_array(self.in_memory or _open_file(Path(self.source)), self.source, key)
        if getattr(values, "ndim", 0) < 2 or values.dtype.kind not in NUMERIC_DTYPE_KINDS:
            raise InputError(
                f"{self.source}: {key!r} must be a numeric array of shape (examples, ...)."
            )
        return values


def open_stored_arrays(path: Path, group: str) -> StoredArrays:
    """Open the arrays named `<group>/<layer>`, where `group` is "activations" or "gradients"."""
    with _open_file(path) as file:
        names = _list_array_names(file)
    prefix = f"{group}/"
    layers = [name.removeprefix(prefix) for name in names if name.startswith(prefix)]
    if not layers:
        hint = suggest_choices(group, names)
        raise InputError(f"{path} holds no array named '{group}/<layer>'. {hint}")
    return StoredArrays(path, prefix, layers)


def read_array(path: Path, name: str) -> Array:
    """Read one array of the file into memory, such as the examples' group labels."""
    with _open_file(path) as file:
        if name not in (names := _list_array_names(file)):
            hint = suggest_choices(name, names)
            raise InputError(f"{path} holds no array named {name!r}. {hint}")
        return np.asarray(_get_array(file, path, name)[()])
