"""Opening and creating cavcore's HDF5 files."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import h5py

from cavcore.io.checksums import PLACEHOLDER, USER_BLOCK_BYTES, write_checksummed
from cavcore.io.provenance import Provenance, check_format_version, make_damaged_error
from cavcore.utils.errors import InputError

# Files are immutable after their atomic rename, so locking, which fails on many cluster file
# systems, is disabled. So is the chunk cache, as each chunk is accessed once.
_FILE_OPTIONS = {"locking": False, "rdcc_nbytes": 0}
# The 1.10 format has checksums on all metadata.
_CREATION_OPTIONS = {"libver": ("v110", "v110"), "userblock_size": USER_BLOCK_BYTES}


@contextmanager
def create_hdf5(path: str | Path, provenance: Provenance) -> Iterator[h5py.File]:
    """Create a file atomically, and add its format version, provenance and checksum on success."""
    with write_checksummed(path) as temporary_path:
        with h5py.File(temporary_path, "w", **_CREATION_OPTIONS, **_FILE_OPTIONS) as file:
            yield file
            file.attrs.update(
                provenance.make_header() | {"provenance": provenance.model_dump_json()}
            )
        with open(temporary_path, "r+b") as user_block:
            user_block.write(PLACEHOLDER.encode())


@contextmanager
def wrap_read_errors(path: str | Path) -> Iterator[None]:
    """Raise `DamagedFileError` for `path` if the block fails to read it."""
    try:
        yield
    except InputError:
        raise
    except (OSError, KeyError, RuntimeError, ValueError) as error:
        raise make_damaged_error(path, error) from error


def open_checked_file(path: str | Path) -> h5py.File:
    """Open a file for reading and check its format version. The caller closes it."""
    file = h5py.File(path, "r", **_FILE_OPTIONS)
    check_format_version(path, file.attrs)
    return file


@contextmanager
def open_private_handle(path: str | Path) -> Iterator[h5py.File]:
    """Open a file that the user may have open too.

    By its path, HDF5 refuses to open a file twice in one process with different locking flags.
    """
    with wrap_read_errors(path), open(path, "rb") as raw_file, h5py.File(raw_file, "r") as file:
        yield file


@contextmanager
def open_hdf5(path: str | Path) -> Iterator[h5py.File]:
    """Open a file for reading. Read errors in the block raise `DamagedFileError`."""
    with wrap_read_errors(path), open_checked_file(path) as file:
        yield file
