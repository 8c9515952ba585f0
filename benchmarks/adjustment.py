"""Measure the coverage and the false positives of adjusted findings on simulated tables.

Each table is one study. Its model returns columns of the table, so every class is an independent
draw of the noise. Half of the classes have no effect of the concept.
"""

import argparse
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np
import pandas as pd
import torch
from scipy.special import expit

import cavcore
from harness import format_table, publish_table

CLASS_COUNT, EFFECT = 20, 0.5
_OUTPUT_COLUMNS = [f"output{k}" for k in range(CLASS_COUNT)]
_IS_REAL = np.arange(CLASS_COUNT) % 2 == 1


class Population(NamedTuple):
    """The covariates, the concept's flags, and the outputs (rows, classes) without the concept."""

    covariates: pd.DataFrame
    has_concept: np.ndarray
    outputs: np.ndarray
    effects: np.ndarray | float = EFFECT  # of each row; the mean of their distribution is EFFECT
    groups: np.ndarray | None = None


def _add_noise(rng: np.random.Generator, means: np.ndarray) -> np.ndarray:
    return means[:, None] + rng.standard_normal((len(means), CLASS_COUNT))


def _draw_flags(rng: np.random.Generator, logits: np.ndarray) -> np.ndarray:
    return rng.random(len(logits)) < expit(logits)


def draw_categories(rng: np.random.Generator, row_count: int = 600) -> Population:
    """Draw three categorical confounders that interact. One category is the empty cell."""
    codes = rng.integers(3, size=(row_count, 3))
    score = (codes - 1) @ [1, 0.7, 0.5] + (codes[:, 0] == codes[:, 1]) - 1 / 3
    frame = pd.DataFrame(np.array(["low", "", "high"])[codes], columns=["a", "b", "c"])
    return Population(frame, _draw_flags(rng, 0.7 * score), _add_noise(rng, 2 * score))


def draw_numbers(rng: np.random.Generator, row_count: int = 600, offset: float = 0) -> Population:
    """Draw three continuous confounders, which act through a product, a step and a curve."""
    a, b, c = values = rng.standard_normal((3, row_count))
    score = 0.5 * a * b + (b > 0.5) + np.abs(c) + 0.5 * a - 1.1
    frame = pd.DataFrame(values.T, columns=["a", "b", "c"])
    return Population(frame, _draw_flags(rng, score + offset), _add_noise(rng, 2 * score))


def draw_long_tails(rng: np.random.Generator) -> Population:
    """Draw a log-normal confounder with empty cells, log-normal noise, and a rare concept."""
    logarithms, is_missing = rng.standard_normal(600), rng.random(600) < 0.15
    score = np.where(is_missing, 1, logarithms)
    frame = pd.DataFrame({"income": np.where(is_missing, np.nan, np.exp(2 * logarithms))})
    outputs = score[:, None] + rng.lognormal(size=(600, CLASS_COUNT)) / 2
    return Population(frame, _draw_flags(rng, 0.8 * score - 2.3), outputs)


def draw_many_categories(rng: np.random.Generator) -> Population:
    """Draw one confounder with 80 categories of unequal frequency."""
    sites = (80 * rng.random(800) ** 2).astype(int)
    score = rng.standard_normal(80)[sites]
    frame = pd.DataFrame({"site": [f"site {site}" for site in sites]})
    return Population(frame, _draw_flags(rng, score), _add_noise(rng, 2 * score))


def draw_poor_overlap(rng: np.random.Generator) -> Population:
    """Draw two confounders that almost determine the concept."""
    values = rng.standard_normal((800, 2))
    score = values.sum(axis=1)
    frame = pd.DataFrame(values, columns=["a", "b"])
    return Population(frame, _draw_flags(rng, 2.5 * score), _add_noise(rng, 3 * np.tanh(score)))


def draw_varying_effects(rng: np.random.Generator) -> Population:
    """Draw an effect that differs between two categories by four times its mean."""
    signs = rng.choice([-1, 1], 600)
    flags, outputs = _draw_flags(rng, signs - 0.7), _add_noise(rng, 2.0 * signs)
    return Population(pd.DataFrame({"a": signs}), flags, outputs, EFFECT * (1 + 2 * signs))


def draw_groups(rng: np.random.Generator, is_concept_shared: bool) -> Population:
    """Draw 50 patients with unequal numbers of rows, which share an age and most of their noise."""
    groups = np.arange(50).repeat(rng.geometric(1 / 12, 50))
    ages = rng.standard_normal(50)
    flags = _draw_flags(rng, ages)[groups] if is_concept_shared else _draw_flags(rng, ages[groups])
    noise = 0.5 * rng.standard_normal((len(groups), CLASS_COUNT))
    outputs = _add_noise(rng, 2 * ages)[groups] + noise
    return Population(pd.DataFrame({"age": ages[groups]}), flags, outputs, groups=groups)


def draw_duplicates(rng: np.random.Generator) -> Population:
    """Repeat each of 200 rows about four times, without declaring groups."""
    covariates, flags, outputs, *_ = draw_numbers(rng, 200)
    rows = np.arange(200).repeat(rng.geometric(1 / 4, 200))
    return Population(covariates.iloc[rows], flags[rows], outputs[rows])


def draw_many_columns(rng: np.random.Generator) -> Population:
    """Draw 30 binary confounders, each of them weak."""
    flags = rng.integers(2, size=(600, 30))
    score = (flags - 0.5).sum(axis=1) / 3
    frame = pd.DataFrame(flags).add_prefix("flag")
    return Population(frame, _draw_flags(rng, score), _add_noise(rng, 2 * score))


def draw_networks(rng: np.random.Generator) -> Population:
    """Draw outputs without noise: they and the concept's logit are ReLU networks of 6 columns."""
    values = rng.standard_normal((1500, 6))
    hidden = np.maximum(values @ rng.standard_normal((6, 16)) + rng.standard_normal(16), 0)
    scores = hidden @ rng.standard_normal((16, 1 + CLASS_COUNT))
    scores = (scores - scores.mean(axis=0)) / scores.std(axis=0)
    frame = pd.DataFrame(values).add_prefix("column")
    return Population(frame, _draw_flags(rng, scores[:, 0]), scores[:, :1] + scores[:, 1:])


SCENARIOS: dict[str, Callable[[np.random.Generator], Population]] = {
    "3 categorical columns, with empty cells": draw_categories,
    "the same, with 80 rows": partial(draw_categories, row_count=80),
    "3 continuous columns, nonlinear": draw_numbers,
    "the same, 20,000 rows, a rare concept": partial(draw_numbers, row_count=20_000, offset=-4),
    "long tails, a rare concept": draw_long_tails,
    "no noise, a network of 6 columns": draw_networks,
    "80 categories": draw_many_categories,
    "30 binary columns": draw_many_columns,
    "poor overlap": draw_poor_overlap,
    "an effect that varies": draw_varying_effects,
    "50 groups, the concept varies within each": partial(draw_groups, is_concept_shared=False),
    "50 groups, the concept is shared by each": partial(draw_groups, is_concept_shared=True),
    "undeclared duplicates": draw_duplicates,
}


def run_population(population: Population) -> pd.DataFrame:
    """Return the findings of a study of `population`, with the true effect of each."""
    covariates, has_concept, outputs, effects, groups = population
    outputs = outputs + np.outer(effects * has_concept, _IS_REAL)
    table = covariates.assign(
        concept=has_concept, **dict(zip(_OUTPUT_COLUMNS, outputs.T, strict=True))
    )
    concept = {"where": {"concept": True}, "adjust_for": list(covariates), "group_by": groups}
    model = torch.nn.Sequential(torch.nn.Identity(), torch.nn.Identity())
    results = cavcore.run_study(
        model={"module": model, "columns": _OUTPUT_COLUMNS, "task": "regression"},
        layers=["0"],
        random=table,
        concepts={"concept": concept},
        classes={name: {"index": k} for k, name in enumerate(_OUTPUT_COLUMNS)},
    )
    findings = results.tables["findings"].set_index("class").loc[_OUTPUT_COLUMNS]
    return findings.assign(truth=EFFECT * _IS_REAL)


def summarize_findings(findings: pd.DataFrame) -> dict[str, str]:
    """Return the cells of one scenario's row. Tests are not corrected for multiplicity."""
    is_real, is_significant = findings.truth > 0, findings.p_value <= 0.05
    shares = {
        "coverage": findings.truth.between(findings.effect_low, findings.effect_high),
        "absent effects called real": findings.verdict[~is_real].isin(["raises", "lowers"]),
        "absent effects with p ≤ 0.05": is_significant[~is_real],
        "real effects found": findings.verdict[is_real] == "raises",
        "wrong sign": findings.verdict[is_real] == "lowers",
    }
    errors = {"error of the gap": findings.gap, "error of the effect": findings.effect}
    cells = {
        name: f"{(column - findings.truth).abs().mean():.2f}" for name, column in errors.items()
    }
    return cells | {name: f"{flags.mean():.1%}" for name, flags in shares.items()}


def main() -> None:
    """Run every scenario, and publish the table."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tables", type=int, default=50, help="per scenario")
    parser.add_argument("--seed", type=int, default=1, help="the constants were chosen with 0")
    arguments = parser.parse_args()
    rows = []
    for index, (name, draw_population) in enumerate(SCENARIOS.items()):
        rng = np.random.default_rng([arguments.seed, index])
        findings = [run_population(draw_population(rng)) for _ in range(arguments.tables)]
        rows.append({"table": name} | summarize_findings(pd.concat(findings, ignore_index=True)))
        print(*rows[-1].values(), sep=" | ", flush=True)
    publish_table("adjustment", format_table(list(rows[0]), [list(row.values()) for row in rows]))


if __name__ == "__main__":
    main()
