"""One module for each `model.source` that is a library, each with a function `load_model`."""
