"""Testing whether a model is invariant to the difference between a concept's paired inputs."""

from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np

from cavcore.concepts.interventions import InterventionRunner
from cavcore.datasets.example_set import Examples, sample_indices
from cavcore.datasets.model_inputs import list_parts, map_parts
from cavcore.extraction.batching import count_values
from cavcore.extraction.model_validation import wrap_model_errors
from cavcore.utils.arrays import Array, make_rng, to_numpy
from cavcore.utils.errors import InputError
from cavcore.utils.threads import make_slices

_PARSING_TOLERANCE = 1e-12  # an edited table is parsed again, which rounds the last digit
_MAX_VALUE_COUNT, _BATCH_VALUE_COUNT = 1 << 25, 1 << 19  # input values in a sample and in a batch
_MIN_TRIAL_COUNT, _MAX_TRIAL_COUNT, _MAX_PAIR_COUNT = 600, 4000, 200


def _are_equal(first: Any, second: Any) -> bool:
    first, second = to_numpy(first), to_numpy(second)
    if first.shape != second.shape:
        return False
    return np.allclose(first, second, rtol=_PARSING_TOLERANCE, atol=0, equal_nan=True)


def _is_float(part: Any) -> bool:
    return "float" in str(part.dtype)


def _compute_largest_changes(
    runner: InterventionRunner, concept: Any, negatives: Any, pool: Any, trial_count: int
) -> Array:
    """Return the largest difference (classes,) between the targets of a translated pair.

    `concept`, `negatives` and `pool` are batches of model inputs. Each trial translates both
    inputs of a random pair by the difference of two random pool examples.
    """
    rng, pool_count = make_rng(0, "invariance"), len(list_parts(pool)[0])
    pairs = rng.integers(len(list_parts(concept)[0]), size=trial_count)
    added, subtracted = rng.integers(pool_count, size=(2, trial_count))
    batch_size = max(2, _BATCH_VALUE_COUNT * pool_count // count_values(pool))

    def translate_part(trials: slice, part: Any, pool_part: Any) -> Any:
        if not _is_float(part):  # equal within each pair, so any example's value is valid
            return pool_part[added[trials]]
        return part[pairs[trials]] + (pool_part[added[trials]] - pool_part[subtracted[trials]])

    def compute_targets(inputs: Any) -> Array:
        batches = (
            map_parts(partial(translate_part, trials), inputs, pool)
            for trials in make_slices(trial_count, batch_size)
        )
        return np.concatenate([runner.compute_targets(batch) for batch in batches])

    with np.errstate(all="ignore"):
        changes = np.abs(compute_targets(concept) - compute_targets(negatives))
    is_finite = np.isfinite(changes).all(axis=1)  # a translated input may be out of range
    if is_finite.sum() > trial_count / 2:
        changes = changes[is_finite]
    return changes.max(axis=0)


def _format_cells(examples: Examples) -> list[str]:
    return [
        f"{cell:z.9g}" if isinstance(cell, float) else str(cell)
        for record in examples[:_MAX_PAIR_COUNT].load_items().to_records()
        for cell in record.values()
    ]


def probe_pairs(
    runner: InterventionRunner, concept: Examples, negatives: Examples, pool: Examples
) -> Array:
    """Return the largest change (classes,) that the pairs' differences cause on random inputs.

    The result is 0 if different table rows give equal model inputs, and NaN if the test does not
    apply. The random inputs have a larger variance than the pool, so they cover its tails too.
    """
    not_applicable = np.full(len(runner.targets.class_targets), np.nan)
    if {concept.kind, negatives.kind, pool.kind} - {"rows", "arrays"}:
        return not_applicable
    encode_batch = runner.model_runner.encode_batch
    with suppress(InputError):  # the inputs differ in shape, or the model rejects translated ones
        example_count = max(2, _MAX_VALUE_COUNT // count_values(encode_batch(pool[:1])))
        pair_count = min(_MAX_PAIR_COUNT, example_count)
        first, second = encode_batch(concept[:pair_count]), encode_batch(negatives[:pair_count])
        part_pairs = zip(list_parts(first), list_parts(second), strict=True)
        differing_parts = [part for part, other in part_pairs if not _are_equal(part, other)]
        if not differing_parts:
            # An edit that changes no cell proves nothing about the model.
            if concept.kind == "rows" and _format_cells(concept) != _format_cells(negatives):
                return np.zeros_like(not_applicable)
        elif all(map(_is_float, differing_parts)):
            trial_count = int(np.clip(example_count, _MIN_TRIAL_COUNT, _MAX_TRIAL_COUNT))
            indices = sample_indices(len(pool), min(example_count, trial_count), 0, "invariance")
            sample = encode_batch(pool[indices])
            probe = partial(_compute_largest_changes, runner, first, second, sample, trial_count)
            return wrap_model_errors(pool, probe)
    return not_applicable
