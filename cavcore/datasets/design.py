"""Stored metadata on how the examples of a set are paired and whether they repeat.

The workflow imports this module while it plans a run, so it must load without NumPy.
"""

from typing import Literal

from cavcore.config.base import FrozenModel


class Design(FrozenModel):
    """How the examples of a concept relate to its negatives.

    Attributes
    ----------
    evidence
        Unless it is "unpaired", example `i` is paired with negative `i`.
    is_derived
        Whether cavcore created each example from its negative.
    is_given
        Whether the user declared the two sets as paired.
    matching_rows
        For column pairs, the number of table rows that have the concept.
    columns
        For column pairs, the columns that were overwritten.
    related_columns
        For column pairs, other columns that predict the concept almost perfectly.
    sampled_rows
        For an adjusted concept, the number of its examples that are sampled for the finding.
    imbalance
        For an adjusted concept, the difference of each matched pair in the encoded covariates.
    """

    evidence: Literal["paired", "adjusted", "unpaired"] = "unpaired"
    is_derived: bool = False
    is_given: bool = False
    matching_rows: int | None = None
    columns: list[str] = []
    related_columns: list[str] = []
    sampled_rows: int | None = None
    imbalance: list[list[float]] = []


class InputProfile(FrozenModel):
    """What the model inputs of a set reveal about duplicates. None means unknown.

    Attributes
    ----------
    has_copies
        Whether many inputs repeat more often than chance explains.
    continuous_count
        The number of continuous columns, if there are also categorical ones.
    """

    has_copies: bool | None = None
    continuous_count: int | None = None
