"""The start of the report: for each class, the concepts that matter most."""

import math
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from itertools import product
from typing import NamedTuple, TypeVar

import pandas as pd

from cavcore.visualization.report import sentences
from cavcore.visualization.report.notes import list_notes
from cavcore.visualization.report.rows import Finding, ModelDifference

_MAX_DIGEST_ROW_COUNT, _MAX_DIGEST_CONCEPT_COUNT = 300, 3
_MAX_TICK_COUNT = 6
_AXIS_PADDING = 0.04  # on each side, relative to the range of the data
# A gap may be large through confounding alone, so it ranks below every isolated effect.
_RANK_BY_VERDICT = {"raises": 0, "lowers": 0, "mixed": 0, "associated": 1}
_OTHER_RANK = 2

RowT = TypeVar("RowT", Finding, ModelDifference)


class EffectAxis(NamedTuple):
    """The axis of the interval bars beside the findings."""

    start: float
    length: float
    ticks: list[float]


class Entry(NamedTuple):
    """A finding with its texts."""

    finding: Finding
    sentence: str
    evidence: str
    layer: str  # empty if the finding has no direction
    notes: list[str]


class DigestRow(NamedTuple):
    """The concepts that matter most for one class of one model."""

    class_name: str
    model: str
    entries: list[Entry]
    omitted_count: int  # of further concepts that matter


class Overview(NamedTuple):
    """What findings.html.jinja and notes.html.jinja display."""

    entries: list[Entry]  # those of one class are consecutive
    total_count: int
    units: str
    axis: EffectAxis
    differences: list[tuple[ModelDifference, str]]


def convert_rows(table: pd.DataFrame, row_type: type[RowT]) -> list[RowT]:
    """Return the rows of `table` as instances of `row_type`."""
    table = table.rename(columns={"class": "class_name"}).filter(row_type._fields)
    fields, columns = list(table), (table[field].tolist() for field in table)
    return [row_type(**dict(zip(fields, row, strict=True))) for row in zip(*columns, strict=True)]


def _compute_effect_axis(findings: Sequence[Finding]) -> EffectAxis:
    """Return an axis that spans zero and the finite interval bounds, with ticks at round values."""
    values = [0.0]
    for finding in findings:
        values += filter(math.isfinite, (finding.effect, finding.effect_low, finding.effect_high))
    span = (max(values) - min(values)) or 1.0
    start, length = min(values) - _AXIS_PADDING * span, (1 + 2 * _AXIS_PADDING) * span
    decade = 10 ** math.floor(math.log10(length / 2.5))
    steps = (decade * factor for factor in (1, 2, 5, 10))
    step = next(step for step in steps if length / step <= _MAX_TICK_COUNT)
    ticks = [k * step for k in range(math.ceil(start / step), math.ceil((start + length) / step))]
    return EffectAxis(start, length, ticks)


def _rank_verdicts(findings: pd.DataFrame) -> pd.Series:
    return findings.verdict.map(_RANK_BY_VERDICT).fillna(_OTHER_RANK)


def _select_findings(findings: pd.DataFrame, max_count: int) -> list[Finding]:
    """Return the findings that matter most, by class, with all models' rows on one adjacent."""
    if findings.empty:
        return []
    ranks = _rank_verdicts(findings).groupby([findings.concept, findings["class"]]).transform("min")
    selected = findings.loc[ranks.sort_values(kind="stable").index[:max_count]]
    class_order = pd.factorize(selected["class"])[0].argsort(kind="stable")
    return convert_rows(selected.iloc[class_order], Finding)


def _make_entry(finding: Finding, notes: list[str]) -> Entry:
    return Entry(
        finding,
        sentences.describe_finding(finding),
        sentences.describe_evidence(finding),
        sentences.describe_layer(finding),
        notes,
    )


def build_overview(
    findings: pd.DataFrame,
    differences: pd.DataFrame,
    max_count: int,
    unencoded: Collection[object] = (),
) -> Overview:
    """Describe up to `max_count` rows of each table.

    `unencoded` has the pairs (model, concept) that no layer encodes.
    """
    selected = _select_findings(findings, max_count)
    rows = convert_rows(differences.head(max_count), ModelDifference)
    return Overview(
        list(map(_make_entry, selected, list_notes(selected, unencoded))),
        len(findings),
        sentences.format_units(findings.get("units", pd.Series()).unique()),
        _compute_effect_axis(selected),
        [(row, sentences.describe_difference(row)) for row in rows],
    )


def iter_digest_rows(findings: pd.DataFrame) -> Iterator[DigestRow]:
    """Yield a row for each class and model, starting with the classes of the largest findings."""
    ranked = findings.assign(rank=_rank_verdicts(findings), size=-findings.effect.abs())
    ranked = ranked.assign(model=findings.get("model", ""))
    models, keys = ranked.model.unique().tolist(), ["class", "model"]
    ranked = ranked.sort_values(["rank", "size"], kind="stable")
    classes = ranked["class"].unique()[: max(1, _MAX_DIGEST_ROW_COUNT // len(models))]
    relevant = ranked[(ranked["rank"] < _OTHER_RANK) & ranked["class"].isin(classes)]
    counts, entries = relevant.groupby(keys).size().to_dict(), defaultdict(list)
    for finding in convert_rows(relevant.groupby(keys).head(_MAX_DIGEST_CONCEPT_COUNT), Finding):
        entries[finding.class_name, finding.model].append(_make_entry(finding, []))
    for key in product(classes, models):
        yield DigestRow(*key, entries[key], counts.get(key, 0) - len(entries[key]))
