"""Covariates: the columns that an effect is adjusted for, and their encoding as features."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple, Self

import numpy as np
import pandas as pd

from cavcore.utils.arrays import Array, safe_divide
from cavcore.utils.errors import InputError

if TYPE_CHECKING:
    from cavcore.datasets.tables.columns import Table

# A numeric column is categorical if it has this few values, and this many rows for each of them.
_MAX_LEVEL_COUNT, _MIN_ROWS_PER_LEVEL = 10, 5
_MIN_KNOT_COUNT, _MAX_KNOT_COUNT, _MAX_TOTAL_KNOT_COUNT, _UNITS_PER_KNOT = 4, 40, 300, 8
_MIN_LANDMARK_COUNT, _MAX_LANDMARK_COUNT, _UNITS_PER_LANDMARK = 100, 300, 5
_INTERACTION_SCALE = 3.0  # relative to a spline; set by simulation


class Covariate(NamedTuple):
    """A column's numbers, with NaN for an empty cell, or else its category codes from 0."""

    name: str
    values: Array
    is_continuous: bool = False

    @classmethod
    def from_tables(cls, column: str, tables: Sequence["Table"]) -> Self:
        """Read `column` from the rows of all `tables`. Raises InputError if it is missing."""
        name = tables[0].resolve_column(column)
        if not all(table.is_numeric(column) for table in tables):
            categories = pd.concat([table.get_categories(column) for table in tables])
            if (categories == "").all():
                raise InputError(f"the column {name!r} is empty in all {len(categories)} rows.")
            return cls(name, pd.factorize(categories, sort=True)[0])
        numbers = np.concatenate([table.get_numbers(column) for table in tables])
        levels, codes = np.unique(numbers, return_inverse=True)
        max_level_count = np.clip(len(numbers) // _MIN_ROWS_PER_LEVEL, 2, _MAX_LEVEL_COUNT)
        is_continuous = bool(np.sum(~np.isnan(levels)) > max_level_count)
        return cls(name, numbers if is_continuous else codes, is_continuous)

    def select_rows(self, indices: Array) -> Self:
        """Return the covariate of the rows at `indices`."""
        return self._replace(values=self.values[indices])

    def compute_ranks(self) -> Array:
        """Return each number's quantile, or 0.5 for an empty cell."""
        ranks = pd.Series(self.values).rank()
        return ((ranks - 0.5) / ranks.count()).fillna(0.5).to_numpy()


def _standardize(values: Array) -> Array:
    """Scale to the variance of a balanced indicator, and put empty cells at the mean."""
    present = values[~np.isnan(values)]
    if not len(present):
        return np.zeros(len(values))
    return safe_divide(np.nan_to_num(values - present.mean()), 2 * present.std(), 0.0)


def encode_main_effects(
    covariates: Sequence[Covariate], row_count: int, use_ranks: bool = False
) -> Array:
    """Return (rows, features): the numbers, and indicators of categories and of empty cells.

    With `use_ranks`, distances between rows are robust to long tails.
    """
    blocks = [np.empty((row_count, 0))]
    for covariate in covariates:
        values = covariate.values
        if covariate.is_continuous:
            numbers = covariate.compute_ranks() if use_ranks else values
            blocks.append(_standardize(numbers)[:, None])
            values = np.isnan(values)
        levels = np.unique(values)
        blocks.append(values[:, None] == (levels if len(levels) > 2 else levels[1:]))
    return np.hstack(blocks)


def label_repeated_rows(covariates: Sequence[Covariate], row_count: int) -> Array:
    """Give one label to rows that agree in all columns of fractions, which is rarely chance."""
    fractional = [
        entry for entry in covariates if entry.is_continuous and np.any(entry.values % 1 > 0)
    ]
    labels = np.arange(row_count)
    if fractional:
        rows = np.column_stack([entry.values for entry in fractional])
        is_complete = ~np.isnan(rows).any(axis=1)
        labels[is_complete] = (
            row_count + np.unique(rows[is_complete], axis=0, return_inverse=True)[1]
        )
    return labels


def encode_nonlinear_terms(covariates: Sequence[Covariate], units: Array) -> Array:
    """Return (rows, features): splines of each number, and kernel features for interactions.

    `units` labels the dependent rows. The number of features grows with the number of units.
    """
    from sklearn.kernel_approximation import Nystroem  # slow to load, and most jobs need none
    from sklearn.preprocessing import SplineTransformer

    row_count, unit_count = len(units), len(np.unique(units))
    blocks = [np.empty((row_count, 0))]
    if ranks := [covariate.compute_ranks() for covariate in covariates if covariate.is_continuous]:
        total = min(unit_count // _UNITS_PER_KNOT, _MAX_TOTAL_KNOT_COUNT)
        count = np.clip(total // len(ranks), _MIN_KNOT_COUNT, _MAX_KNOT_COUNT)
        knots = np.tile(np.linspace(0, 1, count)[:, None], len(ranks))
        blocks.append(SplineTransformer(knots=knots).fit_transform(np.column_stack(ranks)))
    points = encode_main_effects(covariates, row_count, use_ranks=True)
    if len(covariates) > 1 and points.any() and (variance := points.var(axis=0).sum()):
        distinct = np.unique(points, axis=0)
        count = np.clip(unit_count // _UNITS_PER_LANDMARK, _MIN_LANDMARK_COUNT, _MAX_LANDMARK_COUNT)
        count = min(count, len(distinct))
        kernel = Nystroem(gamma=0.5 / variance, n_components=count, random_state=0).fit(distinct)
        blocks.append(_INTERACTION_SCALE * kernel.transform(points))
    return np.hstack(blocks)
