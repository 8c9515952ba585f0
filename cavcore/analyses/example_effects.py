"""The examples that each concept moves most, from the pairs that the findings measured."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING

from cavcore.analyses.base import Analysis
from cavcore.utils.tables import PartialResult, Record

if TYPE_CHECKING:
    from cavcore.analyses.effects.records import PairChanges

_MAX_ROW_COUNT = 100_000  # exceeded only to give each concept and class one row


@dataclass(frozen=True)
class ExampleEffect(Record):
    """The change in a class's target within the pair of one example."""

    table = "example_effects"
    class_name: str
    example: str
    effect: float
    example_index: int
    rank: int  # from 1, by descending magnitude


def _rank_example_effects(
    pairs: "PairChanges", class_index: int, max_count: int
) -> Iterator[ExampleEffect]:
    """Yield up to `max_count` changes of the class at `class_index`, by descending magnitude."""
    changes, class_name = pairs.changes[:, class_index], pairs.classes[class_index]
    for rank, k in enumerate((-abs(changes)).argsort(kind="stable")[:max_count].tolist(), 1):
        effect, index = float(changes[k]), int(pairs.example_indices[k])
        labels = {"model": pairs.model, "concept": pairs.concept}
        yield ExampleEffect(class_name, pairs.examples[k], effect, index, rank, **labels)


class ExampleEffects(Analysis):
    """It computes nothing itself, so it needs no job with the model."""

    tables = ("example_effects",)
    requires = ("findings",)
    shows_examples = True
    empty_table_columns = ("concept", "class", "example", "effect", "example_index", "rank")

    def finalize(self, result: PartialResult) -> PartialResult:
        """Keep the largest changes, with the same limit for each model, concept and class."""
        from cavcore.analyses.effects.records import PairChanges  # loads NumPy

        records = result.get_records(PairChanges)
        group_count = sum(len(pairs.classes) for pairs in records)
        return PartialResult(
            row
            for pairs in records
            for class_index in range(len(pairs.classes))
            for row in _rank_example_effects(
                pairs, class_index, max(1, _MAX_ROW_COUNT // group_count)
            )
        )


ANALYSIS = ExampleEffects
