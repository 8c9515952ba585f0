"""Reading the labels of `group_by`, which mark the examples that are not independent."""

import os
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from cavcore.datasets.example_set import Examples, make_object_array
from cavcore.utils.arrays import Array
from cavcore.utils.errors import InputError

if TYPE_CHECKING:
    from cavcore.datasets.tables.columns import Table


def _read_labels(group_by: str, examples: Examples, table: "Table | None") -> Array:
    if table is not None:
        labels = table.get_categories(group_by).to_numpy()
        if (labels == "").any():
            line = table.get_line_number(np.argmax(labels == ""))
            raise InputError(
                f"line {line} of {table.source} has no value in the column {group_by!r}."
            )
        return labels
    if examples.kind == "stored" and examples.items.in_memory is None:
        from cavcore.datasets.stored_arrays import read_array  # loads h5py

        return read_array(Path(examples.items.source), group_by)
    column, files = examples.selected_origins
    if column == "file" and group_by.casefold() == "folder":
        return np.array([os.path.dirname(file) for file in files])
    raise InputError(
        f"{group_by!r} cannot be a column, because this set is not a table. Set `group_by: folder` "
        "to group files by directory, list the examples in a table, or in Python pass one label "
        "for each example."
    )


def _convert_to_builtin(value: Any) -> Any:
    return value.tolist() if hasattr(value, "tolist") else value


def _convert_labels(in_memory_labels: Any, table: "Table | None") -> Array:
    values = _convert_to_builtin(in_memory_labels)
    if not isinstance(values, Iterable):
        raise InputError(f"expected a column name or a list of labels, not {values!r}.")
    # Tensors hash by identity, so equal labels would form separate groups.
    labels = make_object_array(map(_convert_to_builtin, values))
    if any(isinstance(label, list) for label in labels):
        raise InputError("expected one label for each example, not a list of labels.")
    if table is not None and len(labels) == len(table.frame):
        return labels[table.row_indices]
    return labels


def read_groups(
    group_by: str, examples: Examples, table: "Table | None", in_memory_labels: Any
) -> tuple[Array, Array]:
    """Return an integer group ID for each of `examples`, and the label of each ID.

    `table` has one row for each example, if they come from a table. `in_memory_labels` takes
    precedence over `group_by`. Raises InputError if a label is missing or there is only one group.
    """
    import pandas as pd  # slow to load, and most sets have no groups

    if in_memory_labels is None:
        labels = _read_labels(group_by, examples, table)
    else:
        labels = _convert_labels(in_memory_labels, table)
    if labels.shape != (len(examples),):
        raise InputError(
            f"expected a label for each of {len(examples)} examples, not the shape {labels.shape}."
        )
    groups, distinct_labels = pd.factorize(labels)
    if groups.min() < 0:
        raise InputError(f"the label of example {groups.argmin() + 1} is missing.")
    if len(distinct_labels) < 2:
        raise InputError("all examples are in one group, and an interval needs at least two.")
    return groups, distinct_labels
