"""Simulations that check the calibration of the tests, intervals, forecasts and plans."""

from collections.abc import Iterator
from dataclasses import replace
from functools import cache
from itertools import product
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch import nn

import cavcore
import data
from cavcore.api.model_session import resolve_setups
from cavcore.cav.fit_config import make_fit_config
from cavcore.cav.forecast import forecast_variance
from cavcore.config.study import load_study
from cavcore.datasets.loading import SetLoader
from cavcore.linalg.spaces import ProjectedVectors, Space, build_space
from cavcore.linalg.stack import RowBlock, RowStack
from cavcore.stats.class_gradients import ClassGradients
from cavcore.stats.contrast import Contrast
from cavcore.stats.direction_plan import compute_direction_plan
from cavcore.stats.null_distribution import NullDistribution
from cavcore.stats.score_interval import Uncertainty, estimate_uncertainty
from cavcore.stats.scoring import compute_observed_statistics, compute_welch_p_value
from cavcore.stats.verdicts import compute_permutation_p_value
from cavcore.utils.arrays import Array, compute_nanmean
from harness import format_table

METHODS = ("logistic", "hinge", "dom")
SIGNIFICANCE_LEVEL, PERMUTATION_COUNT, SET_SIZE = 0.05, 99, 50
FALSE_POSITIVE_TRIAL_COUNT, IGNORED_TRIAL_COUNT, COVERAGE_TRIAL_COUNT = 500, 2000, 200
PILOT_COUNT = 40


class SampleSizes(NamedTuple):
    """The sizes of a simulated study. The planner advises on the same names."""

    concept_examples: int
    pool_examples: int
    class_examples: int
    runs: int


def _make_single_class(gradients: ProjectedVectors) -> ClassGradients:
    count = len(gradients.norms)
    return ClassGradients([""], np.array([count]), gradients, [np.arange(count)])


class Population(NamedTuple):
    """All examples of a layer, which each trial samples from. Sets are row indices of `space`."""

    name: str
    space: Space
    pool: Array
    concepts: dict[str, Array]
    gradients: ProjectedVectors

    def make_contrast(self, indices: Array, method: str, seed: int, runs: int = 10) -> Contrast:
        """Return the contrast of the rows at `indices` with the whole pool."""
        fit_config, space = make_fit_config(method, None, None, seed), self.space
        return Contrast(space, indices, self.pool, fit_config, SET_SIZE, runs, space.duplicates)

    def sample_contrast(self, indices: Array, method: str, seed: int = 0) -> Contrast:
        """Return the contrast of `SET_SIZE` of the rows at `indices` with the whole pool."""
        sample = np.random.default_rng([2, seed]).choice(indices, SET_SIZE, replace=False)
        return self.make_contrast(sample, method, seed)

    def simulate_study(
        self, concept: str, method: str, seed: int, sizes: SampleSizes, is_distinct: bool = False
    ) -> Uncertainty:
        """Sample each set and score it. `is_distinct` avoids replacement where a set allows it."""
        rng = np.random.default_rng([1, seed])

        def sample_indices(indices: Array, count: int) -> Array:
            return rng.choice(indices, count, replace=not is_distinct or count > len(indices))

        concept_indices = sample_indices(self.concepts[concept], sizes.concept_examples)
        contrast = self.make_contrast(concept_indices, method, seed, sizes.runs)
        contrast = replace(contrast, pool=sample_indices(self.pool, sizes.pool_examples))
        class_indices = sample_indices(np.arange(len(self.gradients.norms)), sizes.class_examples)
        gradients = ProjectedVectors(*(field[class_indices] for field in self.gradients))
        return estimate_uncertainty(contrast, _make_single_class(gradients))


def _make_population(name: str, layer: data.Layer) -> Population:
    blocks = [RowBlock("pool", layer.pool), *(RowBlock(*item) for item in layer.concepts.items())]
    stack = RowStack(blocks)
    space = build_space(stack, stack.row_count, stack.row_count)
    concepts = {concept: stack.get_block_indices(k) for k, concept in enumerate(layer.concepts, 1)}
    gradients = space.project_vectors(layer.gradients)
    return Population(name, space, stack.get_block_indices(0), concepts, gradients)


@cache
def load_populations(image_directory: Path) -> tuple[Population, Population]:
    """Return a narrow layer of the default study and a wide layer of the image study."""
    adult = _make_population("Adult `layer2`", data.load_adult_layer("layer2"))
    for named_set in resolve_setups(load_study(data.make_adult_config()))[""].sets:
        # The pool is the whole table, so the table's row indices are also those of the space.
        if named_set.role == "observed":
            adult.concepts[named_set.name] = SetLoader(0).open_set(named_set).items.row_indices
    return adult, _make_population("ResNet-50 `layer3`", data.load_resnet_layer(image_directory))


def _pair_with_concepts(
    image_directory: Path, adult_concepts: list[str], image_concepts: list[str]
) -> Iterator[tuple[Population, str]]:
    adult, images = load_populations(image_directory)
    yield from product([adult], adult_concepts)
    yield from product([images], image_concepts)


def _run_permutation_test(population: Population, contrast: Contrast) -> bool:
    classes = _make_single_class(population.gradients)
    observed = compute_observed_statistics(contrast, classes)
    if observed is None:
        return False
    null = NullDistribution.from_contrast(contrast)
    statistics = null.compute_statistics(slice(0, PERMUTATION_COUNT), classes)
    return compute_permutation_p_value(observed[0], statistics[:, 0]) <= SIGNIFICANCE_LEVEL


def _run_t_test(population: Population, contrast: Contrast) -> bool:
    batches = contrast.cavs, NullDistribution.from_contrast(contrast).fit_baseline()
    scores = (cavs.tcav(population.gradients)[:, None] for cavs in batches)
    return compute_welch_p_value(*scores).item() <= SIGNIFICANCE_LEVEL


def benchmark_false_positives(image_directory: Path) -> str:
    """Measure how often `random_p` and the t-test are significant for a set of random examples."""
    rows = []
    for population, method in product(load_populations(image_directory), METHODS):
        outcomes = []
        for seed in range(FALSE_POSITIVE_TRIAL_COUNT):
            contrast = population.sample_contrast(population.pool, method, seed)
            outcomes.append(
                (
                    _run_permutation_test(population, contrast),
                    _run_t_test(population, contrast),
                    _run_t_test(population, replace(contrast, runs=50)),
                )
            )
        permutation_rate, *t_test_rates = (f"{rate:.1%}" for rate in np.mean(outcomes, axis=0))
        rows.append([population.name, method, f"**{permutation_rate}**", *t_test_rates])
    headers = ["layer", "method", "`random_p`", "t-test, 10 runs", "t-test, 50 runs"]
    return format_table(headers, rows)


def benchmark_ignored(_image_directory: Path) -> str:
    """Measure the false positives for a concept that differs only in a neuron with zero weights."""
    torch.manual_seed(0)
    model = nn.Sequential(nn.Identity(), nn.Linear(16, 32), nn.ReLU(), nn.Linear(32, 1))
    model[1].weight.data[:, 0] = 0
    p_values = []
    for _ in range(IGNORED_TRIAL_COUNT):
        concept, pool, class_examples = (torch.randn(count, 16) for count in (200, 1000, 500))
        concept[:, 0] += 4
        config = {"layers": ["0"], "random": pool, "concepts": {"c": concept}}
        live = cavcore.run_study(config, model=model, classes={"k": {"index": 1}}).tables
        classes = {"k": cavcore.Tcav(model, "0", None).gradients(class_examples, 1)}
        stored = cavcore.run_study(config, model={"source": "activations"}, classes=classes).tables
        tables = live["findings"], live["effects"], stored["findings"]
        p_values.append([table.p_value.item() for table in tables])
    rates = np.mean(np.array(p_values) <= SIGNIFICANCE_LEVEL, axis=0)
    row = [f"significant at {SIGNIFICANCE_LEVEL}", *(f"{rate:.1%}" for rate in rates)]
    return format_table(["", "finding", "step", "first-order effect"], [row])


def benchmark_step_coverage(_image_directory: Path) -> str:
    """Measure the coverage of a step's interval in strongly nonlinear networks.

    Each concept example is shifted along one direction, by a uniformly distributed length.
    """
    torch.manual_seed(0)
    classes, lengths, rows = {str(k): {"index": k} for k in range(10)}, (0, 2, 6), []
    for name, activation in (("ReLU", nn.ReLU), ("tanh", nn.Tanh)):
        hidden = nn.Linear(16, 32), activation(), nn.Linear(32, 32), activation()
        model = nn.Sequential(nn.Identity(), *hidden, nn.Linear(32, 10)).requires_grad_(False)
        for linear in model[1::2]:
            linear.weight *= 2
        direction = nn.functional.normalize(torch.randn(16), dim=0)
        population, row = torch.randn(400_000, 16), [name]
        for length in lengths:
            truth = (model(population + length * direction) - model(population)).mean(0).numpy()
            is_covered = []
            for _ in range(COVERAGE_TRIAL_COUNT):
                concept = torch.randn(50, 16) + 2 * length * torch.rand(50, 1) * direction
                sets = {"random": torch.randn(500, 16), "concepts": {"c": concept}}
                results = cavcore.run_study(sets, model=model, layers="0", classes=classes)
                steps = results.tables["effects"]
                is_covered += list((steps.effect_low <= truth) & (truth <= steps.effect_high))
            row.append(f"{np.mean(is_covered):.1%}")
        rows.append(row)
    headers = (f"{length} standard deviations" if length else "no shift" for length in lengths)
    return format_table(["activation function", *headers], rows)


def _measure_score_coverage(population: Population, concept: str, method: str) -> str:
    sizes = SampleSizes(concept_examples=40, pool_examples=300, class_examples=100, runs=20)
    studies = [
        population.simulate_study(concept, method, seed, sizes)
        for seed in range(COVERAGE_TRIAL_COUNT)
    ]
    scores = np.array([study.score.item() for study in studies])
    low, high = np.array([study.compute_interval() for study in studies])[:, :, 0].T
    expected = compute_nanmean(scores)
    coverage = ((low <= expected) & (expected <= high))[~np.isnan(scores)].mean()
    return f"{coverage:.0%} (±{compute_nanmean(high - low) / 2:.2f})"


def benchmark_coverage(image_directory: Path) -> str:
    """Measure the coverage and the mean half-width of a TCAV score's interval."""
    cases = _pair_with_concepts(image_directory, ["male", "married"], ["striped", "dotted"])
    rows = []
    for population, concept in cases:
        cells = (_measure_score_coverage(population, concept, method) for method in METHODS)
        rows.append([population.name, concept, *cells])
    return format_table(["layer", "concept", *METHODS], rows)


def benchmark_forecasts(image_directory: Path) -> str:
    """Divide the mean forecast of 300 fits by the variance of 1,000 raw CAVs."""
    rows, draw_sizes = [], (10, 50, 200)
    for population, concept in _pair_with_concepts(image_directory, ["female"], ["striped"]):
        for method in METHODS:
            contrast = population.sample_contrast(population.concepts[concept], method)
            row = [population.name, method]
            for n_random in draw_sizes:
                cavs = contrast.fit_draws(n_random, 1000, "forecast")
                forecast = forecast_variance(cavs, range(300)).raw.mean()
                row.append(f"{forecast / cavs.variance():.2f}")
            rows.append(row)
    return format_table(["layer", "method", *(f"N = {size}" for size in draw_sizes)], rows)


def _follow_score_plans(population: Population, concept: str, margin: float) -> list[str]:
    pilot_sizes = SampleSizes(concept_examples=20, pool_examples=300, class_examples=50, runs=20)
    pilot_margins, planned_sizes, final_margins = [], [], []
    for seed in range(PILOT_COUNT):
        pilot = population.simulate_study(concept, "logistic", seed, pilot_sizes, True)
        plan = pilot.plan_counts(margin)
        sizes = SampleSizes(*(getattr(plan, f"{n}_needed").item() for n in SampleSizes._fields))
        final = population.simulate_study(concept, "logistic", PILOT_COUNT + seed, sizes, True)
        pilot_margins.append(pilot.margin.item())
        planned_sizes.append(sizes)
        final_margins.append(final.margin.item())
    median_sizes = zip(SampleSizes._fields, np.median(planned_sizes, axis=0), strict=True)
    median, lower, upper = np.quantile(final_margins, [0.5, 0.25, 0.75])
    return [
        f"score ±{margin}",
        f"±{np.median(pilot_margins):.3f}",
        ", ".join(f"{count:,.0f} {name.replace('_', ' ')}" for name, count in median_sizes),
        f"±{median:.3f} ({lower:.3f} to {upper:.3f})",
    ]


def _follow_direction_plan(population: Population, concept: str, cosine: float) -> list[str]:
    contrast = population.sample_contrast(population.concepts[concept], "logistic")
    plan = compute_direction_plan(contrast, cosine)
    batches = (
        contrast.fit_draws(plan.n_random_needed, plan.runs_needed, str(k))
        for k in range(PILOT_COUNT)
    )
    means = np.array([cavs.compute_mean_weights(unit=True) for cavs in batches])
    products = population.space.project_weights(means) @ means.T
    cosines = products / np.sqrt(np.outer(products.diagonal(), products.diagonal()))
    half_count = PILOT_COUNT // 2
    return [
        f"cosine {cosine}",
        f"{plan.cosine_now:.3f}",
        f"N = {plan.n_random_needed:,}, runs = {plan.runs_needed}",
        f"{cosines[:half_count, half_count:].mean():.3f}",
    ]


def benchmark_plans(image_directory: Path) -> str:
    """Measure the precision that results from following the planner's advice."""
    rows = []
    for population, concept in _pair_with_concepts(image_directory, ["under 25"], ["striped"]):
        rows.append([population.name, *_follow_score_plans(population, concept, margin=0.1)])
        rows.append([population.name, *_follow_direction_plan(population, concept, cosine=0.98)])
    return format_table(["layer", "goal", "pilot study", "advice", "after following it"], rows)


def _compute_variances(population: Population, cavs: cavcore.Cavs) -> tuple[float, float]:
    """Return the variance of the unit CAVs and that of their scores."""
    return cavs.variance(unit=True), np.nanvar(cavs.tcav(population.gradients), ddof=1)


def benchmark_optimiser(image_directory: Path) -> str:
    """Measure the share of SGD's variance that remains when the draw is fixed."""
    cases, rows = _pair_with_concepts(image_directory, ["female"], ["striped"]), []
    for (population, concept), n_random in product(cases, (50, 200)):
        sgd, hinge = (
            population.sample_contrast(population.concepts[concept], method)
            for method in ("sgd", "hinge")
        )
        sgd_cavs = sgd.fit_draws(n_random, 200, "optimiser")
        refits = (sgd.fit(np.tile(draw, (20, 1))) for draw in sgd_cavs.negatives[:10])
        row = [population.name, str(n_random)]
        for hinge_variance, sgd_variance, refit_variance in zip(
            _compute_variances(population, hinge.fit(sgd_cavs.negatives)),
            _compute_variances(population, sgd_cavs),
            np.mean([_compute_variances(population, cavs) for cavs in refits], axis=0),
            strict=True,
        ):
            share = refit_variance / sgd_variance
            row += [f"{hinge_variance:.2g}", f"{sgd_variance:.2g}", f"**{share:.0%}**"]
        rows.append(row)
    headers = ["layer", "N"]
    for quantity in ("unit CAV", "score"):
        headers += [f"{quantity} variance, hinge", "sgd", "optimizer's share"]
    return format_table(headers, rows)
