"""Run the same script with Xplique's classes and with cavcore's, using Keras on TensorFlow.

It requires cavcore[keras] and xplique. With those, the Keras tests also run on TensorFlow:

    python tests/cluster/beside_xplique.py
    KERAS_BACKEND=tensorflow pytest tests/integration/models/test_keras.py
"""

import os

os.environ["KERAS_BACKEND"] = "tensorflow"

import keras
import numpy as np
import tensorflow as tf
from sklearn.linear_model import LogisticRegression
from xplique import concepts

import cavcore

keras.utils.set_random_seed(0)
PLAIN = tf.random.uniform((400, 8, 8, 3))
STRIPED = tf.random.uniform((400, 8, 8, 3)) + np.float32([0, 0.5] * 4)[:, None, None]


def build_model(activation):
    """Return a small CNN with 5 outputs and the given final activation."""
    inputs = keras.Input((8, 8, 3))
    values = keras.layers.Conv2D(4, 3, activation="relu", name="conv")(inputs)
    values = keras.layers.Dense(16, activation="relu")(keras.layers.Flatten()(values))
    return keras.Model(inputs, keras.layers.Dense(5, activation)(values))


def fit_and_score(library, model, layer, **options):
    """Return the CAV that `library` fits, and its TCAV score for each class."""
    cav = library.Cav(model, layer, test_fraction=0.1, **options)(STRIPED, PLAIN)
    return np.asarray(cav), [library.Tcav(model, layer)(PLAIN, k, cav) for k in range(5)]


model = build_model(None)
for layer, classifier in [("conv", "SGD"), (-4, "SVC"), (1, LogisticRegression())]:
    (xplique_cav, xplique_scores), (cav, scores) = (
        fit_and_score(library, model, layer, classifier=classifier)
        for library in (concepts, cavcore)
    )
    cosine = np.vdot(cav, xplique_cav) / np.linalg.norm(cav) / np.linalg.norm(xplique_cav)
    print(classifier, f"cosine {cosine:.3f}", np.round([xplique_scores, scores], 2).tolist())
    assert (cav.shape, cav.dtype) == (xplique_cav.shape, xplique_cav.dtype) and cosine > 0.8
    assert np.isclose(np.abs(cav).sum(), np.abs(xplique_cav).sum())

tcav, softmax_model = cavcore.Tcav(model, "conv"), build_model("softmax")
softmax_model.set_weights(model.get_weights())
xplique_tcavs = [concepts.Tcav(net, "conv") for net in (model, softmax_model)]
for label in range(5):
    on_logits, on_probabilities = (
        xplique_tcav.directional_derivative(PLAIN, label, xplique_cav)
        for xplique_tcav in xplique_tcavs
    )
    for net, target, expected in [
        (model, label, on_logits),
        (softmax_model, label, on_logits),
        (softmax_model, lambda output, k=label: output[:, k], on_probabilities),
    ]:
        actual = cavcore.Tcav(net, "conv").directional_derivative(PLAIN, target, xplique_cav)
        assert np.allclose(actual, expected, atol=1e-7), np.abs(actual - expected).max()

labelled = tf.data.Dataset.from_tensor_slices((PLAIN, tf.zeros(400)))
for dataset in (labelled, labelled.batch(7)):
    assert np.array_equal(tcav.activations(dataset), tcav.activations(PLAIN))
print("The derivatives agree.")
