"""The private Keras APIs that cavcore uses. A failure means that Keras has changed one."""

import importlib

import numpy as np
import pytest

from cavcore.utils.arrays import to_numpy


@pytest.fixture
def keras():
    return pytest.importorskip("keras")


@pytest.fixture
def compat(keras):
    return importlib.import_module("cavcore.models.keras._compat")


@pytest.fixture
def hooks(keras):
    return importlib.import_module("cavcore.models.keras.hooks")


def test_get_mask_reads_the_mask_of_a_layer_output(keras, compat):
    embedded = keras.layers.Embedding(3, 2, mask_zero=True)(np.array([[1, 2, 0]]))
    assert to_numpy(compat.get_mask(embedded)).tolist() == [[True, True, False]]
    assert compat.get_mask(keras.ops.ones((1, 3, 2))) is None


def test_layers_apply_a_mask_from_set_mask(keras, compat):
    sequence = keras.ops.convert_to_tensor([[[1.0], [3.0], [50.0]]])
    compat.set_mask(sequence, keras.ops.convert_to_tensor([[True, True, False]]))
    assert to_numpy(keras.layers.GlobalAveragePooling1D()(sequence)).item() == 2


def test_get_child_layers_lists_only_direct_sublayers(keras, compat):
    outer = keras.Layer()
    outer.inner = keras.Sequential([keras.layers.Dense(1)])
    assert compat.get_child_layers(outer) == [outer.inner]


@pytest.mark.parametrize("name", ["softmax", "log_softmax", "sigmoid"])
def test_every_public_activation_is_intercepted(keras, hooks, name):
    logits = keras.ops.ones((2, 3))
    functions = [getattr(keras.ops, name), keras.activations.get(name)]
    for function in [*functions, keras.layers.Activation(name)]:
        activations = []
        with hooks.install_hooks(hooks.call_unchanged, activations):
            function(logits)
        assert [activation.name for activation in activations] == [name]


def test_hooks_see_layer_calls_and_are_removed_after_an_error(keras, compat, hooks):
    def raise_layer_name(layer, _call):
        raise LookupError(layer.name)

    originals = keras.Layer.__call__, dict(vars(compat.get_activation_module()))
    with pytest.raises(LookupError, match="hooked"), hooks.install_hooks(raise_layer_name, []):
        keras.layers.Identity(name="hooked")(keras.ops.ones((2, 3)))
    assert (keras.Layer.__call__, vars(compat.get_activation_module())) == originals
