"""Concepts at a layer: their directions, localization, interventions and erasure."""
