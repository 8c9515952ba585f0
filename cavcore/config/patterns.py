"""Expanding path patterns, such as `textures/*`, to concepts and classes."""

import glob
import os
import unicodedata
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from cavcore.config.base import normalize_case
from cavcore.utils.errors import InputError

BUNDLED_DATA_DIRECTORY = Path(__file__).parents[1] / "data"
# Hidden files, and the directories that operating systems and tools create.
IGNORED_NAME_PREFIXES = (".", "__MACOSX", "__pycache__", "@eaDir")
_MAX_MATCH_COUNT = 20_000


def _iterate_matches(section: str, pattern: str) -> Iterator[tuple[str, str]]:
    """Yield the set name and path of each matching directory or, if there is none, each file."""
    if pattern.startswith("download:"):
        raise InputError(
            f"{section}: a download has no directories until it is fetched, so the pattern "
            f"{pattern.rstrip('/')!r} cannot be expanded. List the sets by name."
        )
    scheme = "bundled:" if pattern.startswith("bundled:") else ""
    root = BUNDLED_DATA_DIRECTORY if scheme else Path()
    parts = Path(pattern.removeprefix(scheme)).expanduser().parts
    wildcard_indices = [k for k, part in enumerate(parts) if "*" in part]
    # Only * is a wildcard.
    escaped = os.path.join(*(glob.escape(part).replace("[*]", "*") for part in parts))
    paths = [
        path
        for path in map(Path, glob.glob(escaped, root_dir=root))
        if not any(path.parts[k].startswith(IGNORED_NAME_PREFIXES) for k in wildcard_indices)
    ]
    directories = [path for path in paths if (root / path).is_dir()]
    if not 0 < len(directories or paths) <= _MAX_MATCH_COUNT:
        problem = f"over {_MAX_MATCH_COUNT:,} paths match" if paths else "nothing matches"
        raise InputError(
            f"{section}: {problem} {pattern.rstrip('/')!r}. Paths start at {Path.cwd()}."
        )
    for path in directories or paths:
        stem = path if directories else Path(str(path).removesuffix(".gz")).with_suffix("")
        name = "/".join(stem.parts[k] for k in wildcard_indices)
        yield unicodedata.normalize("NFC", name), f"{scheme}{path}"


def _get_value(mapping: Mapping[Any, Any], key: str) -> Any:
    """Look up a key case-insensitively, as the config is not validated yet."""
    return next((value for name, value in mapping.items() if normalize_case(name) == key), None)


def _get_path(entry: Any) -> Any:
    return _get_value(entry, "path") if isinstance(entry, Mapping) else entry


def _is_pattern(name: Any, entry: Any) -> bool:
    return isinstance(name, str) and "*" in name and "/" in name and _get_path(entry) is None


def _expand_section(section: str, sets: Any, pool_path: str | None) -> Any:
    patterns = [sets] if isinstance(sets, str) else sets
    if isinstance(patterns, list) and all(isinstance(p, str) and "*" in p for p in patterns):
        sets = {f"{pattern}/": {} for pattern in patterns}
    if not isinstance(sets, Mapping) or not any(_is_pattern(*entry) for entry in sets.items()):
        return sets
    explicit = {name: entry for name, entry in sets.items() if not _is_pattern(name, entry)}
    matched: dict[str, dict[str, Any]] = {}
    for pattern in (name for name in sets if name not in explicit):
        for name, path in sorted(_iterate_matches(section, pattern)):
            if name in matched:
                first_path = matched[name]["path"]
                raise InputError(f"{section}: {first_path} and {path} are both {name!r}.")
            if pool_path is None or os.path.realpath(path) != os.path.realpath(pool_path):
                matched[name] = {**(sets[pattern] or {}), "path": path}
    return matched | explicit


def expand_patterns(config: Any) -> Any:
    """Replace each path pattern in `concepts` and `classes` by one set for each match.

    A set is named after the path components that the wildcards match. An explicit set overrides a
    match of the same name, and the random pool's path is skipped.
    """
    if not isinstance(config, Mapping):
        return config
    pool = _get_path(_get_value(config, "random"))
    pool_path = os.path.expanduser(pool) if isinstance(pool, str) else None
    expanded = dict(config)
    for key, value in config.items():
        if normalize_case(key) in ("concepts", "classes"):
            expanded[key] = _expand_section(key, value, pool_path)
    return expanded
