"""Charts of the theory's assumptions: the pool surrounds the concept's mean; CAVs are normal."""

from cavcore.visualization.figures.chart import Chart, Panel
from cavcore.visualization.figures.style import COLORS, GRAY, LineStyle

_POINT_STYLES: dict[str, LineStyle] = {
    "pool": {"color": "#AAAAAA", "marker": ".", "ms": 3, "ls": ""},
    "concept": {"color": COLORS[0], "marker": ".", "ms": 3, "ls": ""},
    "concept mean": {"color": COLORS[1], "marker": "X", "ms": 8, "mec": "w", "ls": ""},
}


def _draw_surround(panel: Panel) -> str:
    for kind, style in _POINT_STYLES.items():
        points = panel.data[panel.data.kind == kind]
        panel.axes.plot(points.x, points.y, **style)
    panel.axes.locator_params(nbins=4)
    verdict = panel.select_related_rows("surround", panel.data).surrounded.iloc[0]
    return f"surrounded:\n{verdict}"


def _draw_normality(panel: Panel) -> str:
    panel.axes.axline((0, 0), slope=1, color=GRAY, lw=0.7)
    min_size, max_size = panel.data.n_random.min(), panel.data.n_random.max()
    for rows, color, marker in panel.iter_series():
        at_min, at_max = rows[rows.n_random == min_size], rows[rows.n_random == max_size]
        panel.axes.plot(at_min.normal, at_min["sample"], color=color, lw=0.6, alpha=0.5)
        panel.axes.plot(at_max.normal, at_max["sample"], marker, color=color, ms=1.8)
    return f"N = {min_size} and {max_size}"


SURROUND = Chart(
    "Assumption: the pool surrounds the concept's mean",
    "Examples along the pool's first two principal axes. The verdict is a test in all "
    "dimensions, which a picture cannot replace. It is impossible where the layer is at least as "
    "wide as the pool is large.",
    _draw_surround,
    "first principal axis",
    "second principal axis",
    grid_column_key="concept",
    concept_layout="grid_columns",
    legend=_POINT_STYLES,
)
NORMALITY = Chart(
    "Are the CAVs normal?",
    "Quantiles of the CAVs along one fixed direction against those of a normal distribution. "
    "Theorem 1 says that they approach the diagonal as N grows. Degenerate fits form a flat "
    "stretch.",
    _draw_normality,
    "normal quantile",
    "standardised CAV quantile",
    legend={"smallest N": {"lw": 0.6}, "largest N": {"marker": ".", "ls": ""}},
)
