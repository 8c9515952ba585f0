"""The examples of an adjusted concept: a sample for its finding, and matched pairs for its CAVs."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, NoReturn

import numpy as np
import pandas as pd

from cavcore.datasets.covariates import (
    Covariate,
    encode_main_effects,
    encode_nonlinear_terms,
    label_repeated_rows,
)
from cavcore.datasets.design import Design
from cavcore.datasets.example_set import Examples, Pairs
from cavcore.datasets.matching import match_rows
from cavcore.datasets.overlap import (
    MIN_PROPENSITY,
    compute_overlap_coefficient,
    estimate_propensity,
    find_common_support,
)
from cavcore.utils.arrays import Array, make_rng
from cavcore.utils.errors import InputError, format_values

_SAMPLE_SIZE_PER_LIMIT = 5  # a finding needs only forward passes, so it can afford more examples
_MIN_SIDE_SIZE = 2
_MIN_OVERLAP_SHARE = 0.1  # of the side that overlaps more
_MAX_CATEGORY_COUNT = 1000


class OverlapSample(NamedTuple):
    """The rows of an `AdjustmentSample` that overlap. Each array has an entry for each of them."""

    indices: Array
    has_concept: Array
    main_effects: Array
    nonlinear_terms: Array
    propensity: Array
    multiplicities: Array  # the number of table rows that a sampled row stands for


def _has_overlap(counts: Iterable[float], shares: Iterable[float]) -> bool:
    """Judge the overlapping rows by their number and their share on each side."""
    return min(counts) >= _MIN_SIDE_SIZE and max(shares) >= _MIN_OVERLAP_SHARE


def _sort_by_overlap(covariates: Sequence[Covariate], has_concept: Array) -> list[int]:
    """Return the covariates' indices. The first is the one that separates the sides best."""
    coefficients = [compute_overlap_coefficient(entry, has_concept) for entry in covariates]
    return np.argsort(coefficients, kind="stable").tolist()


def _raise_overlap_error(covariates: Sequence[Covariate], has_concept: Array) -> NoReturn:
    worst, *others = (covariates[k].name for k in _sort_by_overlap(covariates, has_concept))
    context = f", alone or with {format_values(others)}," if others else ""
    raise InputError(
        f"there is no overlap: the column {worst!r}{context} separates the concept's examples from "
        "its negatives, so their effects cannot be told apart. Remove the column, or add rows that "
        "have the same values with and without the concept."
    )


@dataclass(frozen=True)
class AdjustmentSample:
    """The rows from which an adjusted finding is estimated: first the concept's, then negatives.

    Attributes
    ----------
    sides
        The examples with and without the concept. Their group IDs are comparable.
    sources
        For each side, a string that is equal wherever a row index means the same model input.
    is_random
        A mask of a simple random sample of each side.
    is_supported
        A mask of a simple random sample of each side's rows in the common support.
    supported_counts, total_counts
        For each side, its number of table rows in the common support, and in all.
    """

    sides: Pairs
    sources: Sequence[str]
    covariates: Sequence[Covariate]
    is_random: Array
    is_supported: Array
    supported_counts: Array
    total_counts: Array

    @property
    def has_concept(self) -> Array:
        """A mask of the rows of the first side."""
        return np.repeat([True, False], list(map(len, self.sides)))

    @property
    def groups(self) -> Array:
        """The group ID of each row. A group may have rows on both sides."""
        groups = [group for side in self.sides for group in side.selected_groups]
        return np.array(groups) if groups else np.arange(len(self.is_random))

    def find_overlap(self, is_required: bool = False) -> tuple[OverlapSample, float]:
        """Return the supported rows without an extreme propensity, and their share of the table.

        If too few remain, raise InputError if `is_required`, and otherwise return them all.
        """
        indices = np.flatnonzero(self.is_supported)
        has_concept, units = self.has_concept[indices], self.groups[indices]
        covariates = [covariate.select_rows(indices) for covariate in self.covariates]
        main_effects = encode_main_effects(covariates, len(indices))
        if self.sides[0].groups is None:
            units = label_repeated_rows(covariates, len(indices))
        nonlinear_terms = encode_nonlinear_terms(covariates, units)
        features = np.hstack([main_effects, nonlinear_terms])
        propensity = estimate_propensity(features, has_concept, units)
        clipped = propensity.clip(MIN_PROPENSITY, 1 - MIN_PROPENSITY)
        side_indices, is_kept = np.where(has_concept, 0, 1), clipped == propensity
        multiplicities = self.supported_counts / np.bincount(side_indices)
        kept_counts = np.bincount(side_indices, is_kept)
        table_counts = kept_counts * multiplicities
        if not _has_overlap(kept_counts, table_counts / self.total_counts):
            if is_required:
                _raise_overlap_error(covariates, has_concept)
            is_kept[:] = True
        arrays = indices, has_concept, main_effects, nonlinear_terms, clipped
        sample = OverlapSample(*(a[is_kept] for a in (*arrays, multiplicities[side_indices])))
        return sample, float(table_counts.sum() / self.total_counts.sum())


def _share_group_ids(sides: Pairs) -> Pairs:
    """Give equal `group_by` labels one ID on both sides. An example without one gets its own."""
    if all(side.groups is None for side in sides):
        return sides
    labels = [
        [object() for _ in range(len(side.items))]
        if side.groups is None or side.group_labels is None
        else side.group_labels[side.groups]
        for side in sides
    ]
    ids = pd.factorize(np.array([*labels[0], *labels[1]], object))[0]
    count = len(labels[0])
    return replace(sides[0], groups=ids[:count]), replace(sides[1], groups=ids[count:])


def _find_support(
    covariates: Sequence[Covariate], has_concept: Array, may_omit: bool
) -> tuple[list[Covariate], Array]:
    """Return the covariates that are used, and a mask of the rows in their common support."""
    masks = [find_common_support(covariate, has_concept) for covariate in covariates]
    violation_counts = np.zeros(len(has_concept), int)
    for mask in masks:
        violation_counts += ~mask

    def is_sufficient() -> bool:
        sides = [violation_counts[side] == 0 for side in (has_concept, ~has_concept)]
        return _has_overlap([side.sum() for side in sides], [side.mean() for side in sides])

    omitted = set[int]()
    if not is_sufficient():
        if not may_omit:
            _raise_overlap_error(covariates, has_concept)
        for index in _sort_by_overlap(covariates, has_concept):
            if not masks[index].all() and not is_sufficient():
                violation_counts -= ~masks[index]
                omitted.add(index)
    return [entry for k, entry in enumerate(covariates) if k not in omitted], violation_counts == 0


def _shuffle_rows(examples: Examples, data_seed: int) -> Array:
    """Order the examples by one permutation of their table, so that concepts share their rows."""
    rows = examples.source_indices
    # A longer draw starts with the values of a shorter one, unlike a longer permutation.
    return np.argsort(make_rng(data_seed, "adjustment").random(rows.max() + 1)[rows])


def _check_category_counts(covariates: Sequence[Covariate], is_supported: Array) -> None:
    for name, values, is_continuous in covariates:
        count = 0 if is_continuous else np.count_nonzero(np.bincount(values[is_supported]))
        if count > _MAX_CATEGORY_COUNT:
            raise InputError(
                f"the column {name!r} has {count:,} categories, and the maximum is "
                f"{_MAX_CATEGORY_COUNT:,}. Merge them, or name the column under `group_by`."
            )


def make_adjusted_pairs(
    sides: Pairs,
    sources: Sequence[str],
    covariates: Sequence[Covariate],
    limit: int | str | None,
    data_seed: int,
    is_overlap_required: bool,
) -> Pairs:
    """Return matched pairs of the two `sides`. The concept's examples carry the `AdjustmentSample`.

    `covariates` cover the rows of both sides. If they separate the sides, this raises InputError
    if `is_overlap_required`, and otherwise omits those that do.
    """
    concept, negatives = _share_group_ids(sides)
    count, limit = len(concept), limit if isinstance(limit, int) else None
    has_concept = np.arange(count + len(negatives)) < count
    covariates, is_supported = _find_support(covariates, has_concept, not is_overlap_required)
    _check_category_counts(covariates, is_supported)
    shuffled = [_shuffle_rows(concept, data_seed), count + _shuffle_rows(negatives, data_seed)]
    supported = [rows[is_supported[rows]] for rows in shuffled]
    size = limit and _SAMPLE_SIZE_PER_LIMIT * limit
    random_rows = np.concatenate([rows[:size] for rows in shuffled])
    rows = np.union1d(random_rows, np.concatenate([rows[:size] for rows in supported]))
    sample = AdjustmentSample(
        sides=(concept[rows[rows < count]], negatives[rows[rows >= count] - count]),
        sources=sources,
        covariates=[covariate.select_rows(rows) for covariate in covariates],
        is_random=np.isin(rows, random_rows),
        is_supported=is_supported[rows],
        supported_counts=np.array(list(map(len, supported))),
        total_counts=np.array([count, len(negatives)]),
    )
    if is_overlap_required:
        sample.find_overlap(is_required=True)
    pairs, differences = match_rows(covariates, supported, limit)
    design = Design(
        evidence="adjusted", sampled_rows=len(supported[0][:size]), imbalance=differences.tolist()
    )
    matched = replace(concept[pairs[0]], design=design, adjustment_sample=sample)
    return matched, negatives[pairs[1] - count]
