"""`Chart`, the description of a figure, and its layout as pages with a grid of panels."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from cavcore.utils.arrays import Array
from cavcore.visualization.figures import style
from cavcore.visualization.figures.style import COLORS, GRAY, MARKERS, LineStyle, wrap_label

Tables = Mapping[str, pd.DataFrame]

_MAX_GRID_ROW_COUNT, _MAX_GRID_COLUMN_COUNT = 4, 5
_MAX_CONCEPT_COUNTS = {"colors": len(COLORS), "y_axis": 20, "grid_columns": _MAX_GRID_COLUMN_COUNT}
_KEY_COLUMNS = ("model", "layer", "concept", "class", "method")


class Panel(NamedTuple):
    """One `Axes` of the grid, with the rows to draw on it."""

    axes: Axes
    data: pd.DataFrame
    concepts: list[str]  # those of the whole page, in the order of their colors
    tables: Tables

    def iter_series(self) -> Iterator[tuple[pd.DataFrame, str, str]]:
        """Yield each concept's rows, color and marker."""
        for concept, color, marker in zip(self.concepts, COLORS, MARKERS, strict=False):
            yield self.data[self.data.concept == concept], color, marker

    def select_related_rows(self, table_name: str, rows: pd.DataFrame) -> pd.DataFrame:
        """Return the rows of another table that match `rows` in the key columns that both have."""
        table = self.tables[table_name]
        keys = [key for key in _KEY_COLUMNS if key in rows and key in table]
        return table.merge(rows[keys].drop_duplicates())

    def label_concept_axis(self, concepts: Sequence[str]) -> None:
        """Label the y-axis from top to bottom, so that `concepts[k]` is at y = k."""
        self.axes.set_yticks(range(len(concepts)), [wrap_label(name, 28) for name in concepts])
        self.axes.set_ylim(len(concepts) - 0.4, -0.6)

    def draw_interval(
        self, y: int, value: float, low: float, high: float, marker_style: LineStyle
    ) -> None:
        """Draw a horizontal interval and its point estimate `value`."""
        self.axes.plot([low, high], [y, y], color=marker_style["color"], lw=1.4)
        self.axes.plot(value, y, ms=5.5, ls="", **marker_style)


@dataclass(frozen=True)
class Chart:
    """How to draw a table. `registry.FIGURES` assigns the chart its name and its table."""

    title: str
    caption: str
    draw_panel: Callable[[Panel], str | None]  # may return an annotation for the panel's corner
    x_label: str | Callable[[Tables], str]
    y_label: str = ""
    row_filter: dict[str, str] = field(default_factory=dict)  # the required value by column
    grid_column_key: str = "method"  # each of its values gets a column of panels
    concept_layout: Literal["colors", "y_axis", "grid_columns"] = "colors"
    legend: dict[str, LineStyle] = field(default_factory=dict)  # besides the concepts' entries

    def paginate_rows(self, table: pd.DataFrame) -> list[Array]:
        """Return, for each page, the indices of its rows in `table`."""
        if table.empty:
            return []
        table = table.reset_index(drop=True)
        for column, value in self.row_filter.items():
            table = table[table[column] == value]
        grid_rows = table.groupby(self.get_grid_row_keys(table), sort=False).ngroup()
        page_keys = [grid_rows // _MAX_GRID_ROW_COUNT]
        if self.grid_column_key in table and self.concept_layout != "grid_columns":
            page_keys.append(pd.factorize(table[self.grid_column_key])[0] // _MAX_GRID_COLUMN_COUNT)
        page_keys.append(pd.factorize(table.concept)[0] // _MAX_CONCEPT_COUNTS[self.concept_layout])
        pages = sorted(table.groupby(page_keys).indices.items())
        is_shown = np.ones(len(table), bool)
        # A plotter of one column has nothing to draw in a panel where that is NaN throughout.
        if y_column := getattr(self.draw_panel, "y_column", None):
            panel_keys = [*page_keys, grid_rows, table.get(self.grid_column_key, grid_rows)]
            is_shown = table[y_column].notna().groupby(panel_keys).transform("any").to_numpy()
        index_groups = (table.index.to_numpy()[indices[is_shown[indices]]] for _, indices in pages)
        return [indices for indices in index_groups if len(indices)]

    def get_grid_row_keys(self, table: pd.DataFrame) -> list[str]:
        """Return the columns of `table` whose combinations of values each get a row of panels."""
        keys = ("model", "layer", "class")
        return [key for key in keys if key in table and key != self.grid_column_key]


def _draw_panel(chart: Chart, panel: Panel, title: str) -> None:
    axes = panel.axes
    if panel.data.empty:  # models may have different layers, and a method may have no values
        axes.set_frame_on(False)
        if chart.concept_layout != "y_axis":  # whose ticks label the other panels too
            axes.set(xticks=[], yticks=[])
        axes.grid(False)
        return
    annotations = [chart.draw_panel(panel)]
    if chart.concept_layout == "colors" and "degenerate_fits" in panel.data:
        points = panel.data.drop_duplicates(["concept", "n_random"])
        if degenerate_count := points.degenerate_fits.sum():
            annotations.append(f"{degenerate_count:,} of {points.fits.sum():,} degenerate")
    axes.set_title(wrap_label(title, 14), loc="left")
    text = "\n".join(filter(None, annotations))
    axes.text(1, 1.02, text, transform=axes.transAxes, ha="right", va="bottom", size=7, c=GRAY)
    for axis in (axes.xaxis, axes.yaxis):
        if axis.get_scale() == "log":
            style.set_log_ticks(axis)


def _add_legend(figure: Figure, chart: Chart, concepts: Sequence[str]) -> None:
    handles, labels = [], []
    if chart.concept_layout == "colors":
        for concept, color, marker in zip(concepts, COLORS, MARKERS, strict=False):
            handles.append(Line2D([], [], color=color, marker=marker, ls=""))
            labels.append(wrap_label(concept))
    handles += [Line2D([], [], **{"color": GRAY, **entry}) for entry in chart.legend.values()]
    labels += chart.legend
    column_count = max(2, int(figure.get_figwidth() / 1.6))
    figure.legend(handles, labels, loc="outside upper center", ncols=column_count)


def draw_page(chart: Chart, data: pd.DataFrame, tables: Tables) -> Figure:
    """Draw `data`, the rows of one page. Panels can look up related rows in `tables`."""
    column_key = chart.grid_column_key
    data = data if column_key in data else data.assign(**{column_key: ""})
    column_values, concepts = data[column_key].unique(), list(data.concept.unique())
    row_groups = list(data.groupby(chart.get_grid_row_keys(data), sort=False))
    has_concept_axis = chart.concept_layout == "y_axis"
    # Sizes are in inches.
    panel_height = 0.5 + 0.26 * len(concepts) if has_concept_axis else 1.95
    width = max(5.0, 2.5 * len(column_values) + (1.3 if has_concept_axis else 0.5))
    height = panel_height * len(row_groups) + 0.9
    figure = style.StyledFigure((width, height), layout="constrained")
    shape = len(row_groups), len(column_values)
    share_y: Literal["row", "none"] = "row" if has_concept_axis else "none"
    grid = figure.subplots(*shape, squeeze=False, sharex=has_concept_axis, sharey=share_y)
    for axes_row, (row_values, rows) in zip(grid, row_groups, strict=True):
        for axes, value in zip(axes_row, column_values, strict=True):
            panel = Panel(axes, rows[rows[column_key] == value], concepts, tables)
            _draw_panel(chart, panel, title=value)
        row_label = "\n".join(wrap_label(str(value)) for value in row_values)
        axes_row[0].set_ylabel(row_label, weight="bold")
    figure.supxlabel(chart.x_label(tables) if callable(chart.x_label) else chart.x_label, size=9)
    figure.supylabel(chart.y_label, size=9)
    _add_legend(figure, chart, concepts)
    return figure
