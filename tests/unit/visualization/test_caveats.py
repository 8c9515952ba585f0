"""The report's advice on scores."""

import pandas as pd

from cavcore.visualization.report.caveats import find_fewest_negatives, iter_score_advice

EXAMPLES = pd.DataFrame(
    [("random", "random", 90), ("concept", "a", 200), ("negatives", "a", 200), ("concept", "b", 9)],
    columns=["role", "name", "examples"],
)


def test_advice_names_the_set_that_supplies_the_negatives():
    sources = ("concept_examples", "class_examples", "pool_examples", "runs")
    counts = {f"{source}{suffix}": 200 for source in sources for suffix in ("", "_needed")}
    counts |= {"pool_examples_needed": 638, "advice": "collect more pool examples"}
    assert list(iter_score_advice(pd.DataFrame({"concept": ["a", "b"], **counts}), EXAMPLES)) == [
        "Collect more negatives of this concept: 638 negatives of this concept (now 200).",
        "Collect more pool examples: 638 pool examples (now 200).",
    ]


def test_the_pool_counts_as_negatives_only_if_a_concept_uses_it():
    assert find_fewest_negatives(EXAMPLES) == ("the pool of 90", 90)
    assert find_fewest_negatives(EXAMPLES[:3]) == ("the 200 negatives of “a”", 200)
