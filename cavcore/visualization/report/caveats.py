"""The report's warnings, notes on scores and advice, derived from the result tables."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np
import pandas as pd

from cavcore.config.defaults import WEAK_AUC_THRESHOLD

_MIN_PREDICTED_SHARE = 0.5
_MIN_CONCEPT_EXAMPLE_COUNT = 10
_COUNT_LABELS = {
    "concept_examples": "concept examples",
    "class_examples": "class examples",
    "pool_examples": "{negatives}",
    "runs": "runs",
}


def get_key_columns(table: pd.DataFrame, *columns: str) -> list[str]:
    """Return `columns`, preceded by "model" if `table` has that column."""
    return ["model", *columns] if "model" in table else list(columns)


def _iter_score_notes(row: Any) -> Iterator[str]:
    if row.degenerate_fits:
        yield (
            f"{row.degenerate_fits} of {row.fits} CAVs are exactly zero (degenerate), so they have "
            "no direction and no score."
        )
        if row.method == "hinge" and getattr(row, "class_weight", None) != "balanced":
            yield "Try cav.class_weight: balanced."
    if row.zero_gradients:
        yield f"{row.zero_gradients} examples have a zero gradient, and count as not positive."
    if row.constant_gradient:
        yield "Every example has the same gradient here, so a run scores 0 or 1."
        yield "Read the alignment."
    if row.auc < WEAK_AUC_THRESHOLD <= row.best_auc:
        yield (
            f"The {row.method} CAVs barely tell this concept from the others, though those of "
            f"another method do (AUC {row.best_auc:.2f})."
        )
    elif row.auc < WEAK_AUC_THRESHOLD:
        yield "These CAVs barely tell the concept from the others, so they may not stand for it."
    is_opposed = row.tcav_high < 0.5 if row.direction > 0 else row.tcav_low > 0.5
    if hasattr(row, "effect") and row.significant and is_opposed:
        yield "The score points against the step. It measures the CAV, not the concept's effect."
    if row.uncertified_fits and row.method != "sgd":
        yield f"{row.uncertified_fits} fits stopped short of their certificate."


def format_score_notes(scores: pd.DataFrame, layers: pd.DataFrame) -> list[str]:
    """Return the notes on each row of the table `scores` or `relative_scores`."""
    keys = get_key_columns(scores, "layer", "class")
    gradients = layers.set_index(keys)[["zero_gradients", "constant_gradient"]]
    best_auc = scores.groupby(get_key_columns(scores, "layer", "concept")).auc.transform("max")
    rows = scores.assign(best_auc=best_auc).join(gradients, on=keys).itertuples()
    return [" ".join(_iter_score_notes(row)) for row in rows]


def iter_example_warnings(examples: pd.DataFrame) -> Iterator[str]:
    """Yield a warning for each class that the model misclassifies, and each very small concept."""
    for row in examples.itertuples():
        if row.predicted_share < _MIN_PREDICTED_SHARE:
            model = f"The model “{row.model}”" if "model" in examples else "The model"
            yield (
                f"{model} assigns only {row.predicted_share:.0%} of the examples of "
                f"“{row.name}” to that class. Check its index and the preprocessing."
            )
        if row.role == "concept" and row.examples < _MIN_CONCEPT_EXAMPLE_COUNT:
            yield f"“{row.name}” has only {row.examples} examples, too few for a reliable interval."


def iter_overlap_warnings(overlap: pd.DataFrame) -> Iterator[str]:
    """Yield a warning for each pair of concepts that no layer of a model distinguishes."""
    if overlap.empty:
        return
    models = overlap["model"] if "model" in overlap else np.zeros(len(overlap))
    overlap = overlap.assign(layer_count=overlap.groupby(models).layer.transform("nunique"))
    alike = overlap[overlap.alike & (overlap.concept < overlap.other)]
    keys = get_key_columns(overlap, "concept", "other", "layer_count")
    pairs = alike.groupby(keys, as_index=False).size()
    for row in pairs[pairs["size"] == pairs.layer_count].itertuples():
        model = f"the model “{row.model}”" if "model" in pairs else "the model"
        yield (
            f"“{row.concept}” and “{row.other}” cannot be told apart in {model}: they move "
            "every layer in the same direction, so a finding on one may be about the other."
        )


def find_unencoded_concepts(scores: pd.DataFrame) -> set[tuple[str, str]]:
    """Return (model, concept) where no method separates the concept from its negatives anywhere.

    The model's name is empty in a single-model study.
    """
    if scores.empty:
        return set()
    best_auc = scores.assign(model=scores.get("model", "")).groupby(["model", "concept"]).auc.max()
    return set(best_auc.index[best_auc < WEAK_AUC_THRESHOLD])


def format_direction_advice(direction_plan: pd.DataFrame) -> list[str]:
    """Return, for each row, the settings that make the exported CAV stable."""
    settings = zip(direction_plan.n_random_needed, direction_plan.runs_needed, strict=True)
    return [
        "No setting gives a stable direction."
        if math.isnan(size)
        else f"Set cav.n_random to {size:,.0f} and cav.runs to {run_count:,.0f}."
        for size, run_count in settings
    ]


def _list_concepts_with_negatives(examples: pd.DataFrame) -> set[str]:
    return set() if examples.empty else set(examples.name[examples.role == "negatives"])


def find_fewest_negatives(examples: pd.DataFrame) -> tuple[str, int] | None:
    """Return a phrase for the smallest set that CAVs draw their negatives from, and its size."""
    if examples.empty:
        return None
    concepts = set(examples.name[examples.role == "concept"])
    uses_pool = bool(concepts - _list_concepts_with_negatives(examples))
    sets = examples[examples.role.isin(["negatives", "random"] if uses_pool else ["negatives"])]
    role, name, count = sets.loc[sets.examples.idxmin(), ["role", "name", "examples"]]
    phrase = (
        f"the pool of {count:,}" if role == "random" else f"the {count:,} negatives of “{name}”"
    )
    return phrase, int(count)


def iter_score_advice(uncertainty: pd.DataFrame, examples: pd.DataFrame) -> Iterator[str]:
    """Yield, for each row, the counts that would narrow the score's interval to the margin."""
    concepts_with_negatives = _list_concepts_with_negatives(examples)
    for row in uncertainty.to_dict("records"):
        if row["advice"] == "no score":
            yield "No score to refine."
        elif row["advice"] == "no layer encodes the concept":
            yield "No layer encodes the concept, so more examples will not help."
        else:
            # The columns named "pool" count the concept's own negatives if it has them.
            has_negatives = row["concept"] in concepts_with_negatives
            negatives = "negatives of this concept" if has_negatives else "pool examples"
            increases = ", ".join(
                f"{int(row[f'{column}_needed']):,} {label} (now {row[column]:,})"
                for column, label in _COUNT_LABELS.items()
                if row[f"{column}_needed"] > row[column]
            ).format(negatives=negatives)
            advice = row["advice"].replace("pool examples", negatives).capitalize()
            yield f"{advice}: {increases}." if increases else f"{advice}."


def summarize_splits(multi_run: pd.DataFrame) -> list[tuple[str, int, int]]:
    """Return each method, its case count, and the cases in which one large CAV is best."""
    if multi_run.empty:
        return []
    scored = multi_run.dropna(subset="squared_error")
    cases = scored.groupby(get_key_columns(scored, "layer", "concept", "class", "method"))
    best_splits = scored.loc[cases.squared_error.idxmin()]
    by_method = best_splits.groupby("method", sort=False).sets
    return [(str(method), len(sets), int((sets == 1).sum())) for method, sets in by_method]
