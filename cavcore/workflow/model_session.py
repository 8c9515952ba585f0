"""Opening the model that a run has checked, for jobs that must use that one and no other."""

from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass
from pathlib import Path

from cavcore.datasets.loading import open_sets
from cavcore.extraction.extractor import Extractor, open_source
from cavcore.io.trained_model import read_trained_model
from cavcore.utils.errors import InputError, prefix_model_errors
from cavcore.workflow.input_files import FingerprintCache
from cavcore.workflow.inspection import INSPECTION_FILE, CheckedModel, Inspection, Inspections


@dataclass
class CheckedSession:
    """The `ModelSession` of a job."""

    extractor: Extractor
    model_key: str
    _model: CheckedModel
    _inspection: Inspection
    _directory: Path

    def check_unchanged(self) -> None:
        """Raise `InputError` if a file of the model or of a set has changed since the check."""
        cache = FingerprintCache(self._directory)
        changed = cache.find_changed(self._inspection.replace(trained_files={}).files)
        sets = zip(self._model.setup.sets, self._model.set_digests, strict=True)
        # Many sets may select from the same files.
        for examples, digest in {
            (s.examples.path, s.examples.pattern): (s.examples, d) for s, d in sets
        }.values():
            if digest is not None and cache.fingerprint_set(examples).digest != digest:
                changed.append(examples.path or "")
        if changed:
            raise InputError(f"{changed[0]} has changed since this run began. Run the study again.")


@contextmanager
def open_checked_session(
    name: str, model: CheckedModel, directory: Path
) -> Iterator[CheckedSession]:
    """Load the model `name`. Raise `InputError` if it is not the one that the check loaded."""
    setup, sets = model.setup, open_sets(model.setup)
    inspections = Inspections.model_validate_json((directory / INSPECTION_FILE).read_bytes())
    inspection = inspections.models[name]
    trained = next(map(read_trained_model, inspection.trained_files), None)
    with prefix_model_errors(name), closing(open_source(setup, sets[0], trained)) as source:
        extractor = Extractor(setup, sets, source)
        identity = extractor.runner.compute_identity() if extractor.runner else inspection.identity
        is_same_check = inspection.model_key == model.model_key
        if not (is_same_check and identity.is_numerically_equivalent(inspection.identity)):
            raise InputError(
                "The model is not the one that was loaded when this run began. Run the study "
                "again. If this recurs, make sure that it is built the same way each time."
            )
        yield CheckedSession(extractor, model.model_key, model, inspection, directory)
