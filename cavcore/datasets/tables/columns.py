"""`Table`: a selection of rows whose columns are parsed as categories, numbers, flags or texts.

Column names and categories are compared in a normalized form, which ignores case and spacing.
"""

import re
import unicodedata
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any, SupportsIndex

import numpy as np
import pandas as pd

from cavcore.config.inputs import Condition
from cavcore.datasets.example_set import Indices, Origins, make_object_array
from cavcore.datasets.texts import clean_text
from cavcore.utils.arrays import Array
from cavcore.utils.errors import InputError, format_values, suggest_choices

_MISSING_VALUES = {"", "?", "na", "n/a", "#n/a", "nan", "null", "<na>", "nat"}
_SPREADSHEET_ERRORS = {"#NAME?", "#N/A", "#REF!", "#VALUE!", "#DIV/0!"}
_BOOLEAN_ALIASES = {"yes": "true", "no": "false"}  # YAML reads an unquoted yes as true
_FLAG_VALUES = {"1": 1, "+1": 1, "true": 1, "0": 0, "false": 0, "-1": -1}
_INVALID_FLAG = 2

_FORMATTED_NUMBER = r"[-+(]?[$€£¥]? ?-?\d[\d.,' ]*(e[-+]\d+)? ?[-)%$€£¥]?"
_DECIMAL_COMMA_NUMBER = r"-?\d+(,\d+)?(e[-+]\d+)?"
_COMMA_GROUPED_INTEGER = r"-?[1-9]\d{0,2}(,\d{3})*|0"
_POINT_GROUPED_INTEGER = r"-?[1-9]\d{0,2}(\.\d{3})*|0"

_MIN_NUMERIC_FRACTION = 0.7
_MAX_CODE_COUNT = 10  # distinct values of a column of category codes, such as 0, 1, 2, "3+"
_SAMPLE_ROW_COUNT = 100  # searched for decimal commas
_MAX_REPORTED_VALUE_COUNT = 45


def normalize_column_name(name: str) -> str:
    """Return a form in which `Home Town`, `home_town` and `hometown` are equal."""
    folded = unicodedata.normalize("NFKC", name).casefold()
    return re.sub(r"[\s_-]+", "", folded) or folded


def contains_columns(header: Iterable[str], columns: Iterable[str]) -> bool:
    """Return whether `header` has all of `columns`, compared in normalized form."""
    return set(map(normalize_column_name, columns)) <= set(map(normalize_column_name, header))


def _normalize_cell(value: Any) -> str:
    text = unicodedata.normalize("NFKC", "" if value is None else str(value))
    text = " ".join(text.casefold().replace("−", "-").strip("\0").split())
    return "" if text in _MISSING_VALUES else text


def normalize_category(value: Any) -> str:
    """Return a form in which `Male`, ` male ` and `male.` are equal, as are `1` and `1.0`."""
    text = _normalize_cell(value).removesuffix(".")
    if re.fullmatch(r"-?\d+(\.0|(\.\d+)?e[-+]\d+)", text):
        return repr(float(text)).removesuffix(".0")
    return _BOOLEAN_ALIASES.get(text, text)


class _ParsedColumn:
    """All rows of a column, so that a cell is parsed identically in every selection of rows.

    Each distinct value is parsed once; `codes` has the index of each row's distinct value.
    """

    def __init__(self, cells: pd.Series, table_has_decimal_commas: bool) -> None:
        self.table_has_decimal_commas = table_has_decimal_commas
        first_value = next(iter(cells.dropna()), "")
        self.has_lists = isinstance(first_value, tuple | list | dict | np.ndarray)
        cells = cells.map(str) if self.has_lists else cells
        self.codes, self._raw_values = pd.factorize(cells, use_na_sentinel=False)
        self.is_free_text = 2 * len(self._raw_values) > len(self.codes)  # most cells are distinct

    @cached_property
    def normalized_values(self) -> pd.Series:
        return pd.Series([_normalize_cell(value) for value in self._raw_values], dtype=str)

    @cached_property
    def texts(self) -> Array | None:
        if self.has_lists or any(isinstance(value, tuple) for value in self._raw_values):
            return None
        values = pd.Series(self._raw_values, dtype=object).fillna("")
        texts = (clean_text(str(value)) for value in values)
        texts = ("" if text.strip() in _SPREADSHEET_ERRORS else text for text in texts)
        return make_object_array(texts)[self.codes]

    @cached_property
    def flags(self) -> Array:
        categories = map(normalize_category, self.normalized_values)
        flags = [_FLAG_VALUES.get(category, _INVALID_FLAG) for category in categories]
        return np.array(flags, np.int8)[self.codes]

    @cached_property
    def categories(self) -> Array:
        return make_object_array(map(normalize_category, self.normalized_values))[self.codes]

    @cached_property
    def numbers(self) -> Array:
        """NaN where a cell is missing, and infinity where it is not an unambiguous number."""
        texts = self.normalized_values
        present = texts[texts != ""]
        if len(present) and present.isin(["true", "false"]).all():
            texts = texts.replace({"true": "1", "false": "0"})
        is_decimal = present.str.contains(",") & ~present.str.fullmatch(_COMMA_GROUPED_INTEGER)
        if present.str.fullmatch(_DECIMAL_COMMA_NUMBER).all() and is_decimal.any():
            texts = texts.str.replace(",", ".")
        elif self.table_has_decimal_commas and present.str.fullmatch(_POINT_GROUPED_INTEGER).all():
            texts = texts.str.replace(".", " ")  # 1.234 could mean 1234, so it must not parse
        values = pd.to_numeric(texts, errors="coerce").to_numpy(float)
        return np.where(np.isnan(values) & (texts != ""), np.inf, values)[self.codes]

    @cached_property
    def is_numeric(self) -> bool:
        """Whether so many cells look like numbers that the others are errors, not categories."""
        texts = self.normalized_values
        is_present = (texts != "").to_numpy()
        is_formatted = texts.str.fullmatch(_FORMATTED_NUMBER).to_numpy(bool)
        is_number = is_formatted | pd.to_numeric(texts, errors="coerce").notna().to_numpy()
        if is_present.sum() <= _MAX_CODE_COUNT and not is_number[is_present].all():
            return False
        min_count = _MIN_NUMERIC_FRACTION * is_present[self.codes].sum()
        return bool(is_number[self.codes].sum() > min_count)


@dataclass(frozen=True)
class Table:
    """A selection of the rows of a DataFrame. Indexing narrows it and copies no cells.

    Methods that take a column name return a value for each selected row. They raise InputError if
    the column is missing or ambiguous, or if its cells cannot be parsed as requested.

    Attributes
    ----------
    source
        The file or config key, for error messages.
    frame
        All rows, indexed by the line numbers that error messages report.
    all_origins
        The origins of all rows.
    image_directory
        The directory of the listed images, if the table's format defines one.
    row_indices
        The selected rows.
    donor_indices
        For each column replaced by `replace_columns`, the rows that supply its cells.
    """

    source: str
    frame: pd.DataFrame
    all_origins: Origins
    image_directory: Path | None = None
    row_indices: Array | slice = field(default_factory=lambda: slice(None))
    donor_indices: dict[str, Any] = field(default_factory=dict)
    _parsed_columns: dict[str, _ParsedColumn] = field(default_factory=dict)  # shared by selections

    def __len__(self) -> int:
        return len(self.frame.index[self.row_indices])

    def __getitem__(self, indices: Indices) -> "Table":
        row_indices = self.frame_indices[indices]
        donor_indices = {name: donors[indices] for name, donors in self.donor_indices.items()}
        return replace(self, row_indices=row_indices, donor_indices=donor_indices)

    @property
    def frame_indices(self) -> Array:
        """The indices of the selected rows in `frame`."""
        return np.arange(len(self.frame))[self.row_indices]

    @property
    def origins(self) -> Origins:
        """The origins of the selected rows."""
        return self.all_origins.select_items(self.row_indices)

    @property
    def column_names(self) -> list[str]:
        """The names of the columns, as the header spells them."""
        return list(self.frame.columns)

    def has_columns(self, columns: Iterable[str]) -> bool:
        """Return whether the table has all of `columns`."""
        return contains_columns(self.column_names, columns)

    def resolve_column(self, column: str) -> str:
        """Return the header's spelling of `column`. An exact match takes precedence."""
        names = self.column_names
        matches = [name for name in names if name == column]
        if not matches:
            normalized = normalize_column_name(column)
            matches = [name for name in names if normalize_column_name(name) == normalized]
        if not matches:
            hint = suggest_choices(column, names)
            raise InputError(f"{self.source} has no column {column!r}. {hint}")
        if len(matches) > 1:
            raise InputError(f"{self.source} has two columns named {column!r}. Rename one.")
        return matches[0]

    def replace_columns(self, donors: "Table", columns: list[str]) -> "Table":
        """Return these rows with `columns` from `donors`, an equally long selection of `frame`."""
        return replace(self, donor_indices=dict.fromkeys(columns, donors.row_indices))

    def get_line_number(self, index: SupportsIndex) -> int:
        """Return the line number of the selected row at `index`."""
        return self.frame.index[self.row_indices][index]

    def get_cells(self, column: str) -> pd.Series:
        """Return the unparsed cells, indexed by line number."""
        return self.frame[self.resolve_column(column)].iloc[self._get_row_indices(column)]

    def get_codes(self, column: str) -> Array:
        """Return an integer for each cell. Equal cells have the same integer."""
        return self._parse_column(column).codes[self._get_row_indices(column)]

    def get_flags(self, column: str) -> Array:
        """Return a binary column as 1 and 0."""
        values = self._parse_column(column).flags[self._get_row_indices(column)]
        if (values == _INVALID_FLAG).any() or ((values == 0).any() and (values == -1).any()):
            raise InputError(
                f"{self.source}: the column {column!r} must hold 1 and 0, 1 and -1, or yes and no. "
                f"It holds {format_values(sorted(set(self.get_categories(column))))}. Use `where` "
                "to exclude the other rows."
            )
        return (values == 1).astype(np.int8)

    def get_texts(self, column: str) -> Array:
        """Return each cell with its whitespace, or "" for a blank cell."""
        texts = self._parse_column(column).texts
        if texts is None:
            raise InputError(f"{self.source}: the column {column!r} holds lists, not texts.")
        return texts[self._get_row_indices(column)]

    def get_file_names(self, column: str) -> list[str]:
        """Return each cell as a file name in NFC, without padding and with `/` as its separator."""
        names = (unicodedata.normalize("NFC", text) for text in self.get_texts(column))
        return [name.replace("\xa0", " ").replace("\\", "/").strip("\0").strip() for name in names]

    def get_categories(self, column: str) -> pd.Series:
        """Return each cell in the form of `normalize_category`, or "" for a missing cell."""
        parsed = self._parse_column(column)
        if parsed.has_lists:
            raise InputError(f"{self.source}: the column {column!r} holds lists, not scalars.")
        return pd.Series(parsed.categories[self._get_row_indices(column)], dtype=object)

    def is_numeric(self, column: str) -> bool:
        """Return whether most cells of the column, selected or not, look like numbers."""
        return self._parse_column(column).is_numeric

    def get_numbers(self, column: str) -> pd.Series:
        """Return each cell as a float, or NaN for a missing cell."""
        values = self._parse_column(column).numbers[self._get_row_indices(column)]
        if (is_invalid := np.isinf(values)).any():
            line, cell = next(iter(self.get_cells(column)[is_invalid].items()))
            raise InputError(
                f"{self.source}: line {line} has {cell!r} in the column {column!r}, which must "
                "hold numbers. Write them without units or thousands separators, as in 1234.5."
            )
        return pd.Series(values)

    def to_records(self) -> list[dict[str, Any]]:
        """Return a dict for each row. A value is a bool or float if its whole column is, or str."""
        columns = {name: self._get_typed_values(name) for name in self.column_names}
        return [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]

    def match_conditions(self, where: Mapping[str, Condition]) -> Array:
        """Return a mask of the rows that meet all conditions. Raises InputError if none does."""
        mask = np.ones(len(self), bool)
        for column, condition in where.items():
            if condition.any_of is not None:
                mask &= self._match_values(column, condition.any_of)
            if condition.none_of is not None:
                mask &= ~self._match_values(column, condition.none_of)
            if condition.min is not None or condition.max is not None:
                mask &= self._match_range(column, condition)
        if where and not mask.any():
            raise InputError(
                f"no row of {self.source} meets the conditions on {format_values(where)} at once."
            )
        return mask

    def filter_rows(self, where: Mapping[str, Condition]) -> "Table":
        """Return the rows that meet all conditions. Raises InputError if none does."""
        return self[self.match_conditions(where)] if where else self

    def _match_values(self, column: str, values: list[str]) -> Array:
        categories = self.get_categories(column)
        present = set(categories.unique())
        for value in values:
            if normalize_category(value) not in present:
                choices = self.get_cells(column).astype(str).str.strip().value_counts().index
                raise InputError(
                    f"no row of {self.source} has {value!r} in the column {column!r}. "
                    f"Its values are {format_values(choices, _MAX_REPORTED_VALUE_COUNT)}."
                )
        return categories.isin([normalize_category(value) for value in values]).to_numpy()

    def _match_range(self, column: str, condition: Condition) -> Array:
        numbers = self.get_numbers(column)
        low = -np.inf if condition.min is None else condition.min
        high = np.inf if condition.max is None else condition.max
        mask = numbers.between(low, high).to_numpy()
        if not mask.any():
            raise InputError(
                f"no row of {self.source} has {column!r} from {low:g} to {high:g}. "
                f"Its values range from {numbers.min():g} to {numbers.max():g}."
            )
        return mask

    def _get_typed_values(self, column: str) -> pd.Series:
        parsed = self._parse_column(column)
        if set(parsed.normalized_values) <= {"true", "false"}:
            return self.get_categories(column) == "true"
        if parsed.is_numeric and not np.isinf(parsed.numbers).any():
            return self.get_numbers(column)
        cells = self.get_cells(column).astype(str)
        return cells if parsed.is_free_text else cells.str.strip()

    def _get_row_indices(self, column: str) -> Array | slice:
        return self.donor_indices.get(self.resolve_column(column), self.row_indices)

    def _has_decimal_commas(self) -> bool:
        if self._parsed_columns:  # each of them caches the result
            return next(iter(self._parsed_columns.values())).table_has_decimal_commas
        cells = self.frame.head(_SAMPLE_ROW_COUNT).to_numpy().ravel()
        return any(re.fullmatch(r"-?\d+,\d{1,2}", str(cell)) for cell in cells)

    def _parse_column(self, column: str) -> _ParsedColumn:
        name = self.resolve_column(column)
        if name not in self._parsed_columns:
            self._parsed_columns[name] = _ParsedColumn(self.frame[name], self._has_decimal_commas())
        return self._parsed_columns[name]
