"""The records of effects that are measured on pairs that cavcore made."""

from dataclasses import dataclass

from cavcore.analyses.effects.records import PairSummary, TransplantSummary
from cavcore.stats.records import ClassEffect
from cavcore.utils.tables import Record


@dataclass(frozen=True)
class ConceptTransplant(Record):
    """How an unpaired concept's pairs were made, or why there are none."""

    table = "transplants"
    summary: TransplantSummary


@dataclass(frozen=True)
class TransplantEffect(ClassEffect):
    """The mean change within those pairs."""

    table = "transplant_effects"
    pairs: PairSummary
