"""The names of all figures, in the report's order.

The workflow imports this module without matplotlib, so charts are referred to by name.
"""

import re
from typing import NamedTuple


class FigureSpec(NamedTuple):
    """The table that a figure shows, and where in this package its `Chart` is defined."""

    table: str
    submodule: str
    chart_name: str

    @property
    def module(self) -> str:
        """The full name of the module that defines the chart."""
        return f"cavcore.visualization.figures.{self.submodule}"


FIGURES = {
    "findings": FigureSpec("findings", "effects", "FINDINGS"),
    "effects": FigureSpec("effects", "effects", "EFFECTS"),
    "scores": FigureSpec("scores", "scores", "SCORES"),
    "uncertainty": FigureSpec("uncertainty", "scores", "UNCERTAINTY"),
    "relative_scores": FigureSpec("relative_scores", "scores", "RELATIVE"),
    "cav_variance_unit": FigureSpec("cav_variance", "curves", "UNIT_VARIANCE"),
    "cav_variance_raw": FigureSpec("cav_variance", "curves", "RAW_VARIANCE"),
    "sensitivity_variance": FigureSpec("sensitivity_variance", "curves", "SENSITIVITY"),
    "score_variance": FigureSpec("score_variance", "curves", "SCORE"),
    "borderline": FigureSpec("score_variance", "curves", "BORDERLINE"),
    "multi_run_variance": FigureSpec("multi_run", "curves", "MULTI_RUN"),
    "multi_run_bias": FigureSpec("multi_run", "curves", "MULTI_RUN_BIAS"),
    "multi_run_cost": FigureSpec("multi_run", "curves", "MULTI_RUN_COST"),
    "optimiser": FigureSpec("optimiser", "curves", "OPTIMISER"),
    "surround": FigureSpec("surround_points", "assumptions", "SURROUND"),
    "intercept": FigureSpec("intercept", "curves", "INTERCEPT"),
    "normality": FigureSpec("normality", "assumptions", "NORMALITY"),
}


def parse_page_name(name: str) -> tuple[str, int]:
    """Split a file's stem, such as "scores_2", into the figure's name and the page number."""
    match = re.fullmatch(r"(.+)_([1-9]\d*)", name)
    return (match[1], int(match[2])) if match else (name, 1)
