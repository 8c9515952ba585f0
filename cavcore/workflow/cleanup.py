"""Deleting the intermediate files that the study no longer needs, and those of killed jobs."""

import re
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path

from cavcore.utils.digests import KEY_PATTERN
from cavcore.utils.files import remove_path

# By directory. Only names that match are ever deleted; any other file is the user's.
_INTERMEDIATE_PATTERNS = {
    "activations": rf"[^/]+/[^/]+/{KEY_PATTERN}/\d+\.h5|manifests/{KEY_PATTERN}\.json",
    "gram": rf"[^/]+/{KEY_PATTERN}/gram\.h5",
    "statistics": rf"[^/]+/[^/]+/{KEY_PATTERN}/\d+\.(h5|json)",  # JSON up to cavcore 0.3
    "model": rf"{KEY_PATTERN}/model\.safetensors",
    # The bookkeeping of cavcore 0.1.
    "state": r"(scores|relative|variability|cavs|figures|report|report\.done)\.json",
    "tables": r"cavs\.json",
    **dict.fromkeys(("cavs", "figures"), r"\.snakemake_timestamp"),
}
_PARTIAL_FILE = re.compile(r"\.(.+)\.[0-9a-f]{8}\.partial")
_JOB_FILE = re.compile(
    rf"(extract|gram|measure\w*|illustrate|fit_\w+|train)(\..+)?\.(?P<key>{KEY_PATTERN})"
    r"(\.\d+)?\.(log|error|tsv)"
)


def _remove_with_empty_parents(path: Path, directory: Path) -> None:
    remove_path(path)
    with suppress(OSError):  # at the first parent that is not empty
        for parent in path.relative_to(directory).parents[:-1]:
            (directory / parent).rmdir()


def remove_unused_files(directory: Path, used_files: Collection[str]) -> None:
    """Delete the intermediate files that are not among `used_files`, and their jobs' logs."""
    for subdirectory, pattern in _INTERMEDIATE_PATTERNS.items():
        for path in list((directory / subdirectory).rglob("*")):
            name = path.relative_to(directory / subdirectory).as_posix()
            if re.fullmatch(pattern, name) and f"{subdirectory}/{name}" not in used_files:
                _remove_with_empty_parents(path, directory)
    used_keys = {key for file in used_files for key in re.findall(KEY_PATTERN, file)}
    for path in (*directory.glob("logs/*"), *directory.glob("benchmarks/*")):
        if (match := _JOB_FILE.fullmatch(path.name)) and match["key"] not in used_keys:
            remove_path(path)


def remove_partial_files(directory: Path) -> None:
    """Delete what killed jobs were writing. No job of the study may be running."""
    patterns = ["", "downloads/*/", *(f"{name}/**/" for name in _INTERMEDIATE_PATTERNS)]
    for path in [path for pattern in patterns for path in directory.glob(f"{pattern}.*.partial")]:
        if _PARTIAL_FILE.fullmatch(path.name):
            _remove_with_empty_parents(path, directory)
