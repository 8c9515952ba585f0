"""Small `run_study` calls that the tests of the Python API share."""

import pandas as pd
import torch
from torch import nn

from cavcore import run_study

QUICK_OPTIONS = {
    "cav": {"methods": ["dom"], "n_random": 10, "runs": 3},
    "significance": {"permutations": 19},
    "variability": {"n_random": [5, 10], "draws": 2, "repeats": 1},
    "figures": {"dpi": 30},
}


def draw_normal(*shape, seed=0):
    return torch.randn(*shape, generator=torch.Generator().manual_seed(seed))


POOL = draw_normal(40, 3)


def build_mlp(input_size=3):
    torch.manual_seed(0)
    return nn.Sequential(nn.Flatten(), nn.Linear(input_size, 6), nn.Tanh(), nn.Linear(6, 3))


def run_mlp_study(
    pool=POOL, concept=POOL[:9] + 1, examples=POOL[:7], model=None, layers="1", **keys
):
    """Run a study of one unpaired concept "c" and one class "k", which has `examples`."""
    return run_study(
        model=build_mlp() if model is None else model,
        layers=layers,
        random=pool,
        concepts={"c": concept},
        classes={"k": {"index": 1, "examples": examples}},
        **QUICK_OPTIONS | keys,
    )


def run_paired_study(model, layer, pooling, examples, negatives, call=None, **keys):
    """Run a study of one paired concept "c" at one layer. `negatives` are also the pool."""
    return run_study(
        model=model,
        layers=[{"name": layer, "pooling": pooling, "call": call}],
        random=negatives,
        concepts={"c": {"examples": examples, "negatives": negatives, "paired": True}},
        **{"classes": {"k": {"index": 1}}} | keys,
    )


def assert_same_scores(actual, expected):
    pd.testing.assert_frame_equal(actual.tables["scores"], expected.tables["scores"], rtol=1e-4)
