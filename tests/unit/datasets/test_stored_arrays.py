"""Finding the files that an HDF5 file of stored activations refers to."""

from pathlib import Path

import h5py
import numpy as np
import pytest

from cavcore import InputError
from cavcore.datasets.stored_arrays import find_linked_files


def test_external_links_and_virtual_sources_are_found():
    Path("data").mkdir()
    for name in ("linked", "source"):
        with h5py.File(f"data/{name}.h5", "w") as file:
            file["rows"] = np.eye(3)
    layout = h5py.VirtualLayout((3, 3), float)
    layout[:] = h5py.VirtualSource("source.h5", "rows", (3, 3))
    with h5py.File(path := Path("data/set.h5"), "w") as file:
        file["activations/a"] = h5py.ExternalLink("linked.h5", "rows")
        file.create_virtual_dataset("activations/b", layout)
    assert find_linked_files(path) == [Path("data/linked.h5"), Path("data/source.h5")]
    Path("data/source.h5").unlink()
    with pytest.raises(InputError, match=r"the source source\.h5 of '/activations/b' is missing"):
        find_linked_files(path)
