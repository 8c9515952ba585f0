"""The public functions that draw random sets and fit CAVs to arrays of activations."""

from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from cavcore.cav.cavs import Cavs
from cavcore.cav.fit_config import make_fit_config
from cavcore.config.defaults import DEFAULT_METHODS, DEFAULT_SEED
from cavcore.linalg.spaces import build_space
from cavcore.linalg.stack import RowBlock, RowStack, flatten_examples
from cavcore.utils.arrays import Array
from cavcore.utils.errors import InputError, check_integers

_MAX_ROW_COUNT = 2**31 - 1  # the solvers use int32 indices


def draw_random_sets(pool_size: int, n_random: int, count: int, seed: int = DEFAULT_SEED) -> Array:
    """Draw sets of row indices into the random pool, with replacement.

    Parameters
    ----------
    pool_size : int
        Number of examples in the pool.
    n_random : int
        Number of examples in each set.
    count : int
        Number of sets.
    seed : int, default 0
        Seed of the draws. With the same seed, a larger `count` starts with the same sets.

    Returns
    -------
    ndarray of shape (count, n_random)
        Row indices, to pass to `fit_cavs` as `draws`.

    Raises
    ------
    InputError
        If a size is not a positive integer, `seed` is not a non-negative integer, or `pool_size`
        or `n_random * count` exceeds 2**31 - 1.

    Examples
    --------
    >>> import cavcore
    >>> cavcore.draw_random_sets(pool_size=1000, n_random=50, count=200).shape
    (200, 50)
    """
    check_integers(1, _MAX_ROW_COUNT, pool_size=pool_size, n_random=n_random, count=count)
    check_integers(1, _MAX_ROW_COUNT, **{"n_random times count": int(n_random) * int(count)})
    check_integers(0, seed=seed)
    return np.random.default_rng(seed).integers(pool_size, size=(count, n_random))


def _parse_draws(draws: ArrayLike, pool_size: int) -> Array:
    try:
        indices = np.asarray(draws)
    except ValueError as error:
        raise InputError("All sets in draws must have the same number of row indices.") from error
    if indices.ndim != 2 or indices.size == 0 or indices.dtype.kind not in "iu":
        raise InputError(
            "draws must be integer row indices of the shape (count, n_random), as draw_random_sets "
            f"returns them, not {indices.dtype} of the shape {indices.shape}."
        )
    if indices.min() < 0 or indices.max() >= pool_size:
        raise InputError(
            f"draws refers to rows {indices.min()} to {indices.max()}, but the pool has rows 0 to "
            f"{pool_size - 1}. Call draw_random_sets with pool_size={pool_size}."
        )
    return indices.astype(np.int32)


def fit_cavs(
    concept: Any,
    pool: Any,
    draws: ArrayLike,
    method: str = DEFAULT_METHODS[0],
    penalty: float | None = None,
    class_weight: str | None = None,
    seed: int = DEFAULT_SEED,
) -> Cavs:
    """Fit one CAV for each random set, with the concept's activations as the positive class.

    The result may refer to `concept` and `pool` without copying them, so do not modify them.

    Parameters
    ----------
    concept : array-like of shape (n_concept, ...)
        Activations of the concept's examples: an array, a tensor or an HDF5 dataset.
    pool : array-like of shape (pool_size, ...)
        Activations of the random examples, from the same layer.
    draws : array-like of int, of shape (count, n_random)
        Row indices into `pool` for each CAV, as `draw_random_sets` returns them.
    method : {"logistic", "hinge", "dom", "sgd"}, default "logistic"
        Logistic regression, a linear support vector machine, the mean difference, or
        scikit-learn's `SGDClassifier` with Captum's settings.
    penalty : float, optional
        Strength λ of the penalty λ/2 ‖w‖². It is added to the summed loss for "logistic" (default
        1) and to the mean loss for "hinge" and "sgd" (default 0.01). "dom" ignores it.
    class_weight : {"none", "balanced"}, optional
        "balanced" gives both classes the same total weight. By default all rows have weight 1.
    seed : int, default 0
        Seed of the "sgd" method. The other methods are deterministic.

    Returns
    -------
    Cavs
        The `count` CAVs.

    Raises
    ------
    InputError
        If an argument is invalid, the examples of `concept` and `pool` differ in shape, or a row
        that is used holds NaN or infinite values.

    Examples
    --------
    >>> import numpy as np, cavcore
    >>> rng = np.random.default_rng(0)
    >>> concept, pool = rng.normal(1, 1, (30, 16)), rng.normal(0, 1, (500, 16))
    >>> cavs = cavcore.fit_cavs(concept, pool, cavcore.draw_random_sets(500, 50, count=100))
    >>> cavs.vectors().shape
    (100, 16)
    >>> cavs.tcav(rng.normal(size=(40, 16))).shape
    (100,)
    """
    fit_config = make_fit_config(method, penalty, class_weight, seed)
    concept, shape = flatten_examples("concept", concept)
    pool, _ = flatten_examples("pool", pool, shape)
    negatives = _parse_draws(draws, len(pool))
    selected = None
    if negatives.size < 2 * len(pool):  # many rows are never drawn, so they are not read
        selected, inverse = np.unique(negatives, return_inverse=True)
        negatives = inverse.reshape(negatives.shape).astype(np.int32)
    stack = RowStack([RowBlock("pool", pool, selected), RowBlock("concept", concept)])
    space = build_space(stack, len(concept) + negatives.shape[1], len(negatives))
    return Cavs(space, stack.get_block_indices(1), negatives, fit_config, shape)
