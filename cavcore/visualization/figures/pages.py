"""Splitting a study's figures into pages, and drawing a page."""

import importlib
from dataclasses import dataclass, replace
from typing import Any

from matplotlib import rc_context
from matplotlib.figure import Figure

from cavcore.utils.arrays import Array
from cavcore.utils.errors import InputError, suggest_choices
from cavcore.visualization.figures.chart import Chart, Tables, draw_page
from cavcore.visualization.figures.fonts import DEFAULT_FAMILY, select_font_families
from cavcore.visualization.figures.registry import FIGURES
from cavcore.visualization.figures.style import get_rc_params

_MAX_DEFAULT_PAGE_COUNT = 4  # of each figure


@dataclass(frozen=True)
class Page:
    """One page of a figure. The figures of a large study have several."""

    figure: str
    number: int  # from 1
    page_count: int
    chart: Chart
    row_indices: Array  # into its table
    tables: Tables
    font_families: tuple[str, ...] = (DEFAULT_FAMILY,)

    @property
    def name(self) -> str:
        """The stem of the page's files."""
        return self.figure if self.number == 1 else f"{self.figure}_{self.number}"

    @property
    def table(self) -> str:
        """The name of the table that the page shows."""
        return FIGURES[self.figure].table

    @property
    def metadata(self) -> dict[str, Any]:
        """The page's entry in figures.json: the fields of `PageImage` other than `png`."""
        texts = {"name": self.name, "title": self.chart.title, "caption": self.chart.caption}
        return texts | {"table": self.table, "number": self.number, "pages": self.page_count}

    def draw(self) -> Figure:
        """Draw the page on a new figure."""
        rows = self.tables[self.table].iloc[self.row_indices]
        with rc_context(get_rc_params(self.font_families)):
            return draw_page(self.chart, rows, self.tables)


def _list_pages(figure: str, tables: Tables) -> list[Page]:
    spec = FIGURES[figure]
    chart: Chart = getattr(importlib.import_module(spec.module), spec.chart_name)
    index_groups = chart.paginate_rows(tables[spec.table])
    return [
        Page(figure, number, len(index_groups), chart, row_indices, tables)
        for number, row_indices in enumerate(index_groups, start=1)
    ]


def _add_fonts(pages: list[Page], tables: Tables) -> list[Page]:
    families = select_font_families(tables[name] for name in {page.table for page in pages})
    return [replace(page, font_families=families) for page in pages]


def list_default_pages(tables: Tables) -> list[Page]:
    """Return the first few pages of each figure that `tables` allow. Others are drawn on demand."""
    names = (name for name, spec in FIGURES.items() if spec.table in tables)
    pages = [page for name in names for page in _list_pages(name, tables)[:_MAX_DEFAULT_PAGE_COUNT]]
    return _add_fonts(pages, tables)


def get_page(figure: str, number: int, tables: Tables) -> Page:
    """Return the page `number` (from 1) of `figure`. Raise `InputError` if there is none."""
    if figure not in FIGURES:
        raise InputError(f"There is no figure {figure!r}. {suggest_choices(figure, FIGURES)}")
    pages = _list_pages(figure, tables)
    if not pages:
        raise InputError(
            f"This study has no figure {figure!r}, as its table {FIGURES[figure].table!r} is empty "
            "or has no values for it."
        )
    if number not in range(1, len(pages) + 1):
        raise InputError(f"The figure {figure!r} has pages 1 to {len(pages)}, not {number!r}.")
    return _add_fonts([pages[number - 1]], tables)[0]
