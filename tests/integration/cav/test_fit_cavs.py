"""The input types of `fit_cavs`, its errors for non-finite values, and its imports."""

import subprocess
import sys

import h5py
import numpy as np
import pytest

from cavcore import InputError, draw_random_sets, fit_cavs
from oracles import make_layer

METHODS = ["logistic", "hinge", "dom"]


def test_multidimensional_arrays_and_hdf5_datasets_are_accepted(tmp_path):
    concept, pool = make_layer(600)
    draws = draw_random_sets(len(pool), 10, 5)
    expected = fit_cavs(concept, pool, draws).vectors()
    shaped = fit_cavs(concept.reshape(-1, 6, 100), pool.reshape(-1, 6, 100), draws)
    np.testing.assert_allclose(shaped.vectors(), expected)
    with h5py.File(tmp_path / "pool.h5", "w") as file:
        stored = file.create_dataset("pool", data=pool)
        np.testing.assert_allclose(fit_cavs(concept, stored, draws).vectors(), expected)
    with pytest.raises(InputError, match="shape"):
        shaped.tcav(np.ones((3, 100, 6)))


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("width", [6, 600])
@pytest.mark.parametrize("value", [np.nan, np.inf])
@pytest.mark.parametrize("argument", ["concept", "pool", "gradients"])
def test_error_names_the_non_finite_row(argument, value, width, method):
    concept, pool = make_layer(width)
    arrays = {"concept": concept, "pool": pool, "gradients": pool.copy()}
    arrays[argument][7, 3] = value
    with pytest.raises(InputError, match=f"Row 7 of {argument}"):
        fit_cavs(concept, pool, draw_random_sets(120, 30, 20), method).tcav(arrays["gradients"])


def test_fitting_loads_neither_torch_nor_matplotlib():
    code = (
        "import sys, cavcore; assert 'numpy' not in sys.modules;"
        "cavcore.fit_cavs([[1.0]], [[0.0]], [[0]]);"
        "assert not {'torch', 'matplotlib', 'pandas'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", code], check=True)
