"""The `check` job: open every set and load each model, to find faults and identify the model."""

import importlib
import os
import sys
from contextlib import closing
from functools import cache
from pathlib import Path

from cavcore.config.inputs import NamedSet, Setup
from cavcore.datasets.example_set import EXTENDED_PAIR_COUNT, Examples
from cavcore.datasets.loading import check_images_readable, open_sets
from cavcore.datasets.stored_arrays import find_linked_files
from cavcore.datasets.user_code import get_module_files, is_installed, record_file_reads
from cavcore.extraction.extractor import Extractor, open_source
from cavcore.extraction.metadata import ModelIdentity
from cavcore.extraction.runner import ModelRunner
from cavcore.extraction.source import ActivationSource, TrainedModel
from cavcore.io.trained_model import read_trained_model
from cavcore.utils.digests import compute_digest, compute_file_digest
from cavcore.utils.errors import prefix_model_errors
from cavcore.workflow.input_files import FingerprintCache
from cavcore.workflow.inspection import CheckJob, InspectedSet, Inspection, Inspections, ModelCheck


def _digest_library(module: str, file: str) -> str:
    content = compute_file_digest(file).hex() if file.endswith(".py") else ""
    return compute_digest(content, str(vars(sys.modules[module]).get("__version__")))


@cache
def _get_preloaded_modules(framework_module: str) -> dict[str, str]:
    """Return the modules that are loaded before any code of the user's has run."""
    importlib.import_module(framework_module)
    return get_module_files()


def _open_and_identify(
    setup: Setup, pool: Examples, trained: TrainedModel | None
) -> tuple[ActivationSource, ModelIdentity]:
    source = open_source(setup, pool, trained)
    return source, source.compute_identity() if isinstance(source, ModelRunner) else ModelIdentity()


class _ModelChecker:
    def __init__(self, directory: Path) -> None:
        self._directory, self._cache = directory, FingerprintCache(directory)
        self._decoded_set_keys = set[str]()  # their images are known to be readable

    def _open_model(
        self, setup: Setup, pool: Examples, trained: TrainedModel | None
    ) -> tuple[ActivationSource, ModelIdentity]:
        """The identity includes every file and library that the user's code reads."""
        if not (setup.model.is_user_defined or any(named.function for named in setup.classes)):
            return _open_and_identify(setup, pool, trained)
        preloaded = _get_preloaded_modules(setup.model.provider_module)
        with record_file_reads() as read_files:
            source, identity = _open_and_identify(setup, pool, trained)
        imported = {name: f for name, f in get_module_files().items() if name not in preloaded}
        user_files = {
            *read_files,
            *(os.path.abspath(f) for f in imported.values() if not is_installed(f)),
        }
        user_files.discard(os.path.abspath(sys.argv[0]))  # read by whatever formats a stack trace
        if pool.kind == "images":
            user_files -= set(map(os.path.abspath, pool.load_items()))
        return source, identity.replace(
            files={
                os.path.relpath(file): self._cache.digest_file(file) for file in sorted(user_files)
            },
            libraries={
                name: _digest_library(name, file)
                for name, file in imported.items()
                if is_installed(file) and not name.startswith("cavcore.")
            },
        )

    def _inspect_set(
        self, named: NamedSet, examples: Examples, runner: ModelRunner | None
    ) -> InspectedSet:
        linked_files = find_linked_files(examples.items.source) if examples.kind == "stored" else []
        if named.examples.image_column:
            linked_files = examples.list_image_files()
        return InspectedSet(
            example_count=len(examples),
            is_table=examples.kind == "rows",
            input_digest=runner.compute_input_digest(examples) if runner else "",
            linked_files={str(file): self._cache.digest_file(file) for file in linked_files},
        )

    def _digest_extended_pairs(self, named: NamedSet, examples: Examples) -> list[str]:
        """Digest what decides the pairs past a concept's `limit`, beside the set's own files."""
        if examples.reopen_pairs is None or named.pairing is None:
            return []
        module = (named.pairing.edit or "").rpartition(":")[0]
        files = [os.path.expanduser(module)] if module.endswith(".py") else []
        if named.examples.image_column:
            for side in examples.reopen_pairs(EXTENDED_PAIR_COUNT):
                files += side.list_image_files()
        return [self._cache.digest_file(file) for file in files if os.path.isfile(file)]

    def inspect_model(self, check: ModelCheck) -> Inspection:
        setup, previous, sets = check.setup, check.previous, open_sets(check.setup)
        self._decoded_set_keys.update(previous.sets if previous else ())
        keyed_sets = zip(check.set_keys, sets, strict=True)
        check_images_readable(s for key, s in keyed_sets if key not in self._decoded_set_keys)
        self._decoded_set_keys.update(check.set_keys)
        trained_files = [str(self._directory / file) for file in check.trained_files]
        trained = read_trained_model(trained_files[0]) if trained_files else None
        source, identity = self._open_model(setup, sets[0], trained)
        with closing(source):
            extractor = Extractor(setup, sets, source)
            extractor.check_gradients()
            inspected = [
                self._inspect_set(named, examples, extractor.runner)
                for named, examples in zip(setup.sets, extractor.sets, strict=True)
            ]
        if len(extractor.sets[0]) < len(sets[0]):  # the pool was sampled
            digest = compute_digest(inspected[0].input_digest, setup.data_seed)
            inspected[0] = inspected[0].replace(input_digest=digest)
        model_key = compute_digest(identity.replace(files=None), sorted(identity.files.values()))
        if previous and previous.identity.is_same_as(identity):
            # Its outputs may differ by rounding, so the first ones stay the reference.
            model_key = previous.model_key
            identity = identity.replace(outputs=previous.identity.outputs)
        return Inspection(
            check_key=check.key,
            config_digest=check.config_digest,
            model_key=model_key,
            identity=identity,
            trained_files={file: self._cache.digest_file(file) for file in trained_files},
            sets=dict(zip(check.set_keys, inspected, strict=True)),
            extended_pairs=compute_digest(list(map(self._digest_extended_pairs, setup.sets, sets))),
            configured_layers=setup.layers,
            layers=extractor.get_layer_sizes(),
        )


def check_models(job: CheckJob, directory: Path) -> Inspections:
    """Inspect each model of the study in `directory`. Raise `InputError` at the first fault."""
    checker, inspections = _ModelChecker(directory), {}
    for name, check in job.models.items():
        with prefix_model_errors(name):
            inspections[name] = checker.inspect_model(check)
    return Inspections(models=inspections)
