"""The types that represent a set of examples, and seeded subsampling."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

import numpy as np

from cavcore.datasets.design import Design
from cavcore.utils.arrays import Array, make_rng

if TYPE_CHECKING:
    from cavcore.datasets.adjustment import AdjustmentSample

# "encoded" items are model inputs that cavcore made from others, so `preprocess` is not applied.
Kind = Literal["images", "texts", "rows", "arrays", "stored", "encoded"]
TextOrPair = str | tuple[str, str]
Indices = Array | slice | list[int]

TEXT_PAIR_SEPARATOR = " ‖ "  # joins a pair of texts for display
EXTENDED_PAIR_COUNT = 1500  # the most pairs evaluated before an effect is reported as negligible
NUMERIC_DTYPE_KINDS = "fiub"


class Origins(NamedTuple):
    """The source of each item: its file, its line number (from 1), or its row index (from 0)."""

    column: Literal["file", "line", "row"]
    values: Array

    def select_items(self, indices: Indices) -> "Origins":
        """Return the origins of the items at `indices`, which may be a Boolean mask."""
        return Origins(self.column, self.values[indices])


class Contents(NamedTuple):
    """All items of a file or a Python object, before any selection.

    `items` has a length. Except for `StoredArrays`, indexing it with an array returns images or
    their paths, texts, a `Table`, or model inputs (stacked or in a list), according to `kind`.
    `origins` is None if the items are identified by their indices.
    """

    kind: Kind
    items: Any
    origins: Origins | None = None


@dataclass(frozen=True)
class Examples:
    """A selection from the items of a set. Indexing narrows it; only `load_items` decodes data.

    Attributes
    ----------
    key
        The config key that defines the set, for error messages.
    kind, items, origins
        As in `Contents`. They cover all items, selected or not.
    indices
        The indices of the selected items.
    design
        For a concept, how its examples relate to its negatives.
    groups
        A group ID for each of `items`. Statistically dependent items share an ID.
    reopen_pairs
        For a paired concept that reached its `limit`, a function that takes another limit and
        returns the concept and its negatives.
    table_rows
        If the items are texts or image files from a table, the index of each one's row.
    group_labels
        The value of `group_by` for each group ID.
    adjustment_sample
        For an adjusted concept, the rows from which its finding is estimated.
    """

    key: str
    kind: Kind
    items: Any
    indices: Array
    design: Design = field(default_factory=Design)
    origins: Origins | None = None
    groups: Array | None = None
    reopen_pairs: "Callable[[int], Pairs] | None" = None
    table_rows: Array | None = None
    group_labels: Array | None = None
    adjustment_sample: "AdjustmentSample | None" = None

    @classmethod
    def from_contents(cls, key: str, contents: Contents) -> "Examples":
        """Select all items of `contents`."""
        kind, items, origins = contents
        return cls(key, kind, items, np.arange(len(items)), origins=origins)

    def __len__(self) -> int:
        return len(self.indices)

    def __getitem__(self, indices: Indices) -> "Examples":
        return replace(self, indices=self.indices[indices])

    def load_items(self) -> Any:
        """Return the selected items. Image files are returned as paths."""
        return self.items[self.indices]

    def load_texts(self) -> list[str]:
        """Return each selected text, with `TEXT_PAIR_SEPARATOR` between the two of a pair."""
        return [x if isinstance(x, str) else TEXT_PAIR_SEPARATOR.join(x) for x in self.load_items()]

    @property
    def has_image_files(self) -> bool:
        """Whether the items are the paths of image files."""
        return self.kind == "images" and isinstance(self.items, np.ndarray)

    @property
    def selected_origins(self) -> Origins:
        """The origins of the selected items."""
        if self.has_image_files:
            return Origins("file", self.items[self.indices])
        origins = self.origins or (self.items.origins if self.kind == "rows" else None)
        return origins.select_items(self.indices) if origins else Origins("row", self.indices)

    @property
    def source_indices(self) -> Array:
        """The selected items' indices in their table, file or list, before any filtering."""
        if self.table_rows is not None:
            return self.table_rows[self.indices]
        if self.kind == "rows":
            return self.items.frame_indices[self.indices]
        column, values = self.selected_origins
        return self.indices if column == "file" else values - (column == "line")

    def list_image_files(self) -> list[Any]:
        """Return the selected image files, and those of `adjustment_sample`."""
        sets = [self, *(self.adjustment_sample.sides if self.adjustment_sample else ())]
        return [file for side in sets if side.has_image_files for file in side.load_items()]

    @property
    def selected_groups(self) -> list[int]:
        """The group IDs of the selected items; empty if the set has no groups."""
        return [] if self.groups is None else self.groups[self.indices].tolist()

    def describe_example(self, index: int) -> str:
        """Return a phrase that identifies the selected example at `index` in an error message."""
        column, values = self.selected_origins
        if column == "file":
            return str(values[index])
        return f"example {self.indices[index] + 1} of {self.key}"


Pairs = tuple[Examples, Examples]  # the concept's examples and their negatives, in the same order


def make_object_array(values: Iterable[Any]) -> Array:
    """Return a one-dimensional array of dtype object, even if the values are sequences."""
    return np.fromiter(values, object)


def shuffle_indices(count: int, data_seed: int, purpose: str) -> Array:
    """Return the indices below `count` in the order in which `sample_indices` takes them."""
    return make_rng(data_seed, "limit", purpose).permutation(count)


def sample_indices(count: int, limit: int | str | None, data_seed: int, purpose: str) -> Array:
    """Return a sorted sample of `limit` indices below `count`, or all for "all" and None.

    `data_seed` and `purpose` seed the sample. It contains the sample of every smaller limit.
    """
    if not isinstance(limit, int) or limit >= count:
        return np.arange(count)
    return np.sort(shuffle_indices(count, data_seed, purpose)[:limit])
