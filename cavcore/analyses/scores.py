"""Each concept's TCAV scores against its negatives, with their tests and their precision."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, ClassVar, Self

from cavcore.analyses.base import CavAnalysis, Scope, Task
from cavcore.config.options import FitSettings, Options
from cavcore.utils.tables import PartialResult

if TYPE_CHECKING:
    from cavcore.concepts.reduced_layer import ReducedLayer

_AUTO_PERMUTATION_COUNT = 99
_INTERVAL_FIT_COUNT = 1200


class ScoreAnalysis(CavAnalysis):
    """Mean TCAV scores, with intervals and a permutation test.

    Their p-values and verdicts are those of the effects that the analysis `findings` measures.
    """

    requires = ("findings",)
    is_relative: ClassVar[bool]  # whether the negatives are the other concepts
    runs: int
    permutations: int

    @classmethod
    def from_options(cls, options: Options, scope: Scope, **settings: Any) -> Self:
        """Return the analysis with the shared settings, and a subclass's further `settings`."""
        permutations = options.significance.permutations
        return cls(
            **dict(FitSettings.from_config(options)),
            runs=options.cav.runs,
            permutations=_AUTO_PERMUTATION_COUNT if permutations == "auto" else permutations,
            level=options.significance.level,
            **settings,
        )

    def count_fits_per_contrast(self) -> int:
        """Count the fits of the bootstrap, which dominate."""
        return _INTERVAL_FIT_COUNT if self.permutations else 0

    def count_fits_per_null(self) -> int:
        """Count `runs` fits for each permutation."""
        return self.permutations * self.runs

    def make_tasks(self, layer: ReducedLayer) -> Iterator[Task]:
        """Yield the tasks of the scores and of their null distributions."""
        from cavcore.analyses.score_tasks import make_score_tasks  # loads NumPy

        return make_score_tasks(self, layer)


class Scores(ScoreAnalysis):
    """It also describes the study's example sets and layers."""

    tables = ("scores", "uncertainty", "examples", "layers")
    is_relative = False
    margin: float

    @classmethod
    def from_options(cls, options: Options, scope: Scope, **settings: Any) -> Self:
        """Return the analysis with the target margin of the intervals."""
        return super().from_options(options, scope, margin=options.precision.margin)

    def finalize(self, result: PartialResult) -> PartialResult:
        """Test the scores, and plan the sample sizes that reach `margin`."""
        from cavcore.analyses.score_tables import build_score_tables  # loads NumPy

        return build_score_tables(result, self.level, self.margin)


ANALYSIS = Scores
