"""The order of the concepts in the config changes no result."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import cavcore
from studies import assert_same_tables


@settings(max_examples=8)
@given(st.permutations("abcd"), st.sampled_from([4, 120]), st.integers(0, 9))
def test_the_order_of_the_concepts_changes_no_number(order, width, seed):
    rng = np.random.default_rng(seed)
    concepts = {name: rng.normal(k / 3, 1, (12 + k, width)) for k, name in enumerate("abcd")}
    pool, gradients = rng.standard_normal((60, width)), rng.normal(0.1, 1, (15, width))
    options = {"n_random": 10, "runs": 3, "seed": seed}
    studies = [
        cavcore.run_study(
            model={"source": "activations"},
            layers=["l"],
            random=pool,
            concepts={name: concepts[name] for name in names},
            classes={"k": gradients},
            cav={"methods": "logistic", "n_random": 10, "runs": 3},
            significance={"permutations": 19},
            seed=seed,
        )
        for names in (order, "abcd")
    ]
    assert_same_tables(
        *studies, ["findings", "effects", "scores", "relative_scores", "uncertainty"]
    )
    reordered = {name: concepts[name] for name in order}
    array_results = cavcore.relative_significance(reordered, gradients, permutations=19, **options)
    table = studies[1].tables["relative_scores"].set_index("concept")
    for name, result in array_results.items():
        assert [result.tcav, result.p_value] == pytest.approx(
            table.loc[name, ["tcav", "p_value"]].tolist()
        )
