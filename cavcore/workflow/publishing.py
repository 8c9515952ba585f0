"""Publishing the results with fixed names, and withdrawing them without losing a user's edit.

Each figure, CAV file and page has a stamp with the file's key, the keys of what it shows, and a
digest of its content. To withdraw a result is to move it to outdated/ until it is made again. To
back one up is to give it a name there that cavcore never deletes.
"""

import filecmp
import re
import shutil
import uuid
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

from cavcore.config.base import FrozenModel
from cavcore.io.checksums import Integrity
from cavcore.io.integrity import (
    OUTDATED_DIRECTORY,
    STAMP_DIRECTORY,
    Stamp,
    Verifier,
    get_stamp_path,
    read_stamp,
)
from cavcore.io.provenance import Provenance
from cavcore.utils.digests import compute_file_digest
from cavcore.utils.files import (
    read_json_model,
    wrap_write_errors,
    write_atomically,
    write_json_model,
)

FIGURE_INDEX_FILE = "figures/figures.json"
REPORT_FILE, EXAMPLES_FILE = "report.html", "examples.html"
FIGURE_COPIES = "state/drawn"  # the directory from which the report takes the figures
_BACKUP_SUFFIX = re.compile(r"\.kept-[0-9a-f]{6}(?=\.\w+$)")


class _ListedFigure(FrozenModel):
    name: str


class _FigureIndex(FrozenModel):
    figures: list[_ListedFigure]
    provenance: Provenance


class Backup(NamedTuple):
    """An edited result under outdated/."""

    path: Path
    ctime_ns: int  # differs if the same edit is backed up again


class Publisher:
    """Moves results into and out of the study's `directory`, to which each `file` is relative."""

    def __init__(self, directory: Path) -> None:
        self._directory, self._outdated = directory, directory / OUTDATED_DIRECTORY
        self.verifier = Verifier(directory)

    def list_stamped(self) -> list[str]:
        """Return the results that have a stamp."""
        stamps = self._directory / STAMP_DIRECTORY
        paths = stamps.rglob("*.json")
        return sorted(path.relative_to(stamps).with_suffix("").as_posix() for path in paths)

    def _is_intact(self, file: str) -> bool:
        return (self._directory / file).is_file() and self.verifier.verify(file) is Integrity.INTACT

    def is_current(self, file: str, key: str) -> bool:
        """Return whether `file` is intact and its stamp has `key`."""
        stamp = read_stamp(self._directory, file)
        return stamp is not None and stamp.key == key and self._is_intact(file)

    def list_figures(self) -> list[str]:
        """Return the files that the rule `draw_figures` last wrote."""
        if (index := read_json_model(self._directory / FIGURE_INDEX_FILE, _FigureIndex)) is None:
            return []
        options = index.provenance.settings.get("figures")
        formats = options.get("formats") if isinstance(options, dict) else None
        suffixes = dict.fromkeys(["png", *(formats if isinstance(formats, list) else [])])
        names = (Path(figure.name).name for figure in index.figures)
        return [f"figures/{name}.{suffix}" for name in names for suffix in suffixes]

    def are_figures_current(self, key: str) -> bool:
        """Return whether the index has `key`, and all figures and their copies are intact."""
        files = [FIGURE_INDEX_FILE, *self.list_figures()]
        if not (self.is_current(FIGURE_INDEX_FILE, key) and all(map(self._is_intact, files))):
            return False
        get_digest = self.verifier.get_digest
        copies = {
            f"{FIGURE_COPIES}/{Path(f).name}": f for f in files if f.endswith((".png", ".json"))
        }
        return all(
            (self._directory / copy).is_file() and get_digest(copy) == get_digest(original)
            for copy, original in copies.items()
        )

    def back_up(self, file: str, copy: bool = False) -> None:
        """Move `file`, or `copy` it, to a name under outdated/ that cavcore never deletes."""
        path = self._outdated / file.removeprefix(f"{OUTDATED_DIRECTORY}/")
        backup_path = path.with_stem(f"{path.stem}.kept-{self.verifier.get_digest(file)[:6]}")
        with wrap_write_errors(backup_path):
            backup_path.parent.mkdir(parents=True, exist_ok=True)
            (shutil.copy2 if copy else shutil.move)(self._directory / file, backup_path)

    def back_up_unless_intact(self, files: Iterable[str], copy: bool = False) -> None:
        """Back up those of `files` that exist and are not known to be what cavcore wrote."""
        # All are verified before any is moved, since a table is verified by its record.
        for file in [
            f for f in files if (self._directory / f).is_file() and not self._is_intact(f)
        ]:
            self.back_up(file, copy)

    def list_backups(self) -> set[Backup]:
        """Return all backups."""
        paths = self._outdated.rglob("*.kept-*")
        return {Backup(path, path.lstat().st_ctime_ns) for path in paths}

    def prune_backups(self, backups: Iterable[Backup]) -> dict[Path, Path]:
        """Delete those that equal the current result. Return the others by their original path."""
        remaining = {}
        for backup_path, _ in sorted(backups):
            name = _BACKUP_SUFFIX.sub("", backup_path.relative_to(self._outdated).as_posix())
            path = self._directory / name
            if (
                path.is_file()
                and backup_path.is_file()
                and filecmp.cmp(path, backup_path, shallow=False)
            ):
                backup_path.unlink()  # it had no checksum, and turns out not to have been edited
                self._remove_empty_directories([name])
            else:
                remaining[path] = backup_path
        return remaining

    def publish(self, source: Path, file: str, stamp: Stamp) -> None:
        """Move the finished file `source` to `file`, and write its `stamp`."""
        # The old stamp, which is about to be replaced, also verifies the withdrawn version.
        self.back_up_unless_intact([file, f"{OUTDATED_DIRECTORY}/{file}"])
        for old_path in self._directory / file, self._outdated / file:
            old_path.unlink(missing_ok=True)
        content = compute_file_digest(source).hex()
        write_json_model(get_stamp_path(self._directory, file), stamp.replace(content=content))
        with write_atomically(self._directory / file) as temporary_path:
            shutil.move(source, temporary_path)

    @contextmanager
    def create_staging_directory(self) -> Iterator[Path]:
        """Yield a directory for unfinished files. After a kill, the next run deletes it."""
        directory = self._directory / "state" / f".staging.{uuid.uuid4().hex[:8]}.partial"
        directory.mkdir(parents=True)
        try:
            yield directory
        finally:
            shutil.rmtree(directory, ignore_errors=True)

    @contextmanager
    def write_result(self, file: str, stamp: Stamp) -> Iterator[Path]:
        """Yield a temporary path that ends in `file`, and publish it if the block succeeds."""
        with wrap_write_errors(self._directory / file), self.create_staging_directory() as staging:
            (staging / file).parent.mkdir(exist_ok=True)
            yield staging / file
            self.publish(staging / file, file, stamp)

    def delete(self, file: str) -> None:
        """Delete a result and its stamp. An edited one is backed up."""
        self.back_up_unless_intact([file])
        (self._directory / file).unlink(missing_ok=True)
        get_stamp_path(self._directory, file).unlink(missing_ok=True)

    def withdraw(self, files: list[str]) -> None:
        """Move results to outdated/. Intact ones stay there only until they are made again."""
        self.back_up_unless_intact(files)
        if intact := [file for file in files if (self._directory / file).is_file()]:
            self._delete_withdrawn(files)
            for file in intact:
                (self._outdated / file).parent.mkdir(parents=True, exist_ok=True)
                shutil.move(self._directory / file, self._outdated / file)

    def withdraw_outdated(self, current_keys: Mapping[str, str]) -> None:
        """Withdraw each figure, CAV file and page that shows anything but `current_keys`."""
        # Files of cavcore 0.1, and of a study that has lost its state/, have no stamps.
        cav_files = (f"cavs/{layer.name}.h5" for layer in self._directory.glob("gram/*"))
        unstamped = [
            *self.list_figures(),
            FIGURE_INDEX_FILE,
            REPORT_FILE,
            EXAMPLES_FILE,
            *cav_files,
        ]
        for file in {*self.list_stamped(), *unstamped}:
            stamp = read_stamp(self._directory, file)
            if stamp is None or not stamp.shows.items() <= current_keys.items():
                self.withdraw([file])

    def _delete_withdrawn(self, files: list[str]) -> None:
        self.back_up_unless_intact(f"{OUTDATED_DIRECTORY}/{file}" for file in files)
        for file in files:
            (self._outdated / file).unlink(missing_ok=True)

    def discard_withdrawn(self, files: list[str]) -> None:
        """Delete the withdrawn versions of `files`, and the stamps of those that are gone."""
        self._delete_withdrawn(files)
        for file in files:
            if not (self._directory / file).exists():
                get_stamp_path(self._directory, file).unlink(missing_ok=True)
        self._remove_empty_directories(files)

    def _remove_empty_directories(self, files: Iterable[str]) -> None:
        for directory in [*{(self._outdated / file).parent for file in files}, self._outdated]:
            with suppress(OSError):  # it is not empty
                directory.rmdir()
