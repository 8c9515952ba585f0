"""Loading, tracing and running torch and Keras models."""
