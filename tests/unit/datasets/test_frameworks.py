"""Splitting the batches of a Keras dataset into model inputs."""

import numpy as np
import pytest

from cavcore.datasets.frameworks import iterate_keras_inputs
from cavcore.datasets.model_inputs import ModelArguments

ROWS, LABELS = np.arange(6).reshape(3, 2), np.arange(3)


class StubPyDataset(list):
    num_batches = None


@pytest.mark.parametrize(
    ("batch", "required_count", "expected"),
    [
        (ROWS, 1, list(ROWS)),
        ((ROWS, LABELS), 1, list(ROWS)),
        ((ROWS, -ROWS), 2, list(zip(ROWS, -ROWS, strict=True))),
        (([ROWS, -ROWS], LABELS), 2, list(zip(ROWS, -ROWS, strict=True))),
    ],
)
def test_batches_are_split_and_labels_are_removed(batch, required_count, expected):
    inputs = iterate_keras_inputs(StubPyDataset([batch, batch]), ModelArguments(required_count))
    np.testing.assert_array_equal(list(inputs), 2 * expected)
