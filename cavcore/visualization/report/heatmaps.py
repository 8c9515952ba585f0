"""The report's heatmaps: effects by concept and class, and cosines between concepts."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import pandas as pd

from cavcore.utils.arrays import Array, safe_divide
from cavcore.visualization.evidence import DIRECTED_VERDICTS
from cavcore.visualization.report.rendering import format_number

_MAX_CELL_COUNT = 20_000  # over the effect heatmaps of all models
_MAX_CLASS_COUNT = 100
_MAX_OVERLAP_CONCEPT_COUNT = 30
_SHADE_COUNT = 5  # report.css defines up1 to up5 and down1 to down5


class Heatmap(NamedTuple):
    """A grid of cells. A row is its label and its cells, and a cell is its text and CSS class."""

    title: str
    column_labels: list[str]
    rows: list[tuple[str, list[tuple[str, str]]]]


def _get_shade_classes(values: pd.DataFrame, scale: float, exponent: float) -> Array:
    """Return each value's CSS class, from its sign and `(abs(value) / scale) ** exponent`."""
    numbers = values.to_numpy(float)
    intensities = np.nan_to_num(safe_divide(abs(numbers), scale)).clip(0, 1) ** exponent
    shades = np.ceil(_SHADE_COUNT * intensities).astype(int)
    return np.char.add(np.where(numbers > 0, "up", "down"), shades.astype(str))


def _build_heatmap(title: str, values: pd.DataFrame, css_classes: Array) -> Heatmap:
    rows, value_rows = [], values.to_numpy(float).tolist()
    for label, numbers, classes in zip(values.index, value_rows, css_classes.tolist(), strict=True):
        texts = (format_number(number, "+.2f") for number in numbers)
        rows.append((str(label), list(zip(texts, classes, strict=True))))
    return Heatmap(title, list(values.columns), rows)


def _split_by_model(table: pd.DataFrame) -> list[tuple[str, pd.DataFrame]]:
    if "model" not in table:
        return [("", table)]
    return [(str(model), rows) for model, rows in table.groupby("model", sort=False)]


def iter_effect_heatmaps(findings: pd.DataFrame) -> Iterator[Heatmap]:
    """Yield a heatmap for each model, of the concepts and classes with the largest effects."""
    model_tables = _split_by_model(findings)
    classes = findings["class"].unique()[:_MAX_CLASS_COUNT]
    max_concept_count = max(1, _MAX_CELL_COUNT // (len(classes) * len(model_tables)))
    concepts = findings.concept.unique()[:max_concept_count]
    for model, rows in model_tables:
        effects, verdicts = (
            rows.pivot(index="concept", columns="class", values=column).loc[concepts, classes]
            for column in ("effect", "verdict")
        )
        # The square root keeps the other effects visible beside a very large one.
        shades = _get_shade_classes(effects, scale=findings.effect.abs().max(), exponent=0.5)
        css_classes = np.select(
            [verdicts.isin(DIRECTED_VERDICTS), verdicts == "associated"],
            [shades, np.char.add(shades, " associated")],
            verdicts.to_numpy(str),
        )
        yield _build_heatmap(model, effects, css_classes)


def iter_overlap_heatmaps(overlap: pd.DataFrame) -> Iterator[Heatmap]:
    """Yield a heatmap for each model, of the concepts that overlap most at its last layer."""
    if overlap.empty:
        return
    for model, model_rows in _split_by_model(overlap):
        layer = model_rows.layer.iloc[-1]
        rows = model_rows[model_rows.layer == layer]
        ranked_concepts = rows.sort_values("cosine", key=abs).concept[::-1].unique()
        selected = set(ranked_concepts[:_MAX_OVERLAP_CONCEPT_COUNT])
        concepts = [concept for concept in rows.concept.unique() if concept in selected]
        cosines = rows.pivot(index="concept", columns="other", values="cosine")
        cosines = cosines.reindex(index=concepts, columns=concepts)
        # Only large cosines matter, so the square fades the others.
        css_classes = _get_shade_classes(cosines, scale=1.0, exponent=2)
        yield _build_heatmap(f"{model}, {layer}" if model else layer, cosines, css_classes)
