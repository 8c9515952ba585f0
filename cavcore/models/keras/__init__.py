"""Loading Keras 3 models and capturing their layers, on the JAX, TensorFlow or torch backend."""
