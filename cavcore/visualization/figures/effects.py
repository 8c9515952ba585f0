"""Charts of the findings, and of the effects at each layer."""

from cavcore.visualization.evidence import get_supported_verdict
from cavcore.visualization.figures.chart import Chart, Panel, Tables
from cavcore.visualization.figures.style import GRAY, LIGHT_GRAY, VERDICT_STYLES


def _draw_intervals(panel: Panel, concepts: list[str]) -> None:
    panel.label_concept_axis(concepts)
    panel.axes.axvline(0, color=GRAY, lw=0.7)
    for row in panel.data.itertuples():
        y = concepts.index(row.concept)
        verdict = get_supported_verdict(row.verdict, getattr(row, "evidence", ""))
        panel.draw_interval(y, row.effect, row.effect_low, row.effect_high, VERDICT_STYLES[verdict])


def _draw_findings(panel: Panel) -> None:
    bound = panel.data.bound.iloc[0]
    panel.axes.axvspan(-bound, bound, color=LIGHT_GRAY, lw=0)
    # The order comes from the whole table, so that all models' panels of a class share it.
    findings = panel.tables["findings"]
    ranked_concepts = findings.concept[findings["class"] == panel.data["class"].iloc[0]].unique()
    _draw_intervals(panel, [name for name in ranked_concepts if name in panel.concepts])


def _draw_layer_effects(panel: Panel) -> None:
    _draw_intervals(panel, panel.concepts)
    findings = panel.select_related_rows("findings", panel.data)
    ys = [panel.concepts.index(name) for name in findings.concept]
    panel.axes.plot(findings.effect, ys, "|", color="k", ms=11)


def _get_axis_label(tables: Tables) -> str:
    units = sorted(set(tables["findings"].units) - {""})
    return f"effect, in {units[0]}" if len(units) == 1 else "effect, in each class's own units"


FINDINGS = Chart(
    "Findings",
    "Each concept's effect on the class, with its 95% interval, the largest first. Effects within "
    "the grey band are negligible.",
    _draw_findings,
    _get_axis_label,
    grid_column_key="model",
    concept_layout="y_axis",
    legend=VERDICT_STYLES,
)
EFFECTS = Chart(
    "Effects by layer",
    "The step: what adding a concept's shift at one layer does to the class, with its 95% "
    "interval. A layer that falls short of the finding carries only a part of the concept. Unless "
    "the evidence is paired, the shift also holds whatever comes with the concept's examples.",
    _draw_layer_effects,
    _get_axis_label,
    grid_column_key="layer",
    concept_layout="y_axis",
    legend={name: VERDICT_STYLES[name] for name in ("raises", "lowers", "negligible", "unclear")}
    | {"the finding": {"color": "k", "marker": "|", "ms": 11, "ls": ""}},
)
