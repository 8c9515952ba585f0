"""Opening a study's model in the caller's process, and noticing when the caller has changed it."""

from collections.abc import Iterator, Mapping
from contextlib import closing, contextmanager
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from cavcore.api.in_memory import ConfigObjects
from cavcore.concepts.layer import LayerRows
from cavcore.config.inputs import Download, Setup
from cavcore.config.study import Study
from cavcore.datasets.loading import (
    InMemoryObjects,
    check_images_readable,
    open_sets,
    open_training_table,
)
from cavcore.datasets.paths import PathResolver
from cavcore.extraction.extractor import Extractor, open_source
from cavcore.extraction.metadata import SetName
from cavcore.extraction.source import InMemoryModel, ProvidedModel
from cavcore.models.checksums import checksum_examples, checksum_model
from cavcore.utils.arrays import Array
from cavcore.utils.errors import InputError, prefix_model_errors

if TYPE_CHECKING:
    from cavcore.concepts.pooled_erasure import MeasuredErasure

_REFERENCE_EXAMPLE_COUNT = 8  # of each set, on which a reopened model must give the same outputs
_OUTPUT_TOLERANCE = 1e-3  # relative to the largest output


def resolve_setups(study: Study) -> dict[str, Setup]:
    """Return each model's setup with real paths, after fetching any missing download."""
    paths = PathResolver(study, study.output_directory)
    for name, directory in paths.downloads.items():
        download = study.downloads[name]
        if isinstance(download, Download) and not directory.exists():
            from cavcore.datasets.downloads import fetch_download  # loads pooch

            fetch_download(name, download, directory)
    return paths.setups


def resolve_model(
    setup: Setup, model: InMemoryModel | None = None, objects: InMemoryObjects | None = None
) -> ProvidedModel:
    """Return the model that the study trains if its source is `train`, and otherwise `model`."""
    if setup.model.source != "train":
        return model
    from cavcore.models.reference.training import train_model  # loads torch

    return train_model(open_training_table(setup, objects), setup.model, setup.data_seed)


@dataclass
class InMemorySession:
    """The `ModelSession` of `run_study`."""

    extractor: Extractor
    model_key: str = ""

    def check_unchanged(self) -> None:
        """Do nothing: the caller cannot change the model while a stage runs."""


class _Checksums(NamedTuple):
    model: object = None
    examples: object = None


def _compute_checksums(extractor: Extractor) -> _Checksums:
    if extractor.runner is None:  # stored arrays are never read again
        return _Checksums()
    examples = list(map(checksum_examples, extractor.sets))
    return _Checksums(checksum_model(extractor.runner.module), examples)


class StudyModel:
    """One model of a study with its example sets. It can be opened again for later stages."""

    def __init__(self, name: str, setup: Setup, objects: ConfigObjects) -> None:
        self.name, self._setup, self._functions = name, setup, objects.functions
        contents = objects.read_contents(setup, name)
        self._sets = open_sets(setup, contents)
        check_images_readable(self._sets)
        objects.check_consistent_preprocessing(setup, self._sets)
        with prefix_model_errors(name):
            self._model = resolve_model(setup, objects.models.get(name), contents)
        self._checksums = _Checksums()
        self._reference_outputs: dict[SetName, Array] = {}

    @contextmanager
    def _open_extractor(self) -> Iterator[Extractor]:
        setup, sets = self._setup, self._sets
        with (
            prefix_model_errors(self.name),
            closing(open_source(setup, sets[0], self._model, self._functions)) as source,
        ):
            yield Extractor(setup, sets, source)

    @contextmanager
    def open_first_session(self) -> Iterator[InMemorySession]:
        """Open the model, and record its state before any pass optimizes it."""
        with self._open_extractor() as extractor:
            self._setup, self._checksums = extractor.setup, _compute_checksums(extractor)
            yield InMemorySession(extractor)

    def set_reference_outputs(self, outputs: Mapping[SetName, Array]) -> None:
        """Keep the first outputs on each set, for `reopen_session` to compare with."""
        self._reference_outputs = {
            name: values[:_REFERENCE_EXAMPLE_COUNT] for name, values in outputs.items()
        }

    def _has_changed(self, extractor: Extractor) -> bool:
        if _compute_checksums(extractor) != self._checksums:
            return True
        # The outputs show changes to attributes, hooks, preprocessing and datasets.
        for name, expected in self._reference_outputs.items():
            examples = extractor.get_examples(name)[: len(expected)]
            tolerance = _OUTPUT_TOLERANCE * np.abs(expected).max(initial=0)
            for batch in list(extractor.source.read_batches(examples, [0], None, True)):
                if batch.outputs is not None and not np.allclose(
                    batch.outputs, expected[batch.indices], atol=tolerance
                ):
                    return True
        return False

    @contextmanager
    def reopen_session(self) -> Iterator[InMemorySession]:
        """Open the model again. Raise `InputError` if it or the examples have changed."""
        with self._open_extractor() as extractor:
            if self._has_changed(extractor):
                raise InputError(
                    "The model or the data have changed since the study ran, and this result "
                    "needs to run them again. Run the study again, or write the report with "
                    "examples=False."
                )
            yield InMemorySession(extractor)

    def measure_erasure(
        self, layer_index: int, layer: LayerRows, concept: str, net: Any
    ) -> "MeasuredErasure":
        """Select the eraser of `concept` at a pooled layer, by running the study's examples."""
        # These load torch.
        from cavcore.concepts.pooled_erasure import select_erasure
        from cavcore.concepts.torch_edits import apply_erasure
        from cavcore.models.torch.wrappers import unwrap_module

        with self._open_extractor() as extractor:
            checksums = _compute_checksums(extractor)
            # `net` is measured as it is now, with its further training and its other edits.
            is_study_model = unwrap_module(extractor.get_runner().module) is unwrap_module(net)
            has_model_changed = checksums.model != self._checksums.model and not is_study_model
            if has_model_changed or checksums.examples != self._checksums.examples:
                raise InputError(
                    "erase at a pooled layer runs the study's model on its examples, which have "
                    "changed since the study ran. Run the study again."
                )
            return select_erasure(extractor, layer_index, layer, concept, apply_erasure)
