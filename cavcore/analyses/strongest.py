"""The examples in which each concept is strongest and weakest."""

from cavcore.analyses.base import ModelAnalysis, ModelContext
from cavcore.utils.tables import PartialResult


class Strongest(ModelAnalysis):
    """Its partial result also holds the galleries of the examples page."""

    tables = ("strongest_examples",)
    shows_examples = True
    empty_table_columns = (
        *("layer", "concept", "class", "among", "end", "rank", "strength", "file", "line", "row"),
    )

    def compute(self, context: ModelContext) -> PartialResult:
        """Select the examples of one model."""
        from cavcore.analyses.example_selection import select_examples  # loads NumPy

        return select_examples(*context)


ANALYSIS = Strongest
