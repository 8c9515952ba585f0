"""Downloading, verifying and extracting an archive."""

import tarfile
import zipfile
import zlib
from pathlib import Path, PurePosixPath
from tempfile import TemporaryDirectory
from urllib.parse import urlparse

import pooch

from cavcore.config.inputs import Download
from cavcore.utils.errors import InputError
from cavcore.utils.files import StorageError, wrap_write_errors, write_atomically

# zipfile raises RuntimeError for a password, and for an unsupported compression method.
_ARCHIVE_ERRORS = (tarfile.TarError, zipfile.BadZipFile, zlib.error, EOFError, RuntimeError)


def _extract_archive(file: Path, directory: Path) -> None:
    if zipfile.is_zipfile(file) and file.suffix.lower() == ".zip":
        # `shutil.unpack_archive` would skip every member with ".." anywhere in its name.
        with zipfile.ZipFile(file) as zip_archive:
            for name in zip_archive.namelist():
                if ".." in PurePosixPath(name).parts:
                    raise zipfile.BadZipFile(f"{name!r} would be outside the destination")
            zip_archive.extractall(directory)
    elif tarfile.is_tarfile(file):
        with tarfile.open(file) as archive:
            archive.extractall(directory, filter="data")
    else:
        file.rename(directory / file.name)


def fetch_download(name: str, download: Download, target: Path) -> None:
    """Download the config entry `downloads.<name>` into the new directory `target`.

    An archive is extracted; any other file is moved there. Raises InputError if the transfer, the
    checksum or the extraction fails.
    """
    url, known_hash = download.url, f"sha256:{download.sha256}"
    file_name = PurePosixPath(urlparse(url).path).name or "download"
    with write_atomically(target) as directory:
        directory.mkdir()
        # The archive gets a separate directory, since one of its members may have the same name.
        with TemporaryDirectory(dir=directory) as archive_directory:
            try:
                with wrap_write_errors(target):
                    file = pooch.retrieve(
                        url, known_hash, file_name, archive_directory, progressbar=True
                    )
            except StorageError:
                raise
            except (OSError, ValueError) as error:
                raise InputError(
                    f"downloads.{name}: {url} could not be downloaded and verified: {error}\nIf "
                    f"you have an extracted copy, set downloads.{name} to its directory."
                ) from error
            try:
                _extract_archive(Path(file), directory)
            except _ARCHIVE_ERRORS as error:
                raise InputError(f"downloads.{name}: {url} cannot be extracted: {error}") from error
