"""Rows of the tables `findings` and `model_differences`. This module loads without NumPy."""

import csv
import math
from pathlib import Path
from typing import Any, NamedTuple, get_type_hints

_ROUNDING_TOLERANCE = 1e-4  # relative to `Finding.bound`


class Finding(NamedTuple):
    """A row of the table `findings`. `class_name` is its column `class`.

    The fields with defaults are absent from a single-model study or from older versions' tables.
    """

    concept: str
    class_name: str
    effect: float
    effect_low: float
    effect_high: float
    verdict: str
    evidence: str
    gap: float
    gap_low: float
    gap_high: float
    bound: float
    units: str
    from_layer: str
    examples: float
    class_share: float
    negatives_class_share: float
    columns: str
    related_columns: str
    model: str = ""
    task: str = ""
    label: str = ""
    independent_examples: float | None = None
    spread: float = math.nan
    largest_change: float = math.nan
    outliers: float = 0
    adjusted_for: str = ""
    overlap_share: float = math.nan
    robustness_value: float = math.nan
    operation: str = ""
    located_by: str = ""
    located_share: float = math.nan
    region_share: float = math.nan
    not_isolated: str = ""
    carrying_layer: str | None = None  # these two come from `add_carrying_layers`
    carrying_step: float = math.nan

    @property
    def has_unused_columns(self) -> bool:
        """Whether editing the concept's columns changed the output only by rounding error."""
        max_effect = max(-self.effect_low, self.effect_high)
        is_edited = bool(self.columns) and self.evidence == "paired"
        return is_edited and max_effect <= _ROUNDING_TOLERANCE * self.bound


class ModelDifference(NamedTuple):
    """A row of the table `model_differences`. `class_name` is its column `class`."""

    concept: str
    class_name: str
    model: str
    against: str
    difference: float
    difference_low: float
    difference_high: float
    verdict: str
    evidence: str = ""
    effect: float = math.nan
    effect_against: float = math.nan


_TEXT_FIELDS = {field for field, hint in get_type_hints(Finding).items() if hint is str}


def _parse_finding(cells: dict[str, str]) -> Finding:
    cells["class_name"] = cells.pop("class")
    values: dict[str, Any] = {}
    for field in cells.keys() & Finding._fields:
        if field in _TEXT_FIELDS:
            # The CSV writer escapes text that a spreadsheet would read as a formula.
            values[field] = cells[field].removeprefix("'")
        else:
            values[field] = float(cells[field] or "nan")
    return Finding(**values)


def read_findings(findings_csv: Path) -> list[Finding]:
    """Read a study's tables/findings.csv without pandas."""
    with open(findings_csv, newline="", encoding="utf-8") as file:
        return [_parse_finding(cells) for cells in csv.DictReader(file)]
