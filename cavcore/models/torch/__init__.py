"""Loading torch models, tracing their layers and capturing activations and gradients."""
