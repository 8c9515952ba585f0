"""Compare findings on CEBaB's ordinary reviews with the effects that its human rewrites show.

CEBaB: E. D. Abraham et al., "CEBaB: Estimating the Causal Effects of Real-World Concepts on NLP
Model Behavior", NeurIPS 2022, under CC BY 4.0. docs/adjusting.md describes the two files.
"""

import argparse
from pathlib import Path
from typing import Any

import pandas as pd
import torch
import transformers

import cavcore
from harness import format_table, publish_table

ASPECTS = ("food", "service", "ambiance", "noise")
MODEL_NAME = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
LAYERS = [f"distilbert.transformer.layer.{index}" for index in (2, 4)]
_NORMAL_QUANTILE = 1.96


@torch.no_grad()
def compute_log_odds(texts: pd.Series) -> pd.Series:
    """Return the log-odds of a positive review, without using cavcore."""
    classifier = transformers.pipeline("text-classification", MODEL_NAME, device="cpu")
    outputs = classifier(texts.tolist(), top_k=None, function_to_apply="none")
    logits = pd.DataFrame([{row["label"]: row["score"] for row in rows} for rows in outputs])
    return (logits.POSITIVE - logits.NEGATIVE).set_axis(texts.index)


def compute_true_effects(file: Path) -> pd.DataFrame:
    """Return each aspect's mean change from a family's negative text to its positive one."""
    table = pd.read_csv(file, dtype={"family": str})
    table["log_odds"] = compute_log_odds(table.text)
    changes = {}
    for aspect in ASPECTS:
        versions = table[table.is_original | (table.edit_type == aspect)]
        means = versions.pivot_table("log_odds", "family", aspect)
        changes[aspect] = means.Positive - means.Negative
    return pd.DataFrame(changes).agg(["mean", "sem"]).T


def estimate_findings(file: Path, is_adjusted: bool) -> pd.DataFrame:
    """Return the finding of each aspect, positive against negative, from `file` alone."""
    reviews = {"path": str(file), "column": "text"}
    concepts: dict[str, dict[str, Any]] = {}
    for aspect in ASPECTS:
        negatives = reviews | {"where": {aspect: "Negative"}}
        concepts[aspect] = reviews | {"where": {aspect: "Positive"}, "negatives": negatives}
        if is_adjusted:
            concepts[aspect]["adjust_for"] = [other for other in ASPECTS if other != aspect]
    results = cavcore.run_study(
        model={"source": "huggingface", "name": MODEL_NAME},
        layers=LAYERS,
        random=reviews | {"limit": 300},
        concepts=concepts,
        classes={"positive": {"label": "POSITIVE"}},
    )
    return results.tables["findings"].set_index("concept").loc[list(ASPECTS)]


def _make_row(name: str, findings: pd.DataFrame, column: str, truth: pd.Series) -> list[str]:
    values = findings[[column, f"{column}_low", f"{column}_high"]].to_numpy()
    cells = [f"{value:.1f} ({low:.1f} to {high:.1f})" for value, low, high in values]
    return [name, *cells, f"{(findings[column] - truth).abs().mean():.2f}"]


def main() -> None:
    """Measure the true effects and the findings, and publish the table."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory", type=Path, help="has observational.csv and counterfactual.csv")
    directory = parser.parse_args().directory
    truth = compute_true_effects(directory / "counterfactual.csv")
    adjusted = estimate_findings(directory / "observational.csv", is_adjusted=True)
    plain = estimate_findings(directory / "observational.csv", is_adjusted=False)
    print(adjusted[["examples", "overlap_share", "robustness_value"]])
    true_cells = [
        f"{mean:.1f} ± {_NORMAL_QUANTILE * error:.1f}" for mean, error in truth.to_numpy()
    ]
    methods = (plain.evidence + ", " + plain.operation).str.removesuffix(", ")
    rows = [
        ["the truth, from human rewrites", *true_cells, ""],
        _make_row("`gap`", adjusted, "gap", truth["mean"]),
        _make_row("`effect` with `adjust_for`", adjusted, "effect", truth["mean"]),
        _make_row("`effect` without it", plain, "effect", truth["mean"]),
        ["its `evidence` and `operation`", *methods, ""],
    ]
    publish_table("cebab", format_table(["", *ASPECTS, "mean error"], rows))


if __name__ == "__main__":
    main()
