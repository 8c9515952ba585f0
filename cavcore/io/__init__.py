"""The formats of the files that a study writes, and their integrity checks."""
