"""The report's HTML tables: their columns, and their rows formatted and truncated to a size."""

from collections.abc import Iterator, Mapping
from typing import NamedTuple

import pandas as pd
from markupsafe import escape

from cavcore.visualization.report import caveats
from cavcore.visualization.report.overview import convert_rows
from cavcore.visualization.report.rendering import MISSING_VALUE, format_number
from cavcore.visualization.report.rows import Finding
from cavcore.visualization.report.sentences import describe_evidence

_MAX_TABLE_BYTES = 600_000
_MAX_FINDINGS_TABLE_BYTES = 3_000_000
_CELL_MARKUP_BYTES, _NOTE_MARKUP_BYTES = 8, 40
_MAX_FINDINGS_ROW_COUNT = 50_000  # more than fit in its size
_TOP_CLASS_COUNT = 3


class Column(NamedTuple):
    """How to display the column `key` of a result table."""

    key: str
    header: str = ""  # by default the key
    format_spec: str = ""  # empty for text
    has_interval: bool = False  # in the columns `<key>_low` and `<key>_high`

    def format_cells(self, table: pd.DataFrame) -> Iterator[str]:
        """Yield the text of this column's cell in each row of `table`."""
        if not self.format_spec:
            yield from map(str, table[self.key])
        elif not self.has_interval:
            yield from (format_number(value, self.format_spec) for value in table[self.key])
        else:
            keys = [self.key, f"{self.key}_low", f"{self.key}_high"]
            for numbers in table[keys].itertuples(index=False):
                value, low, high = (format_number(number, self.format_spec) for number in numbers)
                yield value if value == MISSING_VALUE else f"{value} ({low} to {high})"


class HtmlTable(NamedTuple):
    """The formatted cells of a result table."""

    columns: list[Column]
    rows: list[tuple[list[str], str]]  # the cells, and a note that gets a line of its own
    is_truncated: bool


_KEY_COLUMNS = list(map(Column, ("model", "concept", "class", "layer", "method")))
_SCORE_COLUMNS = [
    *_KEY_COLUMNS,
    Column("tcav", "score (95% interval)", ".2f", has_interval=True),
    Column("alignment", format_spec="+.2g"),
    Column("auc", "held-out AUC", ".2f"),
    Column("random_p", "p of the score against random sets", ".2g"),
    Column("random_p_adjusted", "adjusted p of the score against random sets", ".2g"),
    Column("t_test_p", "p of the score in the classic t-test", ".1g"),
    Column("effect", "step at this layer", "+.3g"),
    Column("p_adjusted", "adjusted p of the step", ".2g"),
]
# A column that its table lacks is omitted.
_COLUMNS_BY_TABLE = {
    "findings": [
        *_KEY_COLUMNS,
        Column("effect", format_spec="+.3g", has_interval=True),
        *map(Column, ("verdict", "evidence")),
        Column("carrying_layer", "carried by the layer"),
        Column("p_adjusted", "adjusted p of the effect", ".2g"),
        Column("gap", format_spec="+.3g", has_interval=True),
        Column("independent_examples", "independent examples", ","),
        Column("robustness_value", "robustness value", ".0%"),
    ],
    "model_differences": [
        *map(Column, ("concept", "class", "model", "against")),
        Column("difference", format_spec="+.3g", has_interval=True),
        Column("effect", "in the model", "+.3g"),
        Column("effect_against", "in the other", "+.3g"),
        *map(Column, ("verdict", "evidence")),
        Column("p_adjusted", "adjusted p of the difference", ".2g"),
    ],
    "top_classes": [
        *_KEY_COLUMNS,
        Column("rank", format_spec="d"),
        Column("index", "output", "d"),
        Column("label"),
        Column("effect", "change", "+.3g"),
    ],
    "overlap": [*map(Column, ("model", "concept", "other", "layer")), Column("cosine", "", "+.2f")],
    "scores": _SCORE_COLUMNS,
    "relative_scores": _SCORE_COLUMNS,
    "uncertainty": [*_KEY_COLUMNS, Column("margin", "half-width now", ".2f")],
    "direction_plan": [
        *_KEY_COLUMNS,
        Column("cosine_across_examples", "cosine across examples", ".2f"),
        Column("cosine_now", "cosine across draws", ".2f"),
    ],
    "examples": [
        *map(Column, ("model", "role", "name")),
        Column("examples", "examples used", ","),
        Column("available", format_spec=","),
        Column("cut", "texts cut", ","),
        Column("index", "output", ".0f"),
        Column("label"),
        Column("predicted_share", "predicted as that class", ".0%"),
    ],
    "layers": [*map(Column, ("model", "layer", "pooling")), Column("width", "values", ",")],
}


def _prepare_table(name: str, tables: Mapping[str, pd.DataFrame]) -> pd.DataFrame:
    """Return the rows of `tables[name]` to display, with the columns that are derived for it."""
    table = tables[name]
    if table.empty:
        return table
    match name:
        case "findings":
            table = table.head(_MAX_FINDINGS_ROW_COUNT)
            if "robustness_value" in table and table.robustness_value.isna().all():
                table = table.drop(columns="robustness_value")
            return table.assign(evidence=[*map(describe_evidence, convert_rows(table, Finding))])
        case "scores" | "relative_scores":
            if tables["examples"].empty:  # `layers` comes from the same analysis
                return pd.DataFrame()
            table = table.assign(note=caveats.format_score_notes(table, tables["layers"]))
            # cavcore 0.1 measured no steps, and tested the score itself.
            is_old = "effect" not in table
            return table.rename(columns={"p_adjusted": "random_p_adjusted"}) if is_old else table
        case "uncertainty":
            return table.assign(note=list(caveats.iter_score_advice(table, tables["examples"])))
        case "direction_plan":
            return table.assign(note=caveats.format_direction_advice(table))
        case "layers":
            return table.drop_duplicates(caveats.get_key_columns(table, "layer"))
        case "overlap":
            distinct_pairs = table[table.concept < table.other]
            return distinct_pairs.sort_values("cosine", key=abs, ascending=False)
        case "top_classes":
            if table["rank"].max() < _TOP_CLASS_COUNT:  # the model has too few outputs to rank
                return pd.DataFrame()
            return table[table["rank"] <= _TOP_CLASS_COUNT]
    return table


def _format_table(name: str, table: pd.DataFrame) -> HtmlTable:
    columns = [column for column in _COLUMNS_BY_TABLE[name] if column.key in table]
    remaining_bytes = _MAX_FINDINGS_TABLE_BYTES if name == "findings" else _MAX_TABLE_BYTES
    rows, notes = [], table["note"] if "note" in table else [""] * len(table)
    for *cells, note in zip(*(c.format_cells(table) for c in columns), notes, strict=True):
        remaining_bytes -= sum(len(escape(cell).encode()) + _CELL_MARKUP_BYTES for cell in cells)
        remaining_bytes -= len(escape(note).encode()) + _NOTE_MARKUP_BYTES if note else 0
        if remaining_bytes < 0:
            break
        rows.append((cells, note))
    return HtmlTable(columns, rows, is_truncated=remaining_bytes < 0)


def build_html_tables(tables: Mapping[str, pd.DataFrame]) -> dict[str, HtmlTable]:
    """Return the report's non-empty tables by name. `tables` maps absent names to empty tables."""
    prepared = ((name, _prepare_table(name, tables)) for name in _COLUMNS_BY_TABLE)
    return {name: _format_table(name, table) for name, table in prepared if not table.empty}
