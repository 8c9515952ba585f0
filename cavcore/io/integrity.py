"""Verifying that the files in a study's output directory are unmodified.

The expected checksum is stored in the file if its format allows, as JSON, HDF5 and safetensors do.
The JSON record of an analysis has the digests of its CSV tables. Figures, pages and CAV files have
a stamp under state/stamps.
"""

from collections.abc import Iterable
from pathlib import Path

from cavcore.config.base import FrozenModel
from cavcore.io.checksums import Integrity, verify_checksum
from cavcore.io.provenance import DamagedFileError
from cavcore.io.records import read_record
from cavcore.utils.digests import compute_file_digest
from cavcore.utils.errors import InputError
from cavcore.utils.files import read_json_model, write_json_model

STAMP_DIRECTORY, OUTDATED_DIRECTORY = "state/stamps", "outdated"
_CACHE_FILE = "state/digests.json"

Signature = tuple[int, int, int]  # st_size, st_mtime_ns and st_ctime_ns


class Stamp(FrozenModel):
    """The key from which a figure, page or CAV file was built, and the digest of its content."""

    key: str
    shows: dict[str, str]  # the key of each analysis that it displays, or a CAV file's key
    content: str | None = None  # the file's SHA-256


class _Cache(FrozenModel):
    """What was computed from each file, and the file's signature at that time."""

    digests: dict[str, tuple[Signature, str]] = {}
    checksums: dict[str, tuple[Signature, Integrity]] = {}


def get_stamp_path(directory: Path, file: str) -> Path:
    """Return the path of the stamp of `file`, which is relative to `directory`."""
    return directory / STAMP_DIRECTORY / f"{file}.json"


def read_stamp(directory: Path, file: str) -> Stamp | None:
    """Return the stamp of `file`, or None if it is missing or invalid."""
    return read_json_model(get_stamp_path(directory, file), Stamp)


class Verifier:
    """Verifies existing files by their paths relative to `directory`.

    A file is read again only if its signature has changed, so large files cost one `stat` each.
    """

    def __init__(self, directory: Path) -> None:
        self._directory = directory
        self._saved_cache = read_json_model(directory / _CACHE_FILE, _Cache) or _Cache()
        self._digests = dict(self._saved_cache.digests)
        self._checksums = dict(self._saved_cache.checksums)
        self._table_digests: dict[tuple[str, Signature], dict[str, str]] = {}

    def _get_signature(self, file: str) -> Signature:
        status = (self._directory / file).stat()
        return status.st_size, status.st_mtime_ns, status.st_ctime_ns

    def get_digest(self, file: str) -> str:
        """Return the file's SHA-256 in hexadecimal."""
        signature = self._get_signature(file)
        if file not in self._digests or self._digests[file][0] != signature:
            self._digests[file] = signature, compute_file_digest(self._directory / file).hex()
        return self._digests[file][1]

    def _verify_checksum(self, file: str) -> Integrity:
        signature = self._get_signature(file)
        if file not in self._checksums or self._checksums[file][0] != signature:
            self._checksums[file] = signature, verify_checksum(self._directory / file)
        return self._checksums[file][1]

    def _verify_digest(self, file: str, expected_digest: str | None) -> Integrity:
        if expected_digest is None:
            return Integrity.UNKNOWN
        return Integrity.INTACT if self.get_digest(file) == expected_digest else Integrity.MODIFIED

    def _verify_record(self, file: str) -> Integrity:
        if (integrity := self._verify_checksum(file)) is not Integrity.UNKNOWN:
            return integrity
        try:
            record = read_record(self._directory / file)
        except DamagedFileError:
            return Integrity.MODIFIED
        # Up to cavcore 0.2, a record had neither a checksum nor the digests of its tables.
        return Integrity.MODIFIED if record.table_digests else Integrity.UNKNOWN

    def _get_table_digests(self, record_file: str) -> dict[str, str]:
        key = record_file, self._get_signature(record_file)
        if key not in self._table_digests:
            is_intact = self._verify_checksum(record_file) is Integrity.INTACT
            path = self._directory / record_file
            self._table_digests[key] = read_record(path).table_digests if is_intact else {}
        return self._table_digests[key]

    def _verify_table(self, file: str) -> Integrity:
        table, digests = Path(file), dict[str, str]()
        for path in filter(Path.is_file, (self._directory / table.parent).glob("*.json")):
            digests |= self._get_table_digests(table.with_name(path.name).as_posix())
        return self._verify_digest(file, digests.get(table.name))

    def verify(self, file: str) -> Integrity:
        """Verify a result with a fixed name, or its copy under outdated/."""
        name = file.removeprefix(f"{OUTDATED_DIRECTORY}/")
        if name.startswith("tables/"):
            return self._verify_table(file) if name.endswith(".csv") else self._verify_record(file)
        stamp = read_stamp(self._directory, name)
        return self._verify_digest(file, stamp.content if stamp else None)

    def _select_existing(self, files: Iterable[str]) -> list[str]:
        return [file for file in files if (self._directory / file).is_file()]

    def find_modified(self, files: Iterable[str]) -> list[str]:
        """Return the results that exist and are known to differ from what cavcore wrote."""
        return [f for f in self._select_existing(files) if self.verify(f) is Integrity.MODIFIED]

    def find_damaged(self, files: Iterable[str]) -> list[str]:
        """Return the files that exist and must embed a valid checksum, but do not."""
        existing = self._select_existing(files)
        return [file for file in existing if self._verify_checksum(file) is not Integrity.INTACT]

    def check_unmodified(self, files: Iterable[str]) -> None:
        """Raise `InputError` for the first of `files` that was modified."""
        if modified := self.find_modified(files):
            raise make_modified_error(self._directory / modified[0])

    def mark_intact(self, files: Iterable[str]) -> None:
        """Cache intermediate files that this run has written as intact, without reading them."""
        for file in self._select_existing(files):
            self._checksums[file] = self._get_signature(file), Integrity.INTACT

    def save_cache(self) -> None:
        """Store the digests and checksums of the files that still exist, if any has changed."""
        digests = {file: self._digests[file] for file in self._select_existing(self._digests)}
        checksums = {file: self._checksums[file] for file in self._select_existing(self._checksums)}
        cache = _Cache(digests=digests, checksums=checksums)
        if cache != self._saved_cache:
            write_json_model(self._directory / _CACHE_FILE, cache)
            self._saved_cache = cache


def make_modified_error(path: Path) -> InputError:
    """Return the error for a result that differs from what cavcore wrote."""
    return InputError(
        f"{path} is not the file that cavcore wrote: it was edited, truncated or replaced. Run the "
        f"study again, which rebuilds it and keeps this version under {OUTDATED_DIRECTORY}/."
    )


def check_tables_unmodified(paths: Iterable[str | Path]) -> None:
    """Verify files under a study's tables/, given by their full paths."""
    if tables := list(map(Path, paths)):
        Verifier(tables[0].parents[1]).check_unmodified(f"tables/{table.name}" for table in tables)
