"""The HDF5 file with one layer's CAVs, shifts, erasers and locators.

Each dataset is `<group>/<concept>`, where the group is a CAV method, `shift`, `negatives_mean`,
`eraser_<field>` or `locator_<field>`.
"""

import json
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

import h5py
import numpy as np

from cavcore.concepts.shift import Eraser, Locator, Shift
from cavcore.extraction.metadata import SetMetadata
from cavcore.extraction.pooling import Pooler
from cavcore.io.hdf5 import create_hdf5, open_private_handle
from cavcore.io.integrity import Verifier, make_modified_error, read_stamp
from cavcore.io.provenance import Provenance, check_format_version
from cavcore.io.records import Origin
from cavcore.utils.arrays import Array
from cavcore.utils.digests import compute_digest
from cavcore.utils.errors import InputError

if TYPE_CHECKING:  # reading a file must not import the solvers
    from cavcore.concepts.directions import Direction
    from cavcore.concepts.reduced_layer import ReducedLayer
    from cavcore.concepts.shift_estimation import ShiftEstimator


def _get_dataset_path(group: str, concept: str) -> str:
    """Escape the concept's name: HDF5 reads "/" as a separator, and "." as the group itself."""
    name = "%2E" if concept == "." else concept.replace("%", "%25").replace("/", "%2F")
    return f"{group}/{name}"


def _write_dataset(
    file: h5py.File, group: str, concept: str, values: Array, **attributes: float
) -> None:
    has_checksum = values.ndim > 0 and values.size > 0  # HDF5 filters need a chunked dataset
    path = _get_dataset_path(group, concept)
    dataset = file.create_dataset(path, data=values, fletcher32=has_checksum)
    dataset.attrs.update(concept=concept, **attributes)


def write_cavs(
    path: Path,
    model: str,
    layer: "ReducedLayer",
    directions: "Sequence[Direction]",
    shifts: "ShiftEstimator",
    provenance: Provenance,
) -> None:
    """Write a layer's CAV file. `model` is the model's name, empty in a single-model study."""
    with create_hdf5(path, provenance) as file:
        pool_metadata = layer.sets[0]
        file.attrs.update(model=model, layer=layer.name, pooling=pool_metadata.pooling)
        file.attrs["facts"] = pool_metadata.model_dump_json()
        for method, concept, vector, fits, degenerate in directions:
            _write_dataset(file, method, concept, vector, fits=fits, degenerate_fits=degenerate)
        for concept in shifts.concepts:
            shift = shifts.get_shift(concept)
            vectors = {"shift": shift.vector, "negatives_mean": shift.negatives_mean}
            for group, vector in vectors.items():
                _write_dataset(file, group, concept, vector, length=float(np.linalg.norm(vector)))
            for field, values in shifts.get_eraser(concept)._asdict().items():
                _write_dataset(file, f"eraser_{field}", concept, values)
            for field, values in shifts.get_locator(concept)._asdict().items():
                _write_dataset(file, f"locator_{field}", concept, values)


class StoredShifts:
    """Reads a CAV file through the interface of `ShiftEstimator`.

    `verify` is called before each read, and raises an error if the file was modified.
    """

    def __init__(self, path: Path, verify: Callable[[], None]) -> None:
        self._path, self._verify = path, verify
        verify()
        with open_private_handle(path) as file:
            check_format_version(path, file.attrs)
            settings = json.loads(file.attrs["provenance"])["settings"]
            self.source = compute_digest(settings["layer"]["sets"])  # as in `Origin.cav_sources`
            self.model, self.layer = file.attrs["model"], file.attrs["layer"]
            self._metadata = SetMetadata(**json.loads(file.attrs["facts"]))
            self.model_key = self._metadata.model_key
            self.concepts = [dataset.attrs["concept"] for dataset in file["shift"].values()]

    def _read_dataset(self, group: str, concept: str) -> Array:
        self._verify()
        with open_private_handle(self._path) as file:
            return file[_get_dataset_path(group, concept)][()]

    def get_shift(self, concept: str) -> Shift:
        """Read the concept's shift."""
        vector = self._read_dataset("shift", concept)
        mean = self._read_dataset("negatives_mean", concept)
        return Shift(vector, mean, Pooler.from_metadata(self._metadata), self._metadata.site)

    def get_locator(self, concept: str) -> Locator:
        """Read the concept's locator."""
        return Locator(*(self._read_dataset(f"locator_{key}", concept) for key in Locator._fields))

    def get_eraser(self, concept: str) -> Eraser:
        """Read the concept's eraser."""
        return Eraser(*(self._read_dataset(f"eraser_{key}", concept) for key in Eraser._fields))


def _has_shifts(path: Path) -> bool:
    with open_private_handle(path) as file:
        return {"facts", "model", "provenance"} <= file.attrs.keys()


def _list_legacy_files(directory: Path) -> list[str]:
    """List the CAV files of cavcore 0.2, whose records name none. Those of 0.1 have no shifts."""
    files = [f"cavs/{path.name}" for path in sorted(directory.glob("cavs/*.h5"))]
    stamped = [file for file in files if read_stamp(directory, file)]
    return stamped or [file for file in files if _has_shifts(directory / file)]


def load_shifts(directory: Path, origin: Origin) -> Iterator[StoredShifts]:
    """Open the CAV files in a study's `directory` that belong to the tables with this `origin`.

    Other files under cavs/ are ignored. Raises `InputError` for a file that was modified, or that
    comes from another model or other examples.
    """
    verifier = Verifier(directory)

    def verify_file(file: str) -> None:
        if not origin.cav_sources:
            verifier.check_unmodified([file])
        elif verifier.find_damaged([file]):
            raise make_modified_error(directory / file)

    for file in origin.cav_sources or _list_legacy_files(directory):
        if not (directory / file).is_file():
            continue
        shifts = StoredShifts(directory / file, partial(verify_file, file))
        is_other_model = origin.model and shifts.model_key not in origin.model
        if is_other_model or origin.cav_sources.get(file, shifts.source) != shifts.source:
            raise InputError(
                f"{directory / file} is of another model or other examples than the tables. Load "
                "the results again, or run the study again."
            )
        yield shifts
