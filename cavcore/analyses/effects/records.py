"""The records that measuring the effects produces, before any of them is tested."""

import math
from dataclasses import dataclass

from cavcore.stats.adjustment import Influence
from cavcore.stats.records import ClassEffect
from cavcore.utils.arrays import Array
from cavcore.utils.tables import Record


@dataclass(frozen=True)
class StepEffect(ClassEffect):
    """The step of a concept at a layer."""

    table = "steps"
    depth: int  # the layer's index in a forward pass


class RelativeStepEffect(StepEffect):
    """A concept's step minus the mean step of the other concepts."""

    table = "relative_steps"


@dataclass(frozen=True)
class PairSummary:
    """How single pairs change. The defaults stand for an estimate that uses no pairs."""

    independent_examples: int | None = None
    effective_count: float = math.nan
    spread: float = math.nan  # the standard deviation of the changes
    largest_change: float = math.nan
    is_candidate: bool = False  # no change exceeded the bound at first, so more pairs were run
    may_be_negligible: bool = False  # a small mean suffices for the verdict "negligible"


@dataclass(frozen=True)
class AdjustmentSummary:
    """How an effect was adjusted. The defaults stand for an effect that was not."""

    adjusted_for: str = ""  # the columns, joined by "; "
    overlap_share: float = math.nan  # of the examples, whose covariates occur on both sides
    robustness_value: float = math.nan


@dataclass(frozen=True)
class TransplantSummary:
    """How pairs were made from unpaired examples. The defaults stand for no attempt."""

    operation: str = ""  # "pasted", "removed", "inserted" or "swapped"
    located_by: str = ""  # a layer's name, or "" if the texts' words located the concept
    located_share: float = math.nan  # of the concept's examples
    region_share: float = math.nan  # the mean share of an example that its region covers
    not_isolated: str = ""  # why there are no pairs, as a phrase


@dataclass(frozen=True)
class GapEffect(ClassEffect):
    """The gap of a concept, adjusted for covariates and without outliers."""

    table = "gaps"
    outliers: int
    pairs: PairSummary
    class_share: float  # of the concept's examples, that the model assigns to the class
    negatives_class_share: float
    units: str  # these three describe the class's target
    task: str
    label: str
    adjustment: AdjustmentSummary = AdjustmentSummary()


class ObservedGapEffect(ClassEffect):
    """The plain difference of means, for the concepts whose `GapEffect` differs from it."""

    table = "observed_gaps"


@dataclass(frozen=True)
class ConceptDesign(Record):
    """How a concept is compared with its negatives. See `Design` for the shared fields."""

    table = "designs"
    examples: int
    independent_examples: int
    evidence: str
    columns: list[str]
    related_columns: list[str]
    concept_range: list[int]  # the start and the stop of its rows in `TargetValues`
    negatives_range: list[int]


@dataclass(frozen=True)
class TargetValues(Record):
    """A model's targets on the rows of all sets."""

    table = "targets"
    classes: list[str]
    values: Array  # (rows, classes)
    unit_labels: Array  # (rows,)


@dataclass(frozen=True)
class AdjustedInfluence(Record):
    """What testing the difference between two models' adjusted effects needs."""

    table = "influences"
    influence: Influence


@dataclass(frozen=True)
class PairChanges(Record):
    """The change in each class's target within each of a concept's pairs."""

    table = "pair_changes"
    classes: list[str]
    examples: list[str]  # the name of the example that each pair changes
    example_indices: Array  # its row in its set as given
    changes: Array  # (pairs, classes)


@dataclass(frozen=True)
class TopOutput(Record):
    """One of the model's outputs that a concept's shift raises most."""

    table = "top_classes"
    rank: int
    index: int
    label: str
    effect: float


@dataclass(frozen=True)
class Overlap(Record):
    """The cosine between the shifts of two concepts."""

    table = "overlap"
    other: str
    cosine: float
    alike: bool
