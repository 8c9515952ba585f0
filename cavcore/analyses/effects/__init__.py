"""The effect of each concept on each class.

A step is the change in a class's target when the concept's shift is added at a layer. A gap is the
difference in the target between the concept's examples and its negatives.
"""
