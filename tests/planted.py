"""Synthetic activations with a known concept."""

import numpy as np

SMALL_SETTINGS = {"n_random": 20, "runs": 5, "permutations": 99}


def make_planted_sample(width=10, n=40, pool_size=600, shift=1.5, seed=0):
    """Return `n` concept rows shifted along the first axis, a pool, and gradients along it."""
    rng = np.random.default_rng(seed)
    axis = np.eye(width)[0]
    return (
        rng.standard_normal((n, width)) + shift * axis,
        rng.standard_normal((pool_size, width)),
        rng.standard_normal((80, width)) * 2 / width**0.5 + axis,
    )
