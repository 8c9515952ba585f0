"""The records that several statistics share. This module imports no numerical library."""

from dataclasses import dataclass

from cavcore.utils.tables import Record


@dataclass(frozen=True)
class EffectEstimate:
    """An effect on one class, with its sampling error. `Estimate` has it for all classes."""

    effect: float
    variance: float
    degrees_of_freedom: float
    slope_below: float  # see `Estimate.compute_slopes`
    slope_above: float


@dataclass(frozen=True)
class ClassEffect(Record):
    """A record that `add_test_results` can test."""

    class_name: str
    estimate: EffectEstimate
    bound: float  # the magnitude up to which the effect is negligible


@dataclass(frozen=True)
class FitCounts:
    """The number of CAVs behind a statistic, and how many of them are zero."""

    fits: int
    degenerate_fits: int
