"""Every use of a private Keras API.

tests/integration/models/test_keras_compat.py fails if Keras changes one of them.
"""

from types import ModuleType
from typing import Any

from keras.src import backend
from keras.src.backend.common import masking


def get_mask(tensor: Any) -> Any:
    """Return the mask that Keras attached to `tensor`, or None. Keras has no public accessor."""
    return masking.get_keras_mask(tensor)


def set_mask(tensor: Any, mask: Any) -> None:
    """Attach `mask` to `tensor`, so that the layers that receive `tensor` apply it."""
    masking.set_keras_mask(tensor, mask)


def get_activation_module() -> ModuleType:
    """Return the backend module that implements `softmax`, `log_softmax` and `sigmoid`.

    Layers, `keras.activations` and `keras.ops` all look them up there on each call, so it is the
    only point at which every use can be intercepted.
    """
    return getattr(backend, "ops", backend).nn  # moved to `backend.ops` in Keras 3.16


def get_child_layers(layer: Any) -> list[Any]:
    """Return the direct sublayers of `layer`. The public `layers` exists only on a model."""
    return layer._flatten_layers(include_self=False, recursive=False)
