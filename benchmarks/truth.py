"""Compare findings with the true effects, which are known from editing every input."""

import argparse
import multiprocessing
import os
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

import cavcore
import truth_images
import truth_scenarios
import truth_texts
from harness import ROOT, format_table, publish_table
from truth_captum import compute_captum_signs
from truth_scenarios import Scenario

SPLIT_SEEDS = {"development": 0, "test": 1}
CLASS_SIZE, OCCURRENCE_COUNT = 50, 80
MIN_REAL_EFFECT, MAX_ABSENT_EFFECT = 1 / 4, 1 / 40  # in standard deviations of the target
DESIGNS = ("paired", "unpaired", "confounded")
_OVERALL_COLUMNS = [
    *("examples", "real effects found", "without whole-image edits", "wrong sign"),
    *("absent effects called real", "correlation of all", "correlation", "coverage"),
]
_VERDICT_SIGNS = {"raises": 1, "lowers": -1}  # any other verdict, such as "associated", counts as 0


def _sample_sets(scenario: Scenario, seed: int) -> tuple[Any, dict[str, dict[str, Any]]]:
    """Return the pool, and the config's `concepts` for each of `DESIGNS`."""
    rng, labels = np.random.default_rng(seed), scenario.labels
    pool_indices, other_indices = np.split(rng.permutation(len(labels)), [scenario.pool_size])
    # A confounded concept has examples only from the upper half of the classes.
    confounded_indices = other_indices[labels[other_indices] >= (labels.max() + 1) / 2]
    designs: dict[str, dict[str, Any]] = {design: {} for design in DESIGNS}
    for name, edit in scenario.edits.items():
        originals, confounded = (
            scenario.examples[rng.choice(indices, scenario.concept_size, replace=False)]
            for indices in (other_indices, confounded_indices)
        )
        edited, negatives = scenario.make_inputs(edit(originals)), scenario.make_inputs(originals)
        designs["paired"][name] = {"examples": edited, "negatives": negatives, "paired": True}
        designs["unpaired"][name] = edited
        designs["confounded"][name] = scenario.make_inputs(edit(confounded))
    for name, (examples, _) in scenario.occurrences.items():  # these are confounded by nature
        designs["confounded"][name] = scenario.make_inputs(examples[:OCCURRENCE_COUNT])
    return scenario.make_inputs(scenario.examples[pool_indices]), designs


def _run_captum(scenario: Scenario, pool: Any, concepts: dict[str, Any]) -> np.ndarray:
    """Return the signs of Captum's verdicts at the deepest layer, of shape (concepts, classes)."""
    tcav = cavcore.Tcav(
        scenario.model, scenario.layers[-1], pooling=scenario.pooling, preprocess=scenario.tokenizer
    )

    def flatten_rows(values: np.ndarray) -> np.ndarray:
        return values.reshape(len(values), -1)

    gradients = []
    for label in scenario.classes:
        examples = scenario.examples[np.flatnonzero(scenario.labels == label)[:CLASS_SIZE]]
        gradients.append(flatten_rows(tcav.gradients(scenario.make_inputs(examples), label)))
    activations = [flatten_rows(tcav.activations(inputs)) for inputs in concepts.values()]
    return compute_captum_signs(activations, flatten_rows(tcav.activations(pool)), gradients)


def _compute_truth(scenario: Scenario, is_centered: bool) -> pd.DataFrame:
    """Return the true effect and the target's standard deviation, by concept and class."""
    compute_targets = partial(scenario.compute_targets, is_centered=is_centered)
    targets, rows = compute_targets(scenario.examples), []
    changes = {
        name: compute_targets(edit(scenario.examples)) - targets
        for name, edit in scenario.edits.items()
    }
    for name, (examples, counterfactuals) in scenario.occurrences.items():
        changes[name] = compute_targets(examples) - compute_targets(counterfactuals)
    for name, values in changes.items():
        for k, effect, scale in zip(scenario.classes, values.mean(0), targets.std(0), strict=True):
            rows.append({"concept": name, "class": str(k), "truth": effect, "scale": scale})
    return pd.DataFrame(rows).assign(is_global=lambda x: x.concept.isin(scenario.global_edits))


def _evaluate_scenario(scenario: Scenario, seed: int, include_captum: bool) -> pd.DataFrame:
    """Return a row for each method, concept and class, with the true effect and the verdict."""
    truth = _compute_truth(scenario, is_centered=True)
    pool, designs = _sample_sets(scenario, seed)
    config = {
        "model": scenario.model_config or scenario.model,
        "layers": scenario.layers,
        "pooling": scenario.pooling,
        "random": pool,
        "classes": {str(k): {"index": k} for k in scenario.classes},
    }
    frames = []
    for design, concepts in designs.items():
        findings = truth.merge(cavcore.run_study(config, concepts=concepts).tables["findings"])
        signs = findings.verdict.map(_VERDICT_SIGNS).fillna(0)
        frames.append(findings.assign(method=design, sign=signs))
    if include_captum:
        if len(scenario.classes) > 1:  # Captum measures the raw logit
            truth = _compute_truth(scenario, is_centered=False)
        signs = _run_captum(scenario, pool, designs["unpaired"])
        truth = truth[truth.concept.isin(scenario.edits)]
        frames.append(truth.assign(method="captum", sign=signs.ravel()))
    return pd.concat(frames).assign(modality=scenario.modality)


def _summarize_cases(cases: pd.DataFrame) -> dict[str, str]:
    """Return the table cells for one method's `cases`, by column header."""
    effect_size, true_sign = cases.truth.abs() / cases.scale, np.sign(cases.truth)
    is_real, is_absent = effect_size >= MIN_REAL_EFFECT, effect_size < MAX_ABSENT_EFFECT
    is_found, is_local = cases.sign == true_sign, ~cases.is_global
    cells = {
        "real / absent effects": f"{is_real.sum()} / {is_absent.sum()}",
        "real effects found": f"{is_found[is_real].mean():.1%}",
        "without whole-image edits": f"{is_found[is_real & is_local].mean():.1%}",
        "wrong sign": f"{(cases.sign == -true_sign)[is_real].mean():.1%}",
        "absent effects called real": f"{(cases.sign != 0)[is_absent].mean():.1%}",
    }
    pairs = cases[cases.evidence.isin(["paired", "transplanted"])]
    if cases.effect.notna().any():  # Captum estimates no effects
        cells["with pairs"] = f"{len(pairs) / len(cases):.0%}"
        cells["correlation of all"] = _format_correlation(cases)
    if pairs.empty:
        return cells
    # The interval of an edit that changes nothing has zero width, up to rounding.
    tolerance = 1e-5 * pairs.scale
    is_covered = pairs.truth.between(pairs.effect_low - tolerance, pairs.effect_high + tolerance)
    return cells | {
        "correlation": _format_correlation(pairs),
        "coverage": f"{is_covered.mean():.1%}",
    }


def _format_correlation(cases: pd.DataFrame) -> str:
    return f"{(cases.effect / cases.scale).corr(cases.truth / cases.scale):.3f}"


def tabulate_cases(cases: pd.DataFrame) -> dict[str, str]:
    """Return the overall table and the table for each kind of model, by their names in the docs."""
    is_table = cases.modality == "table"
    groups = {
        "paired": cases[cases.method == "paired"],
        "unpaired images and texts": cases[(cases.method == "unpaired") & ~is_table],
        "confounded images and texts": cases[(cases.method == "confounded") & ~is_table],
        "unpaired or confounded tables": cases[cases.method.isin(DESIGNS[1:]) & is_table],
        "Captum with the t-test, unpaired": cases[cases.method == "captum"],
    }
    overall = pd.DataFrame(
        {"examples": name, **_summarize_cases(rows)} for name, rows in groups.items() if len(rows)
    )
    by_model = pd.DataFrame(
        {
            "model": modality,
            "examples": method.replace("captum", "Captum"),
            **_summarize_cases(rows),
        }
        for (modality, method), rows in cases.groupby(["modality", "method"], sort=False)
    )
    frames = {"truth": overall.filter(_OVERALL_COLUMNS), "truth_by_model": by_model}
    return {
        name: format_table(list(frame), frame.fillna("").to_numpy().tolist())
        for name, frame in frames.items()
    }


def _evaluate_scenarios(make_scenarios: partial, seed: int, include_captum: bool) -> pd.DataFrame:
    return pd.concat(_evaluate_scenario(x, seed, include_captum) for x in make_scenarios())


def main() -> None:
    """Evaluate one split, and write its cases to results/truth_<split>.csv."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("reviews", type=Path, help="a CSV file of IMDB reviews: text, label")
    parser.add_argument("photos", type=Path, help="a directory with a photo of each ImageNet class")
    parser.add_argument(
        "split", choices=SPLIT_SEEDS, help="test also runs Captum, and updates the docs"
    )
    arguments = parser.parse_args()
    seed, is_test = SPLIT_SEEDS[arguments.split], arguments.split == "test"
    groups = [
        partial(truth_texts.make_pretrained_scenarios, seed, arguments.reviews),
        partial(truth_images.make_photo_scenarios, seed, arguments.photos),
        partial(truth_texts.make_trigger_scenarios, seed, arguments.reviews),
        partial(truth_images.make_digit_scenarios, seed),
        partial(truth_scenarios.make_table_scenarios, seed),
    ]
    os.environ["OMP_NUM_THREADS"] = "1"  # small models scale better over processes
    with ProcessPoolExecutor(mp_context=multiprocessing.get_context("spawn")) as executor:
        evaluate = partial(_evaluate_scenarios, seed=seed, include_captum=is_test)
        cases = pd.concat(executor.map(evaluate, groups), ignore_index=True)
    (ROOT / "results").mkdir(exist_ok=True)
    cases.to_csv(ROOT / "results" / f"truth_{arguments.split}.csv", index=False)
    for name, content in tabulate_cases(cases).items():
        publish_table(name if is_test else f"{name} of the development split", content)


if __name__ == "__main__":
    main()
