"""The header of every stored file: its format version and its provenance."""

import json
from collections.abc import Mapping
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, Self

from pydantic import BaseModel, JsonValue

from cavcore.config.base import FrozenModel
from cavcore.utils.errors import InputError
from cavcore.utils.versions import get_library_versions

FORMAT_VERSION = 1


class Provenance(FrozenModel):
    """When a file was written, and with which library versions and settings."""

    created: str
    versions: dict[str, str]
    settings: dict[str, JsonValue]

    @classmethod
    def from_settings(
        cls, settings: BaseModel, upstream_versions: Mapping[str, str] | None = None
    ) -> Self:
        """Record the current time and versions. `upstream_versions` are those of earlier jobs."""
        return cls(
            created=datetime.now(UTC).isoformat(timespec="seconds"),
            versions={**(upstream_versions or {}), **get_library_versions()},
            settings=settings.model_dump(mode="json"),
        )

    def make_header(self) -> dict[str, Any]:
        """Return the keys that every file has."""
        return {"format_version": FORMAT_VERSION, "provenance": self.model_dump()}


class DamagedFileError(InputError):
    """A stored file that cannot be parsed, or whose checksum does not match."""


def make_damaged_error(path: object, cause: object) -> DamagedFileError:
    """Return the error for an unreadable file, with `cause` in its message."""
    return DamagedFileError(f"{path} is damaged ({cause}). Delete it and run again to rebuild it.")


def check_format_version(path: object, header: Mapping[str, Any]) -> None:
    """Raise `InputError` if `header` has no format version, or one newer than `FORMAT_VERSION`."""
    if not isinstance(header, Mapping) or not str(header.get("format_version")).isdecimal():
        raise make_damaged_error(path, "it has no format version")
    if int(header["format_version"]) > FORMAT_VERSION:
        raise InputError(
            f"{path} has format version {header['format_version']}, and this cavcore reads up to "
            f"{FORMAT_VERSION}. Upgrade cavcore."
        )


def read_versioned_json(path: str | Path, **options: Any) -> dict[str, Any]:
    """Read a JSON file and check its format version. `options` are passed to `json.loads`."""
    try:
        content = json.loads(Path(path).read_bytes(), **options)
    except ValueError as error:
        raise make_damaged_error(path, error) from error
    check_format_version(path, content)
    return content
