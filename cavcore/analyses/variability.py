"""The paper's measurements: how CAVs and scores vary over draws, and whether its theory applies."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial
from typing import TYPE_CHECKING, Self

from cavcore.analyses.base import CavAnalysis, Scope, Task
from cavcore.config.options import FitSettings, Options, Variability
from cavcore.utils.tables import Record

if TYPE_CHECKING:
    from cavcore.concepts.reduced_layer import ReducedLayer
    from cavcore.stats.contrast import Contrast

_MULTI_RUN_FITS_PER_REPEAT = 320


class VariabilityCurves(CavAnalysis):
    """The records of its tables are defined in `cavcore.stats`, beside their computation."""

    tables = (
        *("cav_variance", "sensitivity_variance", "score_variance", "curve_fits", "multi_run"),
        *("intercept", "normality", "surround", "surround_points", "optimiser", "direction_plan"),
    )
    variability: Variability
    cosine: float

    @classmethod
    def from_options(cls, options: Options, scope: Scope) -> Self:
        """Return the analysis with the section `variability` and the target cosine."""
        settings = dict(FitSettings.from_config(options))
        return cls(**settings, variability=options.variability, cosine=options.precision.cosine)

    def count_fits_per_contrast(self) -> int:
        """Count the fits of the curves and of the table `multi_run`."""
        grid = self.variability
        return grid.repeats * (len(grid.n_random) * grid.draws + _MULTI_RUN_FITS_PER_REPEAT)

    def get_max_draw_size(self) -> int:
        """Return the largest N of the curves."""
        return max(self.variability.n_random)

    def make_tasks(self, layer: ReducedLayer) -> Iterator[Task]:
        """Yield the tasks of the curves, the direction plans and the surround test."""
        # These modules load NumPy.
        from cavcore.stats.direction_plan import compute_direction_plan
        from cavcore.stats.surround import assess_surround
        from cavcore.stats.variance_curves import measure_variability

        def plan_direction(contrast: Contrast) -> Iterator[Record]:
            yield compute_direction_plan(contrast, self.cosine)

        for concept in layer.concepts:
            for method in self.methods:
                observed = layer.make_contrast(concept, method, self, against="observed")
                exported = layer.make_contrast(concept, method, self)
                measure = partial(measure_variability, observed, layer.classes, self.variability)
                yield Task(measure, concept, method)
                yield Task(partial(plan_direction, exported), concept, method)
            yield Task(partial(assess_surround, observed), concept)  # the same for every method


ANALYSIS = VariabilityCurves
