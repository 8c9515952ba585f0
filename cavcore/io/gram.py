"""HDF5 files that hold a reduced layer: its Gram matrix, or the rows of a narrow layer."""

import json
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from cavcore.concepts.layer import stack_activations
from cavcore.concepts.reduced_layer import ReducedLayer
from cavcore.extraction.metadata import SetMetadata, SetRows, sort_sets
from cavcore.io.activations import StoredRows
from cavcore.io.hdf5 import create_hdf5, open_hdf5
from cavcore.io.provenance import Provenance
from cavcore.linalg.spaces import FeatureSpace, GramSpace, ProjectedVectors, Space


def write_layer(path: str | Path, layer: ReducedLayer, provenance: Provenance) -> None:
    """Write `layer` atomically, with a checksum."""
    space, (gradients, norms) = layer.space, layer.gradients
    if isinstance(space, GramSpace):
        arrays = {"gram": space.gram, "sketch": space.sketch, "twins": space.duplicates}
    else:
        arrays, gradients = {"rows": space.points}, gradients.astype(space.points.dtype)
    with create_hdf5(path, provenance) as file:
        for name, array in (arrays | {"gradients": gradients, "gradient_norms": norms}).items():
            file.create_dataset(name, data=array, fletcher32=array.size > 0)
        file["sets"] = json.dumps([metadata.model_dump() for metadata in layer.sets])


def read_layer(path: str | Path, qualifier: str, shards: Sequence[SetRows] = ()) -> ReducedLayer:
    """Read what `write_layer` wrote, and append `qualifier` to the layer's name.

    `shards` are the rows that the layer was reduced from. Only a layer that is stored as a Gram
    matrix needs them, and only to return CAVs as vectors.
    """
    with open_hdf5(path) as file:
        sets = [SetMetadata(**values) for values in json.loads(file["sets"][()])]
        arrays = {name: file[name][:] for name in file if name != "sets"}
    space: Space
    if "gram" in arrays:
        placeholders = [(metadata, StoredRows([], metadata)) for metadata in sets]
        space = GramSpace(stack_activations(sort_sets(shards or placeholders)))
        space.restore_gram(arrays["gram"], arrays["sketch"], arrays["twins"])
    else:
        blocks = np.split(arrays["rows"], np.cumsum([metadata.examples for metadata in sets]))
        space = FeatureSpace(stack_activations(zip(sets, blocks, strict=False)))
    coordinates = arrays["gradients"].astype(float, copy=False)
    gradients = ProjectedVectors(coordinates, arrays["gradient_norms"])
    return ReducedLayer(sets[0].layer + qualifier, sets, space, gradients)
