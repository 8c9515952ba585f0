"""Finding the layer whose step carries each finding."""

import pandas as pd

from cavcore.visualization.evidence import SIGNED_VERDICTS
from cavcore.visualization.report.caveats import get_key_columns

_MIN_CARRIED_SHARE = 0.5  # of the finding's effect


def add_carrying_layers(findings: pd.DataFrame, effects: pd.DataFrame) -> pd.DataFrame:
    """Return `findings` with the columns `carrying_layer` and `carrying_step`.

    Among the significant steps that reach half of a finding, the one nearest to it is selected. If
    there is none, or if the finding has no direction, `carrying_layer` is "".
    """
    if findings.empty or effects.empty:
        return findings
    keys = get_key_columns(findings, "concept", "class")
    signed = findings.loc[findings.verdict.isin(SIGNED_VERDICTS), [*keys, "effect"]]
    steps = effects.loc[effects.verdict.isin(SIGNED_VERDICTS), [*keys, "layer", "effect"]]
    steps = steps.rename(columns={"layer": "carrying_layer", "effect": "carrying_step"})
    steps = steps.merge(signed, on=keys)
    shares = steps.carrying_step / steps.pop("effect")
    order = (shares[shares >= _MIN_CARRIED_SHARE] - 1).abs().sort_values(kind="stable").index
    findings = findings.merge(steps.loc[order].drop_duplicates(keys), on=keys, how="left")
    return findings.fillna({"carrying_layer": ""})
