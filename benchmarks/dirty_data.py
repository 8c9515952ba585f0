"""Error rates of the verdicts on grouped, duplicated, skewed and scarce data, and their power.

The model's log-odds is a given function of its input, so the true effect is known.
"""

from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from multiprocessing import get_context
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import torch
from numpy.typing import ArrayLike
from scipy import stats
from threadpoolctl import threadpool_limits

import cavcore
from cavcore.utils.arrays import Array
from cavcore.utils.system import get_usable_core_count
from harness import Config, format_table

TRIAL_COUNT, WIDTH, SIGNIFICANCE_LEVEL = 1000, 6, 0.05
Function = Callable[[torch.Tensor], torch.Tensor]
Rng = np.random.Generator


class FunctionModel(torch.nn.Module):
    """A model whose single logit is `function` of the input, after an identity layer."""

    def __init__(self, function: Function) -> None:
        super().__init__()
        self.layer, self.function = torch.nn.Identity(), function

    def forward(self, inputs: torch.Tensor) -> torch.Tensor:
        """Return the logits, of shape (examples, 1)."""
        return self.function(self.layer(inputs))[:, None]


class Trial(NamedTuple):
    """One simulated study of one concept."""

    function: Function
    pool: Array | pd.DataFrame
    concept: Array | Config

    def run_study(self) -> cavcore.Results:
        """Run the study in this process."""
        model: Config = {"module": FunctionModel(self.function)}
        if isinstance(self.pool, pd.DataFrame):
            model["columns"] = list(self.pool)
        config = {"random": self.pool, "concepts": {"c": self.concept}, "layers": "layer"}
        return cavcore.run_study(config, model=model, classes={"y": {"index": 1}})


TrialFactory = Callable[[Rng], Trial]


def draw_rows(rng: Rng, count: int) -> Array:
    """Return standard normal rows. Column 1 is 0; it is the mark in which pairs differ."""
    return rng.standard_normal((count, WIDTH), np.float32) * (np.arange(WIDTH) != 1)


def draw_duplicates(rng: Rng, group_sizes: Sequence[int], noise: float = 0.0) -> Array:
    """Return groups of rows that are equal up to noise with the standard deviation `noise`."""
    rows = draw_rows(rng, len(group_sizes)).repeat(group_sizes, axis=0)
    return rows + np.float32(noise) * draw_rows(rng, len(rows))


def draw_groups(rng: Rng) -> Config:
    """Return 20 groups of 10 rows that share half of two columns' variance but form no clusters."""
    rows = draw_rows(rng, 200)
    rows[:, [0, 2]] = (rows + draw_duplicates(rng, [10] * 20))[:, [0, 2]] / 2**0.5
    return {"examples": rows, "group_by": np.arange(200) // 10}


def add_mark(rows: Array) -> Array:
    """Return `rows` with 1 added to column 1."""
    return rows + (np.arange(WIDTH) == 1)


def make_pairs(negatives: Array, **options: Any) -> Config:
    """Return a paired concept whose examples are `negatives` with the mark."""
    return {"examples": add_mark(negatives), "negatives": negatives, "paired": True, **options}


def get_first_column(x: torch.Tensor) -> torch.Tensor:
    """Return column 0, on which the mark has no effect."""
    return x[:, 0]


def compute_lognormal(x: torch.Tensor) -> torch.Tensor:
    """Return a lognormal function of column 0, on which the mark has no effect."""
    return (1.5 * x[:, 0]).exp()


def add_varying_effect(x: torch.Tensor, mean: float = 0.0) -> torch.Tensor:
    """Return column 0 plus a normally distributed effect of the mark."""
    return x[:, 0] + x[:, 1] * (x[:, 2] + mean)


def add_lognormal_effect(x: torch.Tensor) -> torch.Tensor:
    """Return column 0 plus a lognormal effect of the mark, with mean 0."""
    return x[:, 0] + x[:, 1] * ((1.5 * x[:, 2]).exp() - np.exp(1.125))


def add_rare_effect(x: torch.Tensor, size: float = 20, fraction: float = 0.005) -> torch.Tensor:
    """Return column 0 plus an effect of `size` on a `fraction` of the marked rows."""
    return x[:, 0] + size * x[:, 1] * (x[:, 2] > stats.norm.isf(fraction))


def add_cancelling_effect(x: torch.Tensor) -> torch.Tensor:
    """Return 3 times column 0 plus an effect of the mark of ±0.3."""
    return 3 * x[:, 0] + 0.3 * x[:, 1] * x[:, 2].sign()


def configure_concept(
    draw_concept: Callable[[Rng], Array | Config], function: Function = get_first_column
) -> TrialFactory:
    """Return a scenario with the given concept and a pool of 1,000 independent rows."""
    return lambda rng: Trial(function, draw_rows(rng, 1000), draw_concept(rng))


def configure_pairs(function: Function, count: int) -> TrialFactory:
    """Return a scenario with `count` independent pairs."""
    return configure_concept(lambda rng: make_pairs(draw_rows(rng, count)), function)


def configure_pool(draw_pool: Callable[[Rng], Array]) -> TrialFactory:
    """Return a scenario with the given pool and a concept of 200 independent rows."""
    return lambda rng: Trial(get_first_column, draw_pool(rng), draw_rows(rng, 200))


def configure_edit(function: Function, pool_size: int = 5000, outlier: float = 0.0) -> TrialFactory:
    """Return a scenario with an `edit` concept. `outlier` is added to one cell of the pool."""

    def make_trial(rng: Rng) -> Trial:
        pool = draw_rows(rng, pool_size)
        pool[0, 0] += outlier
        return Trial(function, pool, {"edit": add_mark})

    return make_trial


def configure_range(
    match_count: int, function: Function | None = None, row_count: int = 1000
) -> TrialFactory:
    """Return a scenario with a `where` concept. The default `function` has a mean effect of 0."""

    def make_trial(rng: Rng) -> Trial:
        frame = pd.DataFrame(draw_rows(rng, row_count), columns=list("abcdef"), dtype=float)
        frame.loc[: match_count - 1, "b"] = rng.uniform(1, 5, match_count)
        model_function = function or (lambda x: x[:, 0] + (x[:, 1] > 0.5) * (x[:, 1] - 3))
        return Trial(model_function, frame, {"where": {"b": {"min": 1}}})

    return make_trial


def make_grouped_pairs_trial(rng: Rng) -> Trial:
    """Return a trial of pairs in declared groups."""
    groups = draw_groups(rng)
    pairs = make_pairs(groups["examples"], group_by=groups["group_by"])
    return Trial(add_varying_effect, draw_rows(rng, 1000), pairs)


NULL_SCENARIOS = {
    "independent examples": configure_concept(lambda rng: draw_rows(rng, 200)),
    "5 examples": configure_concept(lambda rng: draw_rows(rng, 5)),
    "10 near-duplicates of each of 20": configure_concept(
        lambda rng: draw_duplicates(rng, [10] * 20, 0.02)
    ),
    "the same, with five times the noise": configure_concept(
        lambda rng: draw_duplicates(rng, [10] * 20, 0.1)
    ),
    "1 to 19 near-duplicates of each of 19": configure_concept(
        lambda rng: draw_duplicates(rng, range(1, 20), 0.02)
    ),
    "pairs of such near-duplicates": configure_concept(
        lambda rng: make_pairs(draw_duplicates(rng, [10] * 20, 0.02)), add_varying_effect
    ),
    "20 groups, with `group_by`": configure_concept(draw_groups),
    "pairs in such groups": make_grouped_pairs_trial,
    "a pool of near-duplicates": configure_pool(lambda rng: draw_duplicates(rng, [20] * 50, 0.02)),
    "a pool with 5 rows 80 times each": configure_pool(
        lambda rng: draw_duplicates(rng, [1] * 400 + [80] * 5)
    ),
    "a pool resampled from 100 rows": configure_pool(
        lambda rng: rng.choice(draw_rows(rng, 100), 1000)
    ),
    "each row of both sets twice": lambda rng: Trial(
        get_first_column, draw_duplicates(rng, [2] * 500), draw_duplicates(rng, [2] * 100)
    ),
    "a `where` range that 4 rows match": configure_range(4),
    "a `where` range that 20 rows match": configure_range(20),
    "a lognormal output, 20 examples": configure_concept(
        lambda rng: draw_rows(rng, 20), compute_lognormal
    ),
    "a lognormal output, 200 examples": configure_concept(
        lambda rng: draw_rows(rng, 200), compute_lognormal
    ),
    "lognormal changes, 20 pairs": configure_pairs(add_lognormal_effect, 20),
    "lognormal changes, 200 pairs": configure_pairs(add_lognormal_effect, 200),
    "*lognormal changes, 10 pairs*": configure_pairs(add_lognormal_effect, 10),
    "*20 groups, without `group_by`*": configure_concept(lambda rng: draw_groups(rng)["examples"]),
}
NEGLIGIBILITY_SCENARIOS = {
    "+20 on 0.5% of the examples, by `edit`": configure_edit(add_rare_effect),
    "the same, by `where`": configure_range(500, add_rare_effect, 5000),
    "the same, with only 200 pairs": configure_pairs(add_rare_effect, 200),
    "the same, with only 700 pairs": configure_pairs(add_rare_effect, 700),
    "*+100 on 0.1% of the examples, by `edit`*": configure_edit(
        partial(add_rare_effect, size=100, fraction=0.001)
    ),
    "±0.3 on every example": configure_edit(add_cancelling_effect),
    "+3, and one cell of the pool is 9999": configure_edit(
        lambda x: x[:, 0] + 3 * x[:, 1], 1000, 9999
    ),
    "a column that is not read, 60 pairs": configure_pairs(get_first_column, 60),
    "+0.01 on every example, by `edit`": configure_edit(lambda x: x[:, 0] + 0.01 * x[:, 1]),
}


def configure_shift(count: int, is_discrete: bool = False) -> TrialFactory:
    """Return a scenario with an effect of 2.5 standard errors, where lost power shows most."""
    shift = 2.5 * np.sqrt(1 / count + 1 / 1000) * (np.arange(WIDTH) == 0)

    def make_trial(rng: Rng) -> Trial:
        sets = draw_rows(rng, 1000), draw_rows(rng, count) + shift
        return Trial(get_first_column, *(np.sign(rows) if is_discrete else rows for rows in sets))

    return make_trial


POWER_SCENARIOS = {f"{count} examples": configure_shift(count) for count in (10, 20, 200)}
POWER_SCENARIOS |= {"200 examples of binary columns": configure_shift(200, is_discrete=True)}
POWER_SCENARIOS |= {
    f"{count} pairs": configure_pairs(partial(add_varying_effect, mean=2.5 / count**0.5), count)
    for count in (10, 20, 200)
}
# A scenario's index in this dict is part of its seed, so add new scenarios at the end.
SCENARIOS = NULL_SCENARIOS | NEGLIGIBILITY_SCENARIOS | POWER_SCENARIOS


def run_trial(name: str, seed: int) -> dict[str, Any]:
    """Return the verdict and the p-values of one trial of the scenario `name`."""
    trial = SCENARIOS[name](np.random.default_rng([seed, list(SCENARIOS).index(name)]))
    tables = trial.run_study().tables
    outcome = {"verdict": tables["findings"].verdict.item()}
    if name in POWER_SCENARIOS:
        is_paired = isinstance(trial.concept, dict)
        sides = (
            (trial.concept["examples"], trial.concept["negatives"])
            if is_paired
            else (trial.concept, trial.pool)
        )
        test = stats.ttest_rel if is_paired else partial(stats.ttest_ind, equal_var=False)
        outcome["t_test_p"] = test(*(trial.function(torch.tensor(rows)) for rows in sides)).pvalue
    return outcome | {"step_p": tables["effects"].p_value.item()}


def use_one_thread() -> None:
    """Limit a worker process to one thread."""
    cavcore.set_threads(1)
    threadpool_limits(1)


def run_trials(
    run_seed: Callable[[int], dict[str, Any]], executor: ProcessPoolExecutor
) -> pd.DataFrame:
    """Return a row with the result of `run_seed` for each of `TRIAL_COUNT` seeds."""
    return pd.DataFrame(executor.map(run_seed, range(TRIAL_COUNT), chunksize=10))


def open_executor() -> ProcessPoolExecutor:
    """Return a pool with one single-threaded process for each core."""
    return ProcessPoolExecutor(get_usable_core_count(), get_context("spawn"), use_one_thread)


def format_rate(flags: ArrayLike) -> str:
    """Return the percentage of `flags` that are true."""
    return f"{np.mean(flags):.1%}"


def tabulate_trials(
    names: Iterable[str], headers: list[str], summarize: Callable[[pd.DataFrame], list[pd.Series]]
) -> str:
    """Return a row for each scenario, with the rate of each boolean series from `summarize`."""
    rows = []
    with open_executor() as executor:
        for name in names:
            outcomes = run_trials(partial(run_trial, name), executor)
            rows.append([name, *map(format_rate, summarize(outcomes))])
    return format_table(headers, rows)


def benchmark_false_alarms(_image_directory: Path) -> str:
    """Measure the false positive rates of findings and steps."""
    return tabulate_trials(
        NULL_SCENARIOS,
        ["data", "finding", "step"],
        lambda outcomes: [
            outcomes.verdict.isin(["raises", "lowers", "associated"]),
            outcomes.step_p <= SIGNIFICANCE_LEVEL,
        ],
    )


def benchmark_clearings(_image_directory: Path) -> str:
    """Measure the verdicts for effects that are rare, cancel out or are negligible."""
    verdicts = ["negligible", "mixed", "unclear", "raises"]
    return tabulate_trials(
        NEGLIGIBILITY_SCENARIOS,
        ["true effect", *(f"`{verdict}`" for verdict in verdicts)],
        lambda outcomes: [outcomes.verdict == verdict for verdict in verdicts],
    )


def benchmark_power(_image_directory: Path) -> str:
    """Measure the power of findings and of a plain t-test on independent examples."""
    return tabulate_trials(
        POWER_SCENARIOS,
        ["data", "cavcore", "plain t-test"],
        lambda outcomes: [
            outcomes.verdict.isin(["raises", "associated"]),
            outcomes.t_test_p <= SIGNIFICANCE_LEVEL,
        ],
    )


# The sizes of the groups of near-duplicates in the concept, the pool and the class.
SCORE_GROUP_SIZES = {
    "independent examples": ([1] * 200, [1] * 1000, [1] * 100),
    "the concept has near-duplicates": ([10] * 20, [1] * 1000, [1] * 100),
    "the pool has near-duplicates": ([1] * 200, [25] * 40, [1] * 100),
    "the class has near-duplicates": ([1] * 200, [1] * 1000, [5] * 20),
}


def run_score_trial(name: str, seed: int) -> dict[str, Any]:
    """Return the score of a real concept with its interval, and the p-values of an absent one."""
    rng = np.random.default_rng(seed)
    concept, pool, gradients = (
        draw_duplicates(rng, sizes, 0.02) for sizes in SCORE_GROUP_SIZES[name]
    )
    direction = np.arange(WIDTH) == 0
    absent = cavcore.significance(concept, pool, gradients + direction, "dom", seed=seed)
    real = cavcore.significance(
        concept + direction, pool, gradients + direction, "dom", permutations=1
    )
    scores = {"tcav": real.tcav, "low": real.tcav_low, "high": real.tcav_high}
    return scores | {"p_value": absent.p_value, "random_p": absent.random_p}


def benchmark_grouped_scores(_image_directory: Path) -> str:
    """Measure the false positives and the coverage of `significance` with near-duplicates."""
    rows = []
    with open_executor() as executor:
        for name in SCORE_GROUP_SIZES:
            outcomes = run_trials(partial(run_score_trial, name), executor)
            is_covered = (outcomes.low <= outcomes.tcav.mean()) & (
                outcomes.tcav.mean() <= outcomes.high
            )
            flags = (
                outcomes.p_value <= SIGNIFICANCE_LEVEL,
                outcomes.random_p <= SIGNIFICANCE_LEVEL,
                is_covered,
            )
            rows.append([name, *map(format_rate, flags)])
    return format_table(
        [
            "data",
            "false positives, `p_value`",
            "false positives, `random_p`",
            "coverage of the score",
        ],
        rows,
    )


@torch.no_grad()
def embed_crops(image_directory: Path, min_area: float) -> Array:
    """Return ResNet-18's mean `layer3` for 10 random crops of each of 300 photos."""
    # Imported here, so that the worker processes of the other benchmarks start without them.
    import timm
    from PIL import Image
    from torchvision import transforms

    torch.manual_seed(0)
    model = timm.create_model("resnet18.a1_in1k", True, features_only=True, out_indices=[3]).eval()
    steps = transforms.RandomResizedCrop(128, (min_area, 1)), transforms.RandomHorizontalFlip()
    normalize = transforms.Normalize(*(model.pretrained_cfg[key] for key in ("mean", "std")))
    crop = transforms.Compose([*steps, transforms.ToTensor(), normalize])
    photos = (
        Image.open(file).convert("RGB")
        for file in sorted(image_directory.glob("random/*"))[::3][:300]
    )
    batches = (torch.stack([crop(photo) for _ in range(10)]) for photo in photos)
    return np.array([model(batch)[0].mean((2, 3)).numpy() for batch in batches])


def benchmark_crops(image_directory: Path) -> str:
    """Measure the false positives for 10 crops of each of 20 photos, with a random linear model."""
    rows = []
    for min_area in (0.7, 0.3):
        features, outcomes = embed_crops(image_directory, min_area), []
        for seed in range(TRIAL_COUNT):
            rng = np.random.default_rng(seed)
            concept_indices, pool_indices = np.split(rng.permutation(len(features)), [20])
            concept, pool = np.concatenate(features[concept_indices]), features[pool_indices, 0]
            weights = rng.standard_normal(features.shape[-1], np.float32)
            trial = Trial(partial(torch.matmul, other=torch.tensor(weights)), pool, concept)
            t_test = stats.ttest_ind(concept @ weights, pool @ weights, equal_var=False)
            outcomes.append([trial.run_study().tables["findings"].p_value.item(), t_test.pvalue])
        rows.append(
            [
                f"{min_area:.0%} to 100%",
                *map(format_rate, np.transpose(outcomes) <= SIGNIFICANCE_LEVEL),
            ]
        )
    return format_table(["crop area", "cavcore", "plain t-test"], rows)
