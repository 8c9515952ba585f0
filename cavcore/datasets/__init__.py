"""Selecting and decoding examples, from files or from Python objects."""
