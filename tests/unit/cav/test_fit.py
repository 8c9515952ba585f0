"""Random sets and the validation of `fit_cavs` arguments."""

import numpy as np
import pytest

from cavcore import InputError, draw_random_sets, fit_cavs
from oracles import make_layer


def test_larger_count_starts_with_the_same_random_sets():
    np.testing.assert_array_equal(draw_random_sets(50, 7, 9, 1)[:3], draw_random_sets(50, 7, 3, 1))
    assert set(draw_random_sets(5, 50, 9).ravel()) == set(range(5))


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"method": "hing"}, "Did you mean 'hinge'"),
        ({"penalty": 0}, "positive"),
        ({"class_weight": "auto"}, "balanced"),
        ({"draws": [[0, 120]]}, "pool_size=120"),
        ({"draws": [[-1, 3]]}, "rows -1"),
        ({"draws": [0.5, 1]}, "integer row indices"),
        ({"pool": np.ones((120, 7))}, "same layer"),
        ({"concept": np.ones((0, 6))}, "shape"),
    ],
)
def test_invalid_arguments_are_rejected(overrides, message):
    concept, pool = make_layer(6)
    with pytest.raises(InputError, match=message):
        fit_cavs(**{"concept": concept, "pool": pool, "draws": [[0, 1]], **overrides})
