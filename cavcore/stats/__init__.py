"""Estimators, intervals and tests. They take arrays and return numbers or typed records."""
