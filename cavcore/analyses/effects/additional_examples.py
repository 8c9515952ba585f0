"""Running examples that extraction did not store, for their targets and their sampling units."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from cavcore.concepts.interventions import InterventionRunner
from cavcore.concepts.layer import LayerRows
from cavcore.concepts.sampling_units import SamplingUnits, sketch_rows
from cavcore.datasets.duplicates import profile_inputs
from cavcore.datasets.example_set import Examples
from cavcore.extraction.extractor import check_outputs
from cavcore.extraction.metadata import SetName
from cavcore.utils.arrays import Array


class ExampleOutputs(NamedTuple):
    """The targets (examples, classes), and for each layer a sketch of the activations."""

    targets: Array
    sketches: list[Array]


def run_examples(
    runner: InterventionRunner, layers: Sequence[LayerRows], name: SetName, examples: Examples
) -> ExampleOutputs:
    """Run the model on `examples`, which are of the same kind as those of the set `name`."""
    indices, outputs, sketches = [], [], []
    metadata = [layer.metadata[name] for layer in layers]
    for batch, pooled in runner.extractor.iterate_rows(examples, range(len(layers)), None, True):
        indices.append(batch.indices)
        assert batch.outputs is not None
        outputs.append(batch.outputs)
        sketches.append(list(map(sketch_rows, metadata, pooled)))
    order = np.argsort(np.concatenate(indices))
    check_outputs(examples, values := np.concatenate(outputs)[order])
    layer_sketches = [np.concatenate(parts)[order] for parts in zip(*sketches, strict=True)]
    return ExampleOutputs(runner.targets.compute_values_from_stored(values), layer_sketches)


def find_sampling_units(
    layers: Sequence[LayerRows],
    names: Sequence[SetName],
    sets: Sequence[Examples],
    outputs: Sequence[ExampleOutputs],
) -> SamplingUnits:
    """Return the sampling units of `sets`, which replace the extracted sets `names`."""
    layer_sets = [[layer.sets[0]] for layer in layers]  # each starts with the pool
    for name, examples, (_, sketches) in zip(names, sets, outputs, strict=True):
        groups, inputs = examples.selected_groups, profile_inputs(examples)
        for layer, entries, rows in zip(layers, layer_sets, sketches, strict=True):
            metadata = layer.metadata[name].replace(examples=len(rows), shape=rows.shape[1:])
            entries.append((metadata.replace(groups=groups, inputs=inputs), rows))
    return SamplingUnits(layer_sets)
