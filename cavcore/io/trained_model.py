"""The safetensors file of a model that the study trained."""

import json
from pathlib import Path

from safetensors import SafetensorError, safe_open
from safetensors.numpy import save

from cavcore.extraction.metadata import TrainingMetadata
from cavcore.extraction.source import TrainedModel
from cavcore.io.checksums import PLACEHOLDER, write_checksummed
from cavcore.io.provenance import Provenance, check_format_version, make_damaged_error


def write_trained_model(path: str | Path, model: TrainedModel, provenance: Provenance) -> None:
    """Write the weights, with the training metadata and the provenance in the file's header."""
    header = {"checksum": PLACEHOLDER} | model.training.model_dump() | provenance.make_header()
    with write_checksummed(path) as temporary_path:
        temporary_path.write_bytes(save(dict(model.weights), {"cavcore": json.dumps(header)}))


def read_trained_model(path: str | Path) -> TrainedModel:
    """Read a model. Raise `DamagedFileError` if the file cannot be parsed."""
    try:
        with safe_open(path, "numpy") as file:
            header = json.loads(file.metadata()["cavcore"])
            weights = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
    except (OSError, SafetensorError, KeyError, ValueError) as error:
        raise make_damaged_error(path, error) from error
    check_format_version(path, header)
    return TrainedModel(weights, TrainingMetadata(**header))
