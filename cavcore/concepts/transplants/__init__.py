"""Making pairs from unpaired examples, by locating the concept in each and moving that part.

docs/transplants.md describes the method.
"""
