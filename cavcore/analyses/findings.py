"""The effect of each concept on each class at every layer, and one finding over all layers."""

from typing import Self

from cavcore.analyses.base import ModelAnalysis, ModelContext, Scope
from cavcore.config.options import Effects, Options
from cavcore.utils.tables import PartialResult

_PASSES_PER_TRANSPLANT = 4  # three sides of the pairs, and locating the concept


class Findings(ModelAnalysis):
    """Its computation is in the package `effects`, which loads NumPy."""

    tables = ("findings", "effects", "top_classes", "overlap", "model_differences")
    ranked_tables = ("findings", "model_differences")
    effects: Effects

    @classmethod
    def from_options(cls, options: Options, scope: Scope) -> Self:
        """Return the analysis with the section `effects` and the significance level."""
        return cls(effects=options.effects, level=options.significance.level)

    def count_forward_passes(self, scope: Scope, layer_count: int, class_example_count: int) -> int:
        """Count a pass over the recipients for each shift, class gradient and transplant."""
        per_concept = layer_count + _PASSES_PER_TRANSPLANT
        return (len(scope.concepts) * per_concept + len(scope.classes)) * self.effects.examples

    def compute(self, context: ModelContext) -> PartialResult:
        """Measure the steps, the gaps and the transplants of one model."""
        from cavcore.analyses.effects.measurement import measure_effects

        extractor, layers, outputs = context
        return measure_effects(self.effects, extractor.setup, layers, extractor, outputs)

    def finalize(self, result: PartialResult) -> PartialResult:
        """Test the estimates of all models, and select the findings."""
        from cavcore.analyses.effects.finding_tables import build_finding_tables

        return build_finding_tables(result, self.level)


ANALYSIS = Findings
