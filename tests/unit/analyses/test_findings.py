"""The selection of a finding among the steps and the gap."""

import pytest

from cavcore.analyses.effects.finding_tables import Finding
from cavcore.analyses.effects.records import ConceptDesign, GapEffect, PairSummary, StepEffect
from cavcore.analyses.findings import Findings
from cavcore.stats.records import EffectEstimate
from cavcore.utils.tables import PartialResult

BOUND = 0.05


def make_estimate(effect, standard_error):
    return EffectEstimate(effect, standard_error**2, 100, slope_below=0, slope_above=0)


@pytest.mark.parametrize(
    ("effect", "standard_error", "expected_layer"),
    [(1.2, 0.1, "deep"), (1.2, 0.4, ""), (3.0, 0.1, ""), (0.02, 0.001, "")],
)
def test_the_deepest_step_replaces_the_gap_if_it_is_more_precise_and_consistent(
    effect, standard_error, expected_layer
):
    gap = make_estimate(1.0, 0.5)
    records = [
        StepEffect("k", make_estimate(effect, standard_error), BOUND, 9, layer="deep", concept="c"),
        StepEffect("k", make_estimate(1.1, 0.01), BOUND, 1, layer="early", concept="c"),
        GapEffect("k", gap, BOUND, 0, PairSummary(), 0.5, 0.5, "logits", "", "", concept="c"),
        ConceptDesign(9, 9, "unpaired", [], [], [9, 18], [0, 9], concept="c"),
    ]
    tables = Findings(effects={}, level=0.05).finalize(PartialResult(records))
    (finding,) = tables.get_records(Finding)
    assert finding.from_layer == expected_layer
    assert finding.effect == (effect if expected_layer else 1.0)
