"""Building pairs of examples that differ in a concept and are otherwise as similar as possible.

The pairs of `words` and of adjusted concepts have modules of their own.
"""

import os
import random
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from cavcore.config.inputs import ExampleSet
from cavcore.datasets.design import Design
from cavcore.datasets.duplicates import label_duplicate_rows
from cavcore.datasets.example_set import Examples, Pairs, make_object_array, sample_indices
from cavcore.datasets.in_memory import LazyItems
from cavcore.datasets.model_inputs import map_parts
from cavcore.datasets.text_alignment import align_texts
from cavcore.utils.arrays import Array, make_rng
from cavcore.utils.errors import InputError, format_values

if TYPE_CHECKING:
    from cavcore.datasets.tables.columns import Table

_DERIVED_DESIGN = Design(evidence="paired", is_derived=True)
_GLOBAL_RNG_LOCK = threading.Lock()
_MAX_BIN_COUNT = 100
_MIN_ROWS_PER_BIN = 10
_MIN_ERROR_REDUCTION = 10  # the factor by which a related column beats the majority class


def _index_by_file_name(examples: Examples, directory: str) -> dict[str, int]:
    """Map each file's relative path, without suffix and case, to its index."""
    indices: dict[str, int] = {}
    for index, file in enumerate(examples.items):
        name = os.path.splitext(os.path.relpath(file, directory))[0].casefold()
        if name in indices:
            raise InputError(
                f"{examples.key}: two files are named {name!r}, so neither can be paired. Rename "
                "or remove one."
            )
        indices[name] = index
    return indices


def make_given_pairs(specs: tuple[ExampleSet, ExampleSet], sets: Pairs, data_seed: int) -> Pairs:
    """Pair two sets that the user declared as paired, and subsample the pairs.

    Images in two directories pair by file name, texts by line number, and all else by index.
    Raises InputError if the sets do not match.
    """
    concept, negatives = sets
    concept_spec, negatives_spec = specs
    paths = [spec.path or "" for spec in specs]
    if concept.kind == negatives.kind == "images" and all(Path(path).is_dir() for path in paths):
        concept_indices, negative_indices = map(_index_by_file_name, sets, paths)
        if unpaired := sorted(concept_indices.keys() ^ negative_indices.keys()):
            raise InputError(
                f"{concept.key}: files pair by name, and only one of the two directories has "
                f"{format_values(unpaired, 4)}."
            )
        negatives = negatives[[negative_indices[name] for name in concept_indices]]
    elif concept.kind == negatives.kind == "texts":
        # Titles and multiline cells shift the line numbers of two tables against each other.
        has_table = concept_spec.column or negatives_spec.column
        prefer_numbers = concept_spec.path == negatives_spec.path or not has_table
        concept, negatives = align_texts(concept, negatives, prefer_numbers)
    if len(concept) != len(negatives):
        raise InputError(
            f"{concept.key}: examples pair by index, but there are {len(concept)} examples and "
            f"{len(negatives)} negatives."
        )
    indices = sample_indices(len(concept), concept_spec.limit, data_seed, "concept")
    design = Design(evidence="paired", is_given=True)
    return replace(concept[indices], design=design), negatives[indices]


def _copy_array(array: Any) -> Any:
    return array.clone() if hasattr(array, "clone") else np.array(array)


def make_edited_pairs(originals: Examples, edit: Callable[[Any], Any], data_seed: int) -> Pairs:
    """Pair the result of `edit` on each example with the original.

    The global RNGs are seeded for each example. Texts and rows are edited immediately; images and
    arrays are edited each time they are loaded.
    """
    key, kind, count = originals.key, originals.kind, len(originals)
    if kind == "stored":
        raise InputError(f"{key}: an edit needs a model to run, not stored activations.")

    def apply_edit(example: Any, index: int, result_type: type = object) -> Any:
        seed = int(make_rng(data_seed, "edit", index).integers(2**32))
        with _GLOBAL_RNG_LOCK:
            random.seed(seed)
            np.random.seed(seed)
            if "torch" in sys.modules:
                sys.modules["torch"].default_generator.manual_seed(seed)
            result = edit(example)
        if result is None:
            raise InputError(f"{key}: its edit returns None. Return the edited example.")
        if not isinstance(result, result_type):
            raise InputError(
                f"{key}: its edit must return the type of its argument, {result_type.__name__}, "
                f"not {type(result).__name__}."
            )
        return result

    def load_edited_example(index: int) -> Any:
        batch = originals[index : index + 1].load_items()
        if kind == "images":
            from cavcore.datasets.images import Image, open_image  # loads Pillow

            return apply_edit(open_image(batch[0], keep_bit_depth=True), index, Image.Image)
        example = batch[0] if isinstance(batch, list) else map_parts(lambda part: part[0], batch)
        return apply_edit(map_parts(_copy_array, example), index)  # `edit` may work in place

    items: Array | Table | LazyItems = LazyItems(count, load_edited_example)
    if kind == "texts":
        texts = enumerate(originals.load_items())
        items = make_object_array(apply_edit(text, index, type(text)) for index, text in texts)
    elif kind == "rows":
        from cavcore.datasets.tables.loading import convert_records_to_table  # loads pandas

        table = originals.load_items()
        rows = [apply_edit(row, index, dict) for index, row in enumerate(table.to_records())]
        items = convert_records_to_table(f"the edited rows of {key}", rows, table.column_names)
    origins = originals.selected_origins
    return Examples(key, kind, items, np.arange(count), _DERIVED_DESIGN, origins), originals


def _bin_column(table: "Table", name: str) -> Array | None:
    """Return each row's category or quantile bin, or None for a text column of high cardinality."""
    codes = table.get_codes(name)
    bin_count = min(_MAX_BIN_COUNT, len(codes) // _MIN_ROWS_PER_BIN)
    if codes.max() < bin_count:
        return codes
    with suppress(InputError):  # the column is not numeric
        numbers = table.get_numbers(name).to_numpy()
        return np.searchsorted(np.sort(numbers), numbers) * bin_count // len(numbers)
    return None


def _find_related_columns(table: "Table", has_concept: Array, excluded: list[str]) -> list[str]:
    """List the columns that predict `has_concept` far better than the majority class does."""
    max_error_count = min(has_concept.sum(), (~has_concept).sum()) / _MIN_ERROR_REDUCTION
    related = []
    for name in table.column_names:
        if name not in excluded and (bins := _bin_column(table, name)) is not None:
            positive_counts, counts = np.bincount(bins, has_concept), np.bincount(bins)
            if np.minimum(positive_counts, counts - positive_counts).sum() <= max_error_count:
                related.append(name)
    return related


def _label_donors(spec: ExampleSet, rows: Examples, donor_indices: Array) -> Array | None:
    """Return each donor's sampling unit, or None if `where` alone determines the copied cells."""
    if all(len(condition.any_of or ()) == 1 for condition in spec.where.values()):
        return None
    if rows.groups is not None:
        return rows.groups[donor_indices]
    distinct_indices, inverse = np.unique(donor_indices, return_inverse=True)
    return label_duplicate_rows(rows.items[distinct_indices])[inverse]


def make_column_pairs(
    spec: ExampleSet, rows: Examples, has_concept: Array, data_seed: int
) -> Pairs:
    """Pair table rows that lack the concept (recipients) with copies that have it.

    Each copy takes the columns of `spec.where` from a row that has the concept (a donor).
    `has_concept` is a Boolean mask over `rows`.
    """
    key, table, candidates = rows.key, rows.items, np.flatnonzero(~has_concept)
    if len(candidates) < 2:
        raise InputError(
            f"{key}: pairs are made from the rows that lack the concept, and {table.source} has "
            f"{len(candidates)}. Set `paired: false` to compare its rows with the pool."
        )
    sample = sample_indices(len(candidates), spec.limit, data_seed, "negatives")
    recipient_indices, count = candidates[sample], len(sample)
    shuffled_donors = make_rng(data_seed, "donors").permutation(np.flatnonzero(has_concept))
    donor_indices = np.resize(shuffled_donors, count)
    columns = [table.resolve_column(name) for name in spec.where]
    design = _DERIVED_DESIGN.replace(
        columns=columns,
        related_columns=_find_related_columns(table, has_concept, columns),
        matching_rows=int(has_concept.sum()),
    )
    originals = table[recipient_indices]
    edited = originals.replace_columns(table[donor_indices], columns)
    donor_groups = _label_donors(spec, rows, donor_indices)
    recipient_groups = None if rows.groups is None else rows.groups[recipient_indices]
    return (
        Examples(key, "rows", edited, np.arange(count), design, groups=donor_groups),
        Examples(key, "rows", originals, np.arange(count), groups=recipient_groups),
    )
