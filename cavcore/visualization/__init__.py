"""Figures and HTML pages, from tables alone."""
