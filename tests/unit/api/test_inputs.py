"""Merging the results of batches."""

import numpy as np

from cavcore.api.inputs import merge_batches


def test_batches_are_merged_in_example_order():
    merged = merge_batches([(np.array([2, 0]), np.array([2.5, 0.5])), (np.array([1]), np.ones(1))])
    assert merged.tolist() == [0.5, 1, 2.5]


def test_shorter_batches_are_padded_with_zeros():
    short, long = np.ones((1, 1), np.float32), np.full((1, 3), 2, np.float32)
    merged = merge_batches([(np.array([1]), short), (np.array([0]), long)])
    assert merged.tolist() == [[2, 2, 2], [1, 0, 0]]
    assert merged.dtype == np.float32
