"""Typed records, the container that collects them by table, and finished tables."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, fields, is_dataclass
from itertools import chain, groupby, repeat, takewhile
from operator import attrgetter
from typing import Any, ClassVar, NamedTuple, Self, TypeVar

Columns = dict[str, list[Any]]  # the values of each field, for all records of one table


@dataclass(frozen=True, kw_only=True)
class Record:
    """A row of the table named `table`. Subclasses are dataclasses whose fields are the columns.

    The four fields here are labels, which the pipeline fills in. A label that is None is no column.

    A field holds a number, a string, None, a list of those, bytes or a NumPy array. A field whose
    annotation is a dataclass (the class, not a string) contributes that class's fields as columns.

    The column `class` comes from a field `class_name`, or from a list `class_names`. In the second
    case the record stands for one row per class, and each of its arrays has one entry per class.
    """

    table: ClassVar[str]
    model: str | None = None
    layer: str | None = None
    concept: str | None = None
    method: str | None = None

    @property
    def labels(self) -> dict[str, str | None]:
        """The labels, as keyword arguments for a record that is derived from this one."""
        return {name: getattr(self, name) for name in _LABELS}


RecordT = TypeVar("RecordT", bound=Record)
_LABELS = [field.name for field in fields(Record)]
_COLUMN_NAMES = {"class_name": "class", "class_names": "class"}
# A table starts with those of these columns that it has. The others follow in the fields' order.
_LEADING_COLUMNS = ("model", "against", "layer", "concept", "class", "method")


class Table(NamedTuple):
    """A finished table. `rows` can be iterated once."""

    columns: list[str]
    rows: Iterable[tuple[Any, ...]]


def _make_getters(record_class: Any, prefix: str = "") -> dict[str, attrgetter]:
    """Return a getter for each column, including the columns of nested dataclasses."""
    getters: dict[str, attrgetter] = {}
    for field in fields(record_class):
        if is_dataclass(field.type):
            added = _make_getters(field.type, f"{prefix}{field.name}.")
        else:
            added = {field.name: attrgetter(prefix + field.name)}
        if repeated := getters.keys() & added.keys():
            raise TypeError(f"{record_class.__name__} has the columns {sorted(repeated)} twice.")
        getters |= added
    return getters


def _build_records(record_class: Any, columns: Columns) -> Iterator[Any]:
    values: dict[str, Iterable[Any]] = {}
    for field in fields(record_class):
        if is_dataclass(field.type):
            values[field.name] = _build_records(field.type, columns)
        elif field.name in columns or field.name not in _LABELS:
            values[field.name] = columns[field.name]
    for row in zip(*values.values(), strict=True):
        yield record_class(**dict(zip(values, row, strict=True)))


def _expand_classes(record: tuple[Any, ...], class_index: int) -> Iterator[tuple[Any, ...]]:
    """Return the row of each class that a record with `class_names` stands for."""
    names = record[class_index]
    cells = [v.tolist() if getattr(v, "ndim", 0) else repeat(v, len(names)) for v in record]
    cells[class_index] = names
    return zip(*cells, strict=True)


def _make_sort_key(
    names: list[str], orders: Mapping[str, Sequence[str]]
) -> Callable[[tuple[Any, ...]], list[int]]:
    """Return a sort key for rows with the columns `names`. Values not in `orders` come first."""
    ranks = [
        (names.index(name), {value: rank for rank, value in enumerate(values)})
        for name, values in orders.items()
        if name in names
    ]
    return lambda row: [rank_by_value.get(row[index], -1) for index, rank_by_value in ranks]


def _iterate_rows(
    columns: Columns, has_class_lists: bool, orders: Mapping[str, Sequence[str]]
) -> Iterator[tuple[Any, ...]]:
    names, records = list(columns), zip(*columns.values(), strict=True)
    get_row_key = _make_sort_key(names, orders)
    if not has_class_lists:
        yield from sorted(records, key=get_row_key)
        return
    # Expand one concept at a time, since the whole table may have millions of rows.
    outer_orders = dict(takewhile(lambda item: item[0] != "class", orders.items()))
    get_group_key, class_index = _make_sort_key(names, outer_orders), names.index("class")
    for _, group in groupby(sorted(records, key=get_group_key), get_group_key):
        rows = chain.from_iterable(_expand_classes(record, class_index) for record in group)
        yield from sorted(rows, key=get_row_key)


class PartialResult:
    """Records of any number of tables, such as those that one job of an analysis computes.

    They are held by column, so storing, labeling and merging them needs no record class.
    """

    def __init__(self, records: Iterable[Record] = ()) -> None:
        self.columns_by_table: dict[str, Columns] = {}
        self.add_records(records)

    @classmethod
    def from_parts(cls, parts: Iterable["PartialResult"]) -> Self:
        """Concatenate the tables of `parts`, in their order."""
        result = cls()
        for part in parts:
            for table, columns in part.columns_by_table.items():
                result.add_columns(table, columns)
        return result

    @classmethod
    def from_models(cls, parts: Mapping[str, Iterable["PartialResult"]]) -> Self:
        """Concatenate each model's parts, labeled with the model's name unless that is ""."""
        return cls.from_parts(
            part.add_labels(model=model or None) for model in parts for part in parts[model]
        )

    def add_columns(self, table: str, columns: Columns) -> None:
        """Append values to `table`. Raise a `ValueError` if it has other columns."""
        existing = self.columns_by_table.setdefault(table, {name: [] for name in columns})
        if existing.keys() != columns.keys():
            raise ValueError(
                f"The table {table!r} has the columns {[*existing]}, but got records with "
                f"{[*columns]}. Give all its records the same class and the same labels."
            )
        for name, values in columns.items():
            existing[name] += values

    def add_records(self, records: Iterable[Record]) -> None:
        """Append each record to its table."""
        for record_class, group in groupby(records, type):
            batch = list(group)
            columns = {
                name: list(map(getter, batch))
                for name, getter in _make_getters(record_class).items()
                if name not in _LABELS or getter(batch[0]) is not None
            }
            self.add_columns(batch[0].table, columns)

    def add_labels(self, **labels: str | None) -> "PartialResult":
        """Return a copy in which every record has those of `labels` that are not None."""
        result = PartialResult()
        for table, columns in self.columns_by_table.items():
            row_count = len(next(iter(columns.values())))
            added = {name: [v] * row_count for name, v in labels.items() if v is not None}
            result.columns_by_table[table] = columns | added
        return result

    def get_records(self, record_class: type[RecordT]) -> list[RecordT]:
        """Return the records of the table of `record_class`, in the order they were added."""
        columns = self.columns_by_table.get(record_class.table)
        return list(_build_records(record_class, columns)) if columns else []

    def select_tables(self, *record_classes: type[Record]) -> "PartialResult":
        """Return a copy that has only the tables of `record_classes`."""
        result = PartialResult()
        for record_class in record_classes:
            if columns := self.columns_by_table.get(record_class.table):
                result.add_columns(record_class.table, columns)
        return result

    def list_layers(self) -> list[str]:
        """Return the distinct labels `layer`, in the order of their first records."""
        labels = (columns.get("layer", ()) for columns in self.columns_by_table.values())
        return list(dict.fromkeys(chain.from_iterable(labels)))

    def build_table(self, table: str, orders: Mapping[str, Sequence[str]]) -> Table:
        """Return `table` with one row per class, sorted stably by the columns in `orders`.

        `orders` lists the values of each such column in their order. A table without records has
        default columns, so that its file has a header.
        """
        if not (stored := self.columns_by_table.get(table)):
            return Table(["layer", "concept", "method"], [])
        columns = {_COLUMN_NAMES.get(name, name): values for name, values in stored.items()}
        columns = {name: columns[name] for name in _LEADING_COLUMNS if name in columns} | columns
        return Table(list(columns), _iterate_rows(columns, "class_names" in stored, orders))
