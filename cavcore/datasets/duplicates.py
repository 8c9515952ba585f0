"""Detecting inputs that repeat more often than chance explains.

Equal rows of a table with a few categorical columns are usually independent observations. Equal
rows with continuous values are duplicates of one observation. Activations cannot distinguish the
two cases, so the inputs are inspected.
"""

from collections import Counter
from typing import TYPE_CHECKING

import numpy as np

from cavcore.datasets.design import InputProfile
from cavcore.datasets.example_set import Examples, sample_indices
from cavcore.datasets.in_memory import StackedInputs
from cavcore.utils.arrays import Array, to_numpy

if TYPE_CHECKING:
    from cavcore.datasets.tables.columns import Table

_MAX_EXAMPLE_COUNT = 5000
_MAX_COLUMN_COUNT = 256
_MIN_DUPLICATE_FRACTION = 0.1
# These two fractions are a column's distinct values divided by the table's distinct rows.
_MAX_CATEGORICAL_FRACTION = 0.1
_MIN_CONTINUOUS_FRACTION = 0.8
_MIN_CONTINUOUS_VALUE_COUNT = 4
# The collision probability of rows, divided by its value for independent columns. Correlated
# columns give a smaller ratio.
_MIN_COLLISION_RATIO = 100


def _compute_collision_probability(codes: Array) -> float:
    """Return the probability that two random elements of `codes` are equal."""
    return np.square(np.bincount(codes) / len(codes)).sum()


def _label_duplicates(columns: list[Array], row_count: int) -> Array:
    """Label the rows so that equal rows share a label, unless chance explains their frequency."""
    unique_labels = np.arange(row_count)
    column_codes = [np.unique(column, return_inverse=True)[1] for column in columns]
    # A column in which no value repeats, such as a row ID, would hide every duplicate.
    column_codes = [codes for codes in column_codes if codes.max() + 1 < row_count]
    if not column_codes:
        return unique_labels
    distinct_rows, labels = np.unique(np.column_stack(column_codes), axis=0, return_inverse=True)
    threshold = max(_MIN_CONTINUOUS_VALUE_COUNT, _MIN_CONTINUOUS_FRACTION * len(distinct_rows))
    has_continuous_column = np.any(distinct_rows.max(axis=0) + 1 >= threshold)
    expected = np.prod([_compute_collision_probability(codes) for codes in column_codes])
    exceeds_chance = _compute_collision_probability(labels) > _MIN_COLLISION_RATIO * expected
    has_duplicates = (has_continuous_column and len(column_codes) > 1) or exceeds_chance
    return labels if has_duplicates else unique_labels


def _get_column_codes(table: "Table") -> list[Array]:
    names = [name for name, count in Counter(table.column_names).items() if count == 1]
    return [table.get_codes(name) for name in names[:_MAX_COLUMN_COUNT]]


def label_duplicate_rows(table: "Table") -> Array:
    """Return an integer label for each row of `table`; only duplicates share a label."""
    return _label_duplicates(_get_column_codes(table), len(table))


def _get_columns(examples: Examples) -> list[Array] | None:
    if examples.kind == "rows":
        return _get_column_codes(examples.load_items())
    if examples.kind == "arrays" and isinstance(examples.items, np.ndarray | StackedInputs):
        shape: tuple[int, ...] = getattr(examples[:1].load_items(), "shape", ())
        if len(shape) == 2 and shape[1] <= _MAX_COLUMN_COUNT:
            return list(to_numpy(examples.load_items()).T)
    return None


def profile_inputs(examples: Examples) -> InputProfile:
    """Profile a sample of texts, rows or narrow arrays. Other inputs give an empty profile."""
    examples = examples[sample_indices(len(examples), _MAX_EXAMPLE_COUNT, 0, "copies")]
    max_distinct_count = (1 - _MIN_DUPLICATE_FRACTION) * len(examples)
    if examples.kind == "texts":
        texts = {" ".join(str(text).casefold().split()) for text in examples.load_items()}
        return InputProfile(has_copies=len(texts) < max_distinct_count)
    if (columns := _get_columns(examples)) is None:
        return InputProfile()
    distinct_count = len(np.unique(_label_duplicates(columns, len(examples))))
    value_counts = np.array([len(np.unique(column)) for column in columns])
    is_continuous = value_counts > _MAX_CATEGORICAL_FRACTION * distinct_count
    has_categories = np.any((value_counts > 1) & ~is_continuous)
    return InputProfile(
        has_copies=distinct_count < max_distinct_count,
        continuous_count=int(is_continuous.sum()) if has_categories else None,
    )
