"""Every analysis of a study. Each is the module of its name here, which defines `ANALYSIS`."""

from cavcore.analyses.base import Analysis, CavAnalysis, ModelAnalysis, Scope, import_analysis_class
from cavcore.config.study import Study

_NAMES = ("findings", "scores", "relative", "variability", "strongest", "example_effects")

ANALYSES = {name: import_analysis_class(name) for name in _NAMES}
CAV_ANALYSES = [name for name, cls in ANALYSES.items() if issubclass(cls, CavAnalysis)]
MODEL_ANALYSES = [name for name, cls in ANALYSES.items() if issubclass(cls, ModelAnalysis)]
REPORTED_ANALYSES = [name for name, cls in ANALYSES.items() if not cls.shows_examples]
EXAMPLE_ANALYSES = [name for name, cls in ANALYSES.items() if cls.shows_examples]
ANALYSIS_BY_TABLE = {table: name for name, cls in ANALYSES.items() for table in cls.tables}


def create_analyses(study: Study) -> dict[str, Analysis]:
    """Return each analysis with the study's settings. Raise `InputError` for too many fits."""
    scope = Scope.from_study(study)
    analyses = {name: cls.from_options(study, scope) for name, cls in ANALYSES.items()}
    for analysis in analyses.values():
        if isinstance(analysis, CavAnalysis):
            analysis.count_fits_per_layer(scope)
    return analyses
