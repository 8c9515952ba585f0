"""The JSON record beside an analysis's tables, which identifies their inputs."""

from collections.abc import Iterable
from pathlib import Path

from pydantic import JsonValue, ValidationError

from cavcore.config.base import FrozenModel
from cavcore.io.checksums import write_checksummed_json
from cavcore.io.provenance import Provenance, make_damaged_error, read_versioned_json
from cavcore.utils.digests import Fingerprint, compute_file_digest


class Origin(FrozenModel):
    """The inputs of a study's results. Records of cavcore 0.1 have only `inputs`."""

    inputs: dict[str, Fingerprint]  # by their names in the config
    setup: str = ""  # a digest of the config's model, layers and sets
    model: str = ""  # a digest of the model that was loaded
    config: dict[str, JsonValue] = {}
    # For each file under cavs/, a digest of the paths of the activations that it comes from.
    cav_sources: dict[str, str] = {}


class AnalysisRecord(Origin):
    """The origin of one analysis's tables, with their key, provenance and digests."""

    key: str
    provenance: Provenance  # its settings are the analysis's
    table_digests: dict[str, str] = {}  # the SHA-256 of each CSV file, by its name


def write_record(path: str | Path, record: AnalysisRecord, table_paths: Iterable[str]) -> None:
    """Write `record`, with the digests of the CSV files at `table_paths`."""
    digests = {Path(table).name: compute_file_digest(table).hex() for table in table_paths}
    content = record.replace(table_digests=digests).model_dump()
    write_checksummed_json(path, content | record.provenance.make_header())


def read_record(path: str | Path) -> AnalysisRecord:
    """Read a record. Raise `DamagedFileError` if it does not validate."""
    try:
        return AnalysisRecord.model_validate(read_versioned_json(path))
    except ValidationError as error:
        raise make_damaged_error(path, error.errors()[0]["msg"]) from error
