"""Synthetic data and models defined by a function, whose true effects are known."""

import numpy as np
import pandas as pd
import pytest
from torch import nn

from cavcore import run_study

CONCEPT_SHIFT = np.float32([0, 1, 0, 0, 0, 0])  # feature 1 encodes the concept
BASE_CONFIG = {"layers": "layer", "classes": {"y": {"index": 1}}}


class FunctionModel(nn.Module):
    """Applies `function` after an identity module named `layer`."""

    def __init__(self, function):
        super().__init__()
        self.layer, self.function = nn.Identity(), function

    def forward(self, inputs):
        return self.function(self.layer(inputs))


def draw_rows(row_count, seed=0):
    """Return standard normal rows of 6 features, with the concept's feature set to 0."""
    return np.random.default_rng(seed).standard_normal((row_count, 6), np.float32) * (
        1 - CONCEPT_SHIFT
    )


def draw_near_duplicates(group_count, group_size, seed=1):
    """Return `group_size` consecutive noisy copies of each of `group_count` rows."""
    originals = draw_rows(group_count, seed).repeat(group_size, axis=0)
    return originals + 0.01 * draw_rows(len(originals), seed + 100)


def make_table(row_count):
    """Return `draw_rows` as a DataFrame; the concept's feature is the column b."""
    return pd.DataFrame(draw_rows(row_count), columns=list("abcdef"), dtype=float)


def make_pairs(negatives, **options):
    """Return the config of a paired concept that adds `CONCEPT_SHIFT` to `negatives`."""
    return {
        "examples": negatives + CONCEPT_SHIFT,
        "negatives": negatives,
        "paired": True,
        **options,
    }


def run_function_study(function, concept, pool=None, **config):
    """Run a study of one concept, `c`, on a `FunctionModel`."""
    pool = draw_rows(300, 9) if pool is None else pool
    model = {"module": FunctionModel(function)}
    model |= {"columns": list("abcdef")} if isinstance(pool, pd.DataFrame) else {}
    config = BASE_CONFIG | config
    return run_study(config, model=model, random=pool, concepts={"c": concept})


def get_finding(*arguments, **config):
    """Return the only row of the findings of `run_function_study`."""
    return run_function_study(*arguments, **config).tables["findings"].iloc[0]


def get_interval(row, column="effect"):
    return [row[f"{column}_low"], row[f"{column}_high"]]


def approximate_interval(result):
    """Return the confidence interval of a SciPy test result, for comparison with a tolerance."""
    return pytest.approx(list(result.confidence_interval()), rel=1e-3, abs=1e-4)


def get_first_feature(x):
    return x[:, 0]


def add_varying_effect(x):
    """Give the concept an effect that equals feature 2, so that its mean is 0."""
    return x[:, 0] + x[:, 1] * x[:, 2]


def add_rare_effect(x):
    """Give the concept an effect of 20 on 0.5% of the rows."""
    return x[:, 0] + 20 * x[:, 1] * (x[:, 2] > 2.576)


def average_groups(values, group_size):
    return values.reshape(-1, group_size).mean(axis=1)
