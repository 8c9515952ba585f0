"""Resolving the paths of example sets, and listing their files.

The workflow imports this module while it plans a run, so it must load without NumPy.
"""

import fnmatch
import os
import unicodedata
from pathlib import Path
from typing import NamedTuple

from cavcore.config.inputs import Download, ExampleSet, NamedSet, Setup
from cavcore.config.patterns import BUNDLED_DATA_DIRECTORY, IGNORED_NAME_PREFIXES
from cavcore.config.study import Study
from cavcore.utils.errors import InputError, format_values, suggest_choices

IMAGE_SUFFIXES = frozenset(
    ".jpg .jpeg .jpe .jfif .png .webp .gif .bmp .tif .tiff .ppm .pgm .avif .jp2 .heic .heif".split()  # noqa: SIM905
)
TABLE_SUFFIXES = (".csv", ".tsv", ".parquet", ".jsonl", ".ndjson", ".xlsx")
FILE_SUFFIXES = (".txt", *TABLE_SUFFIXES, ".npy", ".npz", ".h5", ".hdf5")

_MAX_FILE_COUNT = 2_000_000
_CHECKSUM_PREFIX_LENGTH = 12  # in the directory name of a download
_CUB_LABEL_FILE = "image_attribute_labels.txt"
_CUB_REQUIRED_FILES = ("images.txt", "attributes.txt")
_CUB_SPLIT_FILE = "train_test_split.txt"


def get_suffix(path: Path) -> str:
    """Return the lowercase suffix of `path`, ignoring a final `.gz`."""
    return Path(path.name.lower().removesuffix(".gz")).suffix


def _raise_error(error: OSError) -> None:
    raise error


def list_visible_files(directory: Path) -> list[Path]:
    """List the files below `directory` that are not hidden, in a platform-independent order."""
    files: list[str] = []
    visited = set()
    for parent, subdirectories, names in os.walk(directory, followlinks=True, onerror=_raise_error):
        visited.add(os.path.realpath(parent))
        subdirectories[:] = [
            name
            for name in sorted(subdirectories)
            if not name.startswith(IGNORED_NAME_PREFIXES)
            and os.path.realpath(os.path.join(parent, name)) not in visited
        ]
        files += [os.path.join(parent, name) for name in names if not name.startswith(".")]
        if len(files) > _MAX_FILE_COUNT:
            raise InputError(
                f"{directory} contains over {_MAX_FILE_COUNT:,} files. Use a subdirectory."
            )
    files.sort(key=lambda file: unicodedata.normalize("NFC", file))
    return [Path(file) for file in files]


def _find_cub_metadata_files(label_file: Path) -> list[Path]:
    """Return the image list, the attribute list and, if it exists, the split of a CUB dataset."""
    directories = Path(os.path.abspath(label_file)).parents[:3]
    files = []
    for name in (*_CUB_REQUIRED_FILES, _CUB_SPLIT_FILE):
        if file := next(filter(Path.is_file, (parent / name for parent in directories)), None):
            files.append(Path(os.path.relpath(file)))
        elif name in _CUB_REQUIRED_FILES:
            raise InputError(f"{label_file} needs {name}, in its directory or up to two levels up.")
    return files


def list_example_files(path: Path, pattern: str | None) -> list[Path]:
    """List the files of the set at `path`. Raises InputError if there are none.

    For a directory, these are the files that match `pattern`, or by default its images. For a
    file, they are that file and then any metadata files that its format needs.
    """
    if not path.exists():
        raise InputError(f"{path} does not exist. Relative paths start at {Path.cwd()}.")
    if not path.is_dir():
        if get_suffix(path) not in FILE_SUFFIXES:
            raise InputError(
                f"{path} has an unsupported file type. Use a directory of images, or a file with "
                f"one of the suffixes {', '.join(FILE_SUFFIXES)}."
            )
        is_cub = path.name.lower() == _CUB_LABEL_FILE
        return [path, *_find_cub_metadata_files(path)] if is_cub else [path]
    all_files = list_visible_files(path)
    if pattern:
        files = [file for file in all_files if fnmatch.fnmatch(file.name.lower(), pattern.lower())]
    else:
        files = [file for file in all_files if file.suffix.lower() in IMAGE_SUFFIXES]
    if not files:
        names = format_values((file.name for file in all_files), 3)
        found = f"contains only {names}" if all_files else "is empty"
        expected = f"files that match {pattern!r}" if pattern else "images"
        raise InputError(f"{path} has no {expected}; it {found}. Add files, or correct the path.")
    return files


class DownloadReference(NamedTuple):
    """A parsed path of the form `download:<name>/<subpath>`."""

    name: str
    entry: Download | str  # the value of `downloads.<name>`: an archive or a local directory
    subpath: str


class PathResolver:
    """Resolves the `bundled:`, `download:` and `~` prefixes in a study's paths.

    Downloads are stored below `output_directory`.

    Attributes
    ----------
    setups
        The setup of each model, with resolved paths.
    downloads
        The target directory of each download that a set uses.
    """

    def __init__(self, study: Study, output_directory: Path) -> None:
        self._study, self._output_directory = study, output_directory
        self.downloads: dict[str, Path] = {}
        sets = [named.replace(examples=self._resolve_path(named)) for named in study.sets]
        self.setups: dict[str, Setup] = {}
        for name, setup in study.setups.items():
            table = setup.training_set and self._resolve_path(setup.training_set)
            self.setups[name] = setup.replace(model=setup.model.replace(table=table), sets=sets)

    def find_download(self, named: NamedSet) -> DownloadReference | None:
        """Parse a `download:` path, or return None. Raises InputError for an unknown name."""
        scheme, _, location = (named.examples.path or "").partition(":")
        if scheme != "download":
            return None
        name, _, subpath = location.partition("/")
        if name not in self._study.downloads:
            raise InputError(
                f"{named.config_key}: there is no download {name!r} under 'downloads'. "
                + suggest_choices(name, self._study.downloads)
            )
        return DownloadReference(name, self._study.downloads[name], subpath)

    def _resolve_path(self, named: NamedSet) -> ExampleSet:
        scheme, _, location = (named.examples.path or "").partition(":")
        if reference := self.find_download(named):
            name, entry, subpath = reference
            if isinstance(entry, Download):
                version = entry.sha256[:_CHECKSUM_PREFIX_LENGTH]
                self.downloads[name] = self._output_directory / "downloads" / name / version
                path = self.downloads[name] / subpath
            else:
                path = Path(entry).expanduser() / subpath
        elif scheme == "bundled":
            path = BUNDLED_DATA_DIRECTORY / location
        else:
            path = Path(named.examples.path or "").expanduser()
        return named.examples.replace(path=str(path))
