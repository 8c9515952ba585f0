"""The files that a config names, and digests of their content."""

import hashlib
import os
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path

from cavcore.config.inputs import Download, ExampleSet, Model, NamedSet
from cavcore.config.study import Study
from cavcore.datasets.paths import PathResolver, get_suffix, list_example_files, list_visible_files
from cavcore.utils.digests import Fingerprint, compute_digest, compute_file_digest
from cavcore.utils.errors import InputError, prefix_errors
from cavcore.utils.files import read_json, wrap_os_errors, write_json


class FingerprintCache:
    """Digests of content, so that copies agree. A file is reread only if its `stat` changed."""

    def __init__(self, directory: Path) -> None:
        self._cache_file = directory / "state" / "fingerprints.json"
        self._entries = read_json(self._cache_file)  # the digests of `stat` and of the content
        self._used_entries: dict[str, list[str]] = {}

    def _get_fingerprint(self, root: Path, files: list[Path], pattern: str = "") -> Fingerprint:
        name = f"{root} {pattern}".strip()
        statuses = ((str(file), file.stat()) for file in files)
        signature = compute_digest(
            [(f, s.st_size, s.st_mtime_ns, s.st_ctime_ns) for f, s in statuses]
        )
        if self._entries.get(name, [None])[0] != signature:
            content = hashlib.sha256()
            for file in files:
                content.update(os.fsencode(os.path.relpath(file, root)) + compute_file_digest(file))
            self._entries[name] = [signature, content.hexdigest()[:12]]
        self._used_entries[name] = self._entries[name]
        return Fingerprint(self._entries[name][1], len(files))

    @wrap_os_errors()
    def fingerprint_set(self, examples: ExampleSet) -> Fingerprint:
        """Return the fingerprint of an example set's files."""
        path = Path(examples.path or "")
        files = list_example_files(path, examples.pattern)
        return self._get_fingerprint(path, files, examples.pattern or "")

    @wrap_os_errors()
    def fingerprint_path(self, path: Path) -> Fingerprint:
        """Return the fingerprint of a file, or of the visible files in a directory."""
        return self._get_fingerprint(path, list_visible_files(path) if path.is_dir() else [path])

    def digest_file(self, file: str | Path) -> str:
        """Return the digest of one file's content."""
        return self.fingerprint_path(Path(file)).digest

    def find_changed(self, digests: Mapping[str, str]) -> list[str]:
        """Return the files that are gone, or that no longer have their digest in `digests`."""
        return [
            file
            for file, digest in digests.items()
            if not os.path.isfile(file) or self.digest_file(file) != digest
        ]

    def save(self) -> None:
        """Write the entries that were used."""
        if self._used_entries != read_json(self._cache_file):
            write_json(self._cache_file, self._used_entries)


def _get_input_name(examples: ExampleSet) -> str:
    return f"{examples.path} {examples.pattern or ''}".strip()


class InputFiles:
    """The fingerprints of a study's example sets and model files, and the keys of its sets.

    `recorded` fingerprints stand in for missing files, as beside copied tables. A missing file
    that is not among them raises `InputError`.
    """

    def __init__(self, study: Study, directory: Path, recorded: Mapping[str, Fingerprint]) -> None:
        self._study, self._recorded = study, recorded
        self._paths = PathResolver(study, directory)
        self.setups, self.downloads = self._paths.setups, self._paths.downloads
        self.cache = FingerprintCache(directory)
        self.fingerprints: dict[str, Fingerprint] = {}  # by their names in the config
        self.missing_errors: list[InputError] = []  # to raise if a missing file is needed after all
        self.model_digests = {
            name: self._digest_model_files(name, model)
            for name, model in study.models_by_name.items()
        }
        resolved_sets = next(iter(self.setups.values())).sets
        self.set_keys = list(map(self._compute_set_key, study.sets, resolved_sets))
        for index, named in enumerate(study.sets):
            if named.pairing and named.role == "concept":  # each side depends on the other
                pair = self.set_keys[index : index + 2]
                self.set_keys[index : index + 2] = [compute_digest(key, pair) for key in pair]
        self.training_keys = {
            name: self._compute_set_key(table, resolved)
            for name, setup in study.setups.items()
            if (table := setup.training_set) and (resolved := self.setups[name].training_set)
        }

    def _add_fingerprint(
        self, config_key: str, name: str, path: Path, compute: Callable[[], Fingerprint]
    ) -> str:
        if name not in self.fingerprints and not path.exists():
            error = InputError(f"{config_key}: {path} does not exist. Paths start at {Path.cwd()}.")
            if name not in self._recorded:
                raise error
            self.missing_errors.append(error)
            self.fingerprints[name] = self._recorded[name]
        if name not in self.fingerprints:
            with prefix_errors(config_key):
                self.fingerprints[name] = compute()
        return self.fingerprints[name].digest

    @property
    def set_digests(self) -> list[str | None]:
        """The digest of each set's files; None for a download, which its checksum fixes."""
        names = (_get_input_name(named.examples) for named in self._study.sets)
        return [self.fingerprints[n].digest if n in self.fingerprints else None for n in names]

    def _compute_set_key(self, named: NamedSet, resolved: NamedSet) -> str:
        """Digest all that decides which examples a set has, and what is measured on them."""
        examples, path = named.examples, Path(resolved.examples.path or "")
        download = self._paths.find_download(named)
        if download and isinstance(download.entry, Download):
            content = compute_digest(download.entry.sha256, download.subpath)
        else:
            compute = partial(self.cache.fingerprint_set, resolved.examples)
            content = self._add_fingerprint(
                named.config_key, _get_input_name(examples), path, compute
            )
        is_sampled = isinstance(examples.limit, int) or named.pairing
        return compute_digest(
            (named.role, examples.replace(path=None), named.pairing, get_suffix(path), content),
            self._study.data_seed if is_sampled else None,
            self._study.target if named.role == "class" else None,
        )

    def _digest_model_files(self, model_name: str, model: Model) -> list[str]:
        """Digest the model's files, as far as the config names them."""
        config_key, name = f"models.{model_name}" if model_name else "model", model.name or ""
        class_functions = (examples.function for examples in self._study.classes.values())
        functions = filter(None, [model.factory_function, model.preprocess, *class_functions])
        modules = {reference: reference.rpartition(":")[0] for reference in functions}
        files = {reference: file for reference, file in modules.items() if file.endswith(".py")}
        is_local = Path(name).expanduser().exists() or name in self._recorded
        is_saved_keras = model.source == "keras" and not model.factory_function
        if is_saved_keras or (model.source in ("timm", "torchvision", "huggingface") and is_local):
            files[name] = name
        if model.weights:
            files[model.weights] = model.weights
        paths = {reference: Path(file).expanduser() for reference, file in files.items()}
        return [
            self._add_fingerprint(config_key, ref, path, partial(self.cache.fingerprint_path, path))
            for ref, path in paths.items()
        ]
