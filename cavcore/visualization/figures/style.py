"""The style that all figures share: colors, matplotlib settings, labels and ticks."""

import io
import textwrap
from collections.abc import Sequence
from contextlib import nullcontext
from typing import Any

from matplotlib import rc_context, rcParams
from matplotlib.axis import Axis
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, LogLocator, NullLocator

from cavcore.visualization.figures._compat import omit_font_layout_tables
from cavcore.visualization.figures.fonts import suppress_font_warnings

LineStyle = dict[str, Any]  # keyword arguments of matplotlib's `Line2D`

# Okabe and Ito's colorblind-safe palette without its yellow. Markers identify series in grayscale.
COLORS = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000")
MARKERS = "os^DvPX"
GRAY, LIGHT_GRAY = "#666666", "#EBEBEB"
VERDICT_STYLES: dict[str, LineStyle] = {
    "raises": {"color": COLORS[0], "marker": ">"},
    "lowers": {"color": COLORS[1], "marker": "<"},
    "mixed": {"color": COLORS[3], "marker": "D"},
    "associated": {"color": COLORS[4], "marker": "o"},
    "negligible": {"color": GRAY, "marker": "s"},
    "unclear": {"color": GRAY, "marker": "o", "mfc": "w"},
}


def get_rc_params(font_families: Sequence[str]) -> dict[Any, Any]:
    """Return the matplotlib settings under which figures are drawn and saved."""
    return {
        "font.family": list(font_families),
        "font.size": 8,
        "axes.titlesize": 8.5,
        "axes.titley": 1.0,
        "axes.spines.top": False,
        "axes.spines.right": False,
        "axes.grid": True,
        "axes.axisbelow": True,
        "grid.color": LIGHT_GRAY,
        "grid.linewidth": 0.6,
        "lines.linewidth": 1.0,
        "lines.markersize": 3.8,
        "legend.frameon": False,
        "text.parse_math": False,  # names may contain $
        "pdf.fonttype": 42,
        "svg.fonttype": "none",
    }


class StyledFigure(Figure):
    """A figure that applies `get_rc_params` when it is saved, and that a notebook can display."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._font_families = list(rcParams["font.family"])

    def savefig(self, fname: Any, **kwargs: Any) -> None:
        """Save the figure with the fonts that it was drawn with."""
        is_pdf = str(kwargs.get("format") or fname).lower().endswith("pdf")
        font_context = omit_font_layout_tables() if is_pdf else nullcontext()
        with rc_context(get_rc_params(self._font_families)), suppress_font_warnings(), font_context:
            super().savefig(fname, **kwargs)

    def _repr_png_(self) -> bytes:
        self.savefig(image := io.BytesIO(), format="png", dpi=110)
        return image.getvalue()


def wrap_label(name: str, width: int = 24) -> str:
    """Wrap `name` on up to three lines, at spaces or else after the dots of a module's name."""
    if " " not in name:
        return wrap_label(name.replace(".", ". ") + " ", width).replace(". ", ".")
    return textwrap.fill(name, width, max_lines=3, placeholder="…")


def set_log_ticks(axis: Axis) -> None:
    """Label a logarithmic axis with plain numbers, more densely if its range is narrow."""
    low, high = axis.get_view_interval()
    multiples = (1,) if high > 300 * low else (1, 3) if high > 30 * low else (1, 2, 5)
    axis.set_major_locator(LogLocator(subs=multiples, numticks=7))
    axis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:g}"))
    axis.set_minor_locator(NullLocator())
