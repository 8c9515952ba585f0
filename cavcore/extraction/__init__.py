"""Framework-independent extraction of a layer's activations and gradients from examples."""
