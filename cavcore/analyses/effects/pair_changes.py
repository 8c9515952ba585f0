"""Recording the change within each pair, under the name of the example that the pair changes."""

import os

from cavcore.analyses.effects.records import PairChanges
from cavcore.datasets.example_set import Examples
from cavcore.utils.arrays import Array


def list_example_names(examples: Examples) -> list[str]:
    """Return each example's path within its set, or its line or row number."""
    column, origins = examples.selected_origins
    if column != "file":
        return [f"{column} {origin}" for origin in origins.tolist()]
    files = examples.items if examples.has_image_files else origins
    root = os.path.commonpath([os.path.dirname(os.path.abspath(file)) for file in files])
    return [os.path.relpath(file, root) for file in origins]


def make_pair_changes(
    concept: str, classes: list[str], examples: Examples, changes: Array
) -> PairChanges:
    """Return the record of `changes` (pairs, classes), which has a row for each of `examples`."""
    names = list_example_names(examples)
    return PairChanges(classes, names, examples.source_indices, changes, concept=concept)
