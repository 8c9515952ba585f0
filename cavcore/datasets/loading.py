"""Opening a study's example sets: reading, filtering, grouping, pairing and subsampling."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from cavcore.config.inputs import ExampleSet, NamedSet, Setup
from cavcore.datasets import pairs
from cavcore.datasets.example_set import (
    NUMERIC_DTYPE_KINDS,
    Contents,
    Examples,
    Pairs,
    make_object_array,
    sample_indices,
)
from cavcore.datasets.groups import read_groups
from cavcore.datasets.paths import TABLE_SUFFIXES, get_suffix, list_example_files
from cavcore.datasets.texts import read_lines
from cavcore.datasets.user_code import UserCode, wrap_user_errors
from cavcore.utils.arrays import Array
from cavcore.utils.errors import InputError, format_values, prefix_errors

if TYPE_CHECKING:
    from cavcore.datasets.covariates import Covariate
    from cavcore.datasets.tables.columns import Table

    _Sides = tuple[Pairs, list[Covariate]]

# By their placeholders in the config: a set's `Contents`, an edit function, or `group_by` labels.
InMemoryObjects = Mapping[str, Any]


def _open_npy_file(path: Path) -> Array:
    try:
        array = np.lib.format.open_memmap(path, "r")
    except (OSError, ValueError, EOFError) as error:
        raise InputError(f"{path} is not a numeric array: {error}") from error
    if array.ndim < 2 or array.dtype.kind not in NUMERIC_DTYPE_KINDS:
        raise InputError(
            f"{path} must be a numeric array of shape (examples, ...), not {array.dtype} of shape "
            f"{array.shape}."
        )
    return array


def _list_required_columns(named: NamedSet) -> list[str]:
    """List the table columns by which the set's examples are filtered, read or paired."""
    spec = named.examples
    image_columns = [spec.image_column] if spec.image_column else []
    pairing = named.pairing
    attributes = [named.name] if pairing and pairing.kind == "attributes" else []
    attributes += pairing.covariates if pairing else []
    return [*spec.within, *spec.where, *spec.text_columns, *image_columns, *attributes]


def _get_table_key(spec: ExampleSet) -> tuple[str | None, ...]:
    """Return a value that is equal for sets that select from the same table."""
    return spec.path, spec.pattern, spec.sheet


def _read_set_files(named: NamedSet, model_columns: Sequence[str]) -> Contents:
    """Return all items at the set's path. `model_columns` help to find a table's header."""
    spec, path = named.examples, Path(named.examples.path or "")
    files = list_example_files(path, spec.pattern)
    suffix, required_columns = get_suffix(files[0]), _list_required_columns(named)
    if spec.sheet and suffix != ".xlsx":
        raise InputError(f"'sheet' applies only to an .xlsx workbook, and {path} is not one.")
    if suffix in TABLE_SUFFIXES or (suffix == ".txt" and (path.is_dir() or required_columns)):
        from cavcore.datasets.tables.loading import read_table, read_text_files  # loads pandas

        if not path.is_dir():
            group_columns = [spec.group_by] if spec.group_by else []
            expected_columns = [*required_columns, *model_columns, *group_columns]
            return Contents("rows", read_table(files, spec, expected_columns))
        if suffix != ".txt":
            raise InputError(f"{path} is a directory of tables. Set 'path' to one of them.")
        return Contents("rows", read_text_files(path, files, spec.encoding))
    if path.is_dir():
        return Contents("images", make_object_array(files))
    if suffix == ".txt":
        return read_lines(path, spec.encoding)
    if suffix == ".npy":
        return Contents("arrays", _open_npy_file(path))
    from cavcore.datasets.stored_arrays import open_stored_arrays  # loads h5py

    group = "gradients" if named.role == "class" else "activations"
    return Contents("stored", open_stored_arrays(path, group))


def _resolve_image_paths(table: "Table", spec: ExampleSet, column: str) -> Array:
    """Return the paths in `column`. They are relative to `root`, by default the table's parent."""
    root = Path(spec.root or table.image_directory or Path(spec.path or "").parent).expanduser()
    prefix = "" if root == Path() else f"{root}/"
    names = table.get_file_names(column)
    return make_object_array(name if name.startswith("/") else prefix + name for name in names)


def _extract_texts(table: "Table", columns: Sequence[str]) -> "tuple[Contents, Table]":
    """Return the texts of one column or the pairs of two, and the rows that are not blank."""
    column_texts = [table.get_texts(column) for column in columns]
    has_text = np.array([texts != "" for texts in column_texts])
    is_complete = np.logical_and.reduce(has_text)
    if (is_partial := has_text.any(axis=0) & ~is_complete).any():
        raise InputError(
            f"{table.source}: line {table.get_line_number(is_partial.argmax())} has only one of "
            f"{format_values(columns)}. Add the other text, or delete the line."
        )
    is_single = len(columns) == 1
    texts = column_texts[0] if is_single else make_object_array(zip(*column_texts, strict=True))
    table = table[is_complete]
    return Contents("texts", texts[is_complete], table.origins), table


def _check_text_kinds(sets: Sequence[Examples]) -> None:
    """Raise InputError if some sets have single texts and others have text pairs."""
    text_sets = (examples for examples in reversed(sets) if examples.kind == "texts")
    first_keys = {isinstance(texts[:1].load_items()[0], str): texts.key for texts in text_sets}
    if len(first_keys) > 1:
        raise InputError(
            f"{first_keys[False]} holds pairs of texts and {first_keys[True]} single ones, so the "
            "study would measure that difference. Use the same number of text columns in all sets."
        )


@dataclass
class SetLoader:
    """Opens example sets, and reads a table only once if several sets share it.

    `model_columns` are the columns that the model reads; they help to find a table's header.
    The methods raise InputError with the config key of a set that cannot be used.
    """

    data_seed: int
    model_columns: Sequence[str] = ()
    in_memory: InMemoryObjects = field(default_factory=dict)
    _table_cache: dict[tuple[str | None, ...], Contents] = field(default_factory=dict, init=False)

    def open_set(self, named: NamedSet) -> Examples:
        """Open one set without pairing it, and subsample it to its `limit`."""
        with prefix_errors(named.config_key):
            examples, _ = self._select_examples(named)
        purpose = "concept" if named.role == "observed" else named.role
        indices = sample_indices(len(examples), named.examples.limit, self.data_seed, purpose)
        return examples[indices]

    def open_sets(self, sets: Sequence[NamedSet]) -> list[Examples]:
        """Open all sets in order. A set with a `pairing` must be followed by its negatives."""
        opened: list[Examples] = []
        remaining = iter(sets)
        for named in remaining:
            if not named.pairing:
                opened.append(self.open_set(named))
                continue
            open_pairs = partial(self._open_pairs, named, next(remaining))
            concept, negatives = open_pairs(named.examples.limit)
            if len(concept) == named.examples.limit and concept.design.evidence == "paired":
                concept = replace(concept, reopen_pairs=open_pairs)
            opened += [concept, negatives]
        _check_text_kinds(opened)
        return opened

    def _read_files(self, named: NamedSet) -> Contents:
        spec, required_columns = named.examples, _list_required_columns(named)
        key = *_get_table_key(spec), spec.encoding, spec.image_column
        contents = self._table_cache.get(key)
        is_table = required_columns or get_suffix(Path(spec.path or "")) in TABLE_SUFFIXES
        if not (contents and is_table and contents.items.has_columns(required_columns)):
            contents = _read_set_files(named, self.model_columns)
        if contents.kind == "rows":
            self._table_cache[key] = contents
        return contents

    def _read_contents(self, named: NamedSet) -> Contents:
        """Return all items of the set's source. A table is filtered by `within`, not `where`."""
        spec = named.examples
        contents = self.in_memory.get(spec.path or "") or self._read_files(named)
        if contents.kind == "rows":
            return Contents("rows", contents.items.filter_rows(spec.within))
        if named.pairing and named.pairing.kind == "adjusted":
            raise InputError(
                f"'adjust_for' names columns of a table, and {spec.path} is not one. List the "
                "examples in a table, and set `column` or `image_column`."
            )
        has_attributes = named.pairing is not None and named.pairing.kind == "attributes"
        if spec.where or spec.column or spec.image_column or has_attributes:
            raise InputError(
                f"'where' and column options apply only to a table, and {spec.path} is not one."
            )
        return contents

    def _select_examples(self, named: NamedSet) -> "tuple[Examples, Table | None]":
        """Return all examples that meet the set's conditions, and their table rows, if any."""
        spec, contents, table = named.examples, self._read_contents(named), None
        if contents.kind == "rows":
            table = contents.items.filter_rows(spec.where)
            default_columns = ["text"] if Path(spec.path or "").is_dir() else []
            text_columns = spec.text_columns or default_columns
            if spec.image_column:
                contents = Contents("images", _resolve_image_paths(table, spec, spec.image_column))
            elif text_columns and named.role != "training":
                contents, table = _extract_texts(table, text_columns)
            else:
                contents = Contents("rows", table)
        examples = Examples.from_contents(named.config_key, contents)
        if table is not None and examples.kind != "rows":
            examples = replace(examples, table_rows=table.frame_indices)
        if named.role == "training" and examples.kind != "rows":
            raise InputError(f"a model is trained on a table, and {spec.path} is not one.")
        if len(examples) < (min_count := 1 if named.role == "class" else 2):
            raise InputError(
                f"{spec.path} has {len(examples)} examples, which is too few. The minimum is "
                f"{min_count}."
            )
        return self._add_groups(examples, spec, table), table

    def _add_groups(self, examples: Examples, spec: ExampleSet, table: "Table | None") -> Examples:
        if spec.group_by is None:
            return examples
        with prefix_errors("group_by"):
            labels = self.in_memory.get(spec.group_by)
            groups, group_labels = read_groups(spec.group_by, examples, table, labels)
        return replace(examples, groups=groups, group_labels=group_labels)

    def _load_edit(self, named: NamedSet, reference: str) -> Callable[[Any], Any]:
        key = f"{named.config_key}.edit"
        if reference in self.in_memory:
            return wrap_user_errors(key, self.in_memory[reference])
        with UserCode() as code:
            return code.import_function(key, reference)

    def _open_attribute_sides(self, named: NamedSet) -> "_Sides":
        """Return the examples with and without an attribute, and the other attributes."""
        from cavcore.datasets.covariates import Covariate  # loads pandas

        assert named.pairing is not None
        with prefix_errors(named.config_key):
            examples, table = self._select_examples(named)
            assert table is not None
            flags = table.get_flags(named.name)
            rows = np.flatnonzero(flags), np.flatnonzero(flags == 0)
            if min(map(len, rows)) < 2:
                raise InputError(
                    f"{len(rows[0])} examples have {named.name!r} and {len(rows[1])} lack it. Both "
                    "counts must be at least 2."
                )
            table, names = table[np.concatenate(rows)], named.pairing.covariates
            covariates = [Covariate(name, table.get_flags(name)) for name in names]
        return (examples[rows[0]], examples[rows[1]]), covariates

    def _open_adjusted_sides(self, concept: NamedSet, negatives: NamedSet) -> "_Sides":
        """Return the concept's examples and its negatives, and their columns of `adjust_for`."""
        from cavcore.datasets.covariates import Covariate  # loads pandas

        assert concept.pairing is not None
        with prefix_errors(concept.config_key):
            examples, table = self._select_examples(concept)
        with prefix_errors(negatives.config_key):
            others, other_table = self._select_examples(negatives)
        assert table is not None and other_table is not None
        if _get_table_key(concept.examples) == _get_table_key(negatives.examples):
            lacks_concept = ~np.isin(others.source_indices, examples.source_indices)
            others, other_table = others[lacks_concept], other_table[lacks_concept]
        with prefix_errors(f"{concept.config_key}.adjust_for"):
            if len(others) < 2:
                raise InputError(
                    f"{len(others)} of the negatives in {other_table.source} lack the concept. At "
                    "least 2 are needed."
                )
            tables, names = (table, other_table), concept.pairing.covariates
            return (examples, others), [Covariate.from_tables(name, tables) for name in names]

    def _open_adjusted_pairs(self, concept: NamedSet, negatives: NamedSet) -> Pairs:
        from cavcore.datasets.adjustment import make_adjusted_pairs  # loads pandas

        assert concept.pairing is not None
        if is_attribute := concept.pairing.kind == "attributes":
            sides, covariates = self._open_attribute_sides(concept)
        else:
            sides, covariates = self._open_adjusted_sides(concept, negatives)
        specs = concept.examples, negatives.examples
        sources = [spec.model_dump_json(exclude={"where", "within", "limit"}) for spec in specs]
        with prefix_errors(f"{concept.config_key}.adjust_for"):
            return make_adjusted_pairs(
                sides, sources, covariates, specs[0].limit, self.data_seed, not is_attribute
            )

    def _open_pairs(self, concept: NamedSet, negatives: NamedSet, limit: int | str | None) -> Pairs:
        concept = concept.replace(examples=concept.examples.replace(limit=limit))
        key, spec, pairing = concept.config_key, concept.examples, concept.pairing
        assert pairing is not None
        if pairing.kind in ("adjusted", "attributes"):
            return self._open_adjusted_pairs(concept, negatives)
        if pairing.edit:
            edit = self._load_edit(concept, pairing.edit)
            return pairs.make_edited_pairs(self.open_set(concept), edit, self.data_seed)
        if pairing.kind == "columns":
            with prefix_errors(key):
                contents = self._read_contents(concept)
                has_concept = contents.items.match_conditions(spec.where)
                rows = self._add_groups(Examples.from_contents(key, contents), spec, contents.items)
            return pairs.make_column_pairs(spec, rows, has_concept, self.data_seed)
        with prefix_errors(key):
            examples, _ = self._select_examples(concept)
        if pairing.kind == "words":
            from cavcore.datasets.words import make_word_pairs  # loads regex

            with prefix_errors(f"{key}.words"):
                return make_word_pairs(examples, pairing.words, limit, self.data_seed)
        with prefix_errors(negatives.config_key):
            negative_examples, _ = self._select_examples(negatives)
        specs = spec, negatives.examples
        return pairs.make_given_pairs(specs, (examples, negative_examples), self.data_seed)


def open_sets(setup: Setup, in_memory: InMemoryObjects | None = None) -> list[Examples]:
    """Open all of `setup.sets`, in order."""
    loader = SetLoader(setup.data_seed, setup.model.columns or [], in_memory or {})
    return loader.open_sets(setup.sets)


def open_training_table(setup: Setup, in_memory: InMemoryObjects | None = None) -> "Table":
    """Return the rows of `model.table`, on which a model with `source: train` is trained."""
    named = setup.training_set
    assert named is not None and setup.model.target is not None
    loader = SetLoader(setup.data_seed, [setup.model.target], in_memory or {})
    return loader.open_set(named).load_items()


def check_images_readable(sets: Iterable[Examples]) -> None:
    """Raise one InputError that lists the image files of `sets` that cannot be decoded."""
    if files := list(dict.fromkeys(f for examples in sets for f in examples.list_image_files())):
        from cavcore.datasets.images import check_image_files  # loads Pillow

        check_image_files(files)
