"""Each concept's TCAV scores against the other concepts, with their tests."""

from typing import Any, Self

from cavcore.analyses.base import Scope
from cavcore.analyses.scores import ScoreAnalysis
from cavcore.config.options import Options
from cavcore.utils.tables import PartialResult


class Relative(ScoreAnalysis):
    """Its table is empty if `permutations` is 0 or the study has only one concept."""

    tables = ("relative_scores",)
    is_relative = True

    @classmethod
    def from_options(cls, options: Options, scope: Scope, **settings: Any) -> Self:
        """Return the analysis, without permutations if `significance.relative` is false."""
        analysis = super().from_options(options, scope)
        return analysis if options.significance.relative else analysis.replace(permutations=0)

    def count_fits_per_layer(self, scope: Scope, null_count: int = 1) -> int:
        """Return 0 for a single concept, so that no job is planned for it."""
        return super().count_fits_per_layer(scope, null_count) if len(scope.concepts) > 1 else 0

    def finalize(self, result: PartialResult) -> PartialResult:
        """Test the scores."""
        from cavcore.analyses.score_tables import build_scores  # loads NumPy

        return PartialResult(build_scores(result, self.level, is_relative=True))


ANALYSIS = Relative
