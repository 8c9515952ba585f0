"""Charts of a quantity against the number of random examples, or of disjoint random sets."""

from dataclasses import dataclass, replace

import numpy as np
import pandas as pd
from matplotlib.axes import Axes

from cavcore.visualization.figures.chart import Chart, Panel
from cavcore.visualization.figures.style import GRAY, LineStyle

_N_LABEL = "negatives per CAV, N"
_Legend = dict[str, LineStyle]
_DEGENERATE_LEGEND: _Legend = {"some fits degenerate": {"marker": "o", "mfc": "w", "ls": ""}}
_FIT_LEGEND: _Legend = {"a/N + b fit": {"ls": "--"}}
_FORECAST_LEGEND: _Legend = {"forecast from one draw": {"ls": ":", "lw": 1.4}}


@dataclass(frozen=True)
class CurvePlotter:
    """Draws one series per concept, with error bars and forecasts where the table has them."""

    y_column: str
    x_column: str = "n_random"
    is_log_y: bool = True
    fit_quantity: str | None = None  # its name in the table `curve_fits`

    def _draw_series(self, axes: Axes, rows: pd.DataFrame, color: str, marker: str) -> None:
        x, y = rows[self.x_column], rows[self.y_column]
        if (std := rows.get(f"{self.y_column}_sd")) is not None:
            # The lower end must stay positive on a logarithmic axis.
            axes.vlines(x, np.maximum(y - std, y / 5), y + std, color, lw=0.7)
        axes.plot(x, y, marker=marker, ls="" if self.fit_quantity else "-", color=color, mfc="w")
        is_filled = rows.degenerate_fits == 0
        axes.plot(x[is_filled], y[is_filled], marker, color=color)
        if "predicted" in rows:
            axes.plot(x, rows.predicted.where(rows.predicted > 0), ":", color=color, lw=1.4)

    def _draw_fit(self, panel: Panel, rows: pd.DataFrame, color: str) -> float:
        """Draw the fitted curve a/N + b of one series, and return its log-log slope."""
        fits = panel.select_related_rows("curve_fits", rows)
        fit = fits[fits.quantity == self.fit_quantity].iloc[0]
        x = np.geomspace(rows[self.x_column].min(), rows[self.x_column].max())
        panel.axes.plot(x, fit.a / x + fit.b, "--", color=color, lw=0.8)
        return fit.slope

    def __call__(self, panel: Panel) -> str | None:
        """Draw the panel, and return the range of the fitted slopes if there are any."""
        axes, x, y = panel.axes, panel.data[self.x_column], panel.data[self.y_column]
        is_drawable = y > 0 if self.is_log_y else y.notna()
        if not is_drawable.any():
            axes.text(
                0.5, 0.5, "zero throughout", transform=axes.transAxes, ha="center", color=GRAY
            )
            axes.set(xticks=[], yticks=[])
            return None
        axes.set(xscale="log", yscale="log" if self.is_log_y else "linear")
        axes.set_xlim(x.min() / 1.2, x.max() * 1.2)
        slopes = []
        for rows, color, marker in panel._replace(data=panel.data[is_drawable]).iter_series():
            self._draw_series(axes, rows, color, marker)
            if self.fit_quantity and len(rows) > 1:
                slopes.append(self._draw_fit(panel, rows, color))
        if not slopes:
            return None
        slopes.sort()
        low, high = (f"{slope:.2f}".replace("-", "−") for slope in (slopes[0], slopes[-1]))
        return f"slope {low}" if low == high else f"slope {low} to {high}"


UNIT_VARIANCE = Chart(
    "Variance of the CAV's direction",
    "The trace of the covariance of unit CAVs over draws: 0 if all draws agree, 1 if they share "
    "nothing. Bars are ±1 standard deviation over repeats. The paper's 1/N law is a slope of −1.",
    CurvePlotter("variance", fit_quantity="unit_cav_variance"),
    _N_LABEL,
    "variance of unit CAVs",
    row_filter={"vectors": "unit"},
    legend=_FIT_LEGEND | _FORECAST_LEGEND | _DEGENERATE_LEGEND,
)
RAW_VARIANCE = replace(
    UNIT_VARIANCE,
    title="Variance of the CAV",
    caption="The same before normalising. The forecast is tr(Σz)/N for dom, the finite-N sandwich "
    "for logistic and a jackknife for hinge. A penalised CAV grows with N at first, and so may its "
    "variance.",
    draw_panel=CurvePlotter("variance", fit_quantity="raw_cav_variance"),
    y_label="variance of raw CAVs",
    row_filter={"vectors": "raw"},
)
SENSITIVITY = replace(
    RAW_VARIANCE,
    title="Variance of the sensitivities",
    caption="The variance over draws of gradient · CAV, as a geometric mean over examples.",
    draw_panel=CurvePlotter("variance", fit_quantity="sensitivity_variance"),
    y_label="variance of sensitivities",
    row_filter={},
)
SCORE = Chart(
    "Variance of the TCAV score",
    "The variance of one run's score over draws. A point is left out where every draw gave the "
    "same score.",
    CurvePlotter("variance", fit_quantity="score_variance"),
    _N_LABEL,
    "variance of the score",
    legend=_FIT_LEGEND | _DEGENERATE_LEGEND,
)
BORDERLINE = Chart(
    "Borderline examples",
    "The share of a class's examples on whose sign at least 5% of the draws dissent. They alone "
    "make the score vary, so its variance falls only as fast as they disappear.",
    CurvePlotter("borderline_share", is_log_y=False),
    _N_LABEL,
    "share of borderline examples",
    legend=_DEGENERATE_LEGEND,
)
MULTI_RUN = Chart(
    "Many small CAVs or one large one: variance",
    "A fixed budget of R negatives is split into s disjoint sets, and their scores are averaged.",
    CurvePlotter("variance", "sets"),
    "disjoint sets, s",
    "variance of the mean score",
    legend=_DEGENERATE_LEGEND,
)
MULTI_RUN_BIAS = replace(
    MULTI_RUN,
    title="Many small CAVs or one large one: bias",
    caption="How far that average lies from the score of one CAV fitted to all negatives. Where "
    "that CAV is degenerate (exactly zero), there is no value, and a panel without any is omitted.",
    draw_panel=CurvePlotter("bias", "sets", is_log_y=False),
    y_label="mean score − score with all negatives",
)
MULTI_RUN_COST = replace(
    MULTI_RUN,
    title="Many small CAVs or one large one: error and cost",
    caption="Variance and bias together, against the work. Each curve starts on the left at s = "
    "1, and its lowest point is the best split. A panel without a bias is omitted.",
    draw_panel=CurvePlotter("squared_error", "rows_fitted"),
    x_label="rows fitted, s·n + R",
    y_label="mean squared error",
)
INTERCEPT = Chart(
    "Assumption: N·exp(intercept) settles",
    "Theorem 1 needs this to level off. It keeps rising while the concept can be separated from "
    "the draw.",
    CurvePlotter("scaled_intercept"),
    _N_LABEL,
    "N·exp(intercept)",
)
OPTIMISER = Chart(
    "The optimiser's share of the variance",
    "The variance of SGD's unit CAVs on one fixed draw, as a share of that over fresh draws.",
    CurvePlotter("share", is_log_y=False),
    _N_LABEL,
    "optimiser's share",
)
