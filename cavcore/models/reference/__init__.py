"""The two small reference models that `source: train` fits to a table, and their training."""
