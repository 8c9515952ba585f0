"""Charts of the TCAV scores, and of the sources of their variance."""

from dataclasses import replace

import numpy as np

from cavcore.visualization.figures.chart import Chart, Panel
from cavcore.visualization.figures.style import COLORS, GRAY, LineStyle

_VARIANCE_SOURCES = ("concept_examples", "class_examples", "pool_examples", "runs")
_SOURCE_COLORS = dict(zip(_VARIANCE_SOURCES, COLORS, strict=False))
_SOURCE_LABELS = {"pool_examples": "negatives"}
_SCORE_STYLES: dict[str, LineStyle] = {
    "interval excludes 0.5": {"color": "k", "marker": "o"},
    "interval includes 0.5": {"color": GRAY, "marker": "o", "mfc": "w"},
}


def _prepare_axes(panel: Panel) -> list[int]:
    """Put the concepts on the y-axis and 0 to 1 on the x-axis, and return each row's y value."""
    panel.label_concept_axis(panel.concepts)
    panel.axes.set(xlim=(-0.04, 1.04), xticks=[0, 0.5, 1])
    return [panel.concepts.index(name) for name in panel.data.concept]


def _draw_scores(panel: Panel) -> None:
    axes = panel.axes
    axes.axvline(0.5, color=GRAY, lw=0.6, ls="--")
    for y, row in zip(_prepare_axes(panel), panel.data.itertuples(), strict=True):
        relation = "excludes" if row.tcav_low > 0.5 or row.tcav_high < 0.5 else "includes"
        marker_style = _SCORE_STYLES[f"interval {relation} 0.5"]
        panel.draw_interval(y, row.tcav, row.tcav_low, row.tcav_high, marker_style)
        if row.degenerate_fits:
            x, alignment = (0, "left") if row.tcav > 0.5 else (1, "right")
            note = f"{row.degenerate_fits}/{row.fits} degenerate"
            axes.text(x, y - 0.12, note, ha=alignment, va="bottom", size=7, color=GRAY)


def _draw_variance_shares(panel: Panel) -> None:
    ys, totals = _prepare_axes(panel), np.zeros(len(panel.data))
    for source, color in _SOURCE_COLORS.items():
        shares = panel.data[f"{source}_share"].fillna(0).to_numpy()
        panel.axes.barh(ys, shares, height=0.65, left=totals, color=color, edgecolor="w", lw=0.5)
        totals = totals + shares
    for y, total, advice in zip(ys, totals, panel.data.advice, strict=True):
        if total == 0:
            note = "no score" if advice == "no score" else "the score never varied"
            panel.axes.text(0.5, y, note, ha="center", va="center", size=7, color=GRAY)


SCORES = Chart(
    "TCAV scores",
    "The share of a class's examples whose logit rises along the concept's CAV, with its 95% "
    "interval. A score is no verdict on the concept: random examples posing as a concept often "
    "score near 0 or 1 too.",
    _draw_scores,
    "TCAV score",
    concept_layout="y_axis",
    legend=_SCORE_STYLES,
)
RELATIVE = replace(
    SCORES,
    title="Relative TCAV scores",
    caption="The same, with the study's other concepts in place of the negatives.",
    x_label="relative TCAV score",
)
UNCERTAINTY = Chart(
    "Where the uncertainty comes from",
    "Each source's share of the variance of a score. More runs shrink only their own share.",
    _draw_variance_shares,
    "share of the score's variance",
    concept_layout="y_axis",
    legend={
        _SOURCE_LABELS.get(name, name.replace("_", " ")): {"color": c, "lw": 6}
        for name, c in _SOURCE_COLORS.items()
    },
)
