"""The settings of a fit, and the interface that each CAV method implements."""

import importlib
from collections.abc import Callable
from dataclasses import dataclass
from numbers import Real
from typing import NamedTuple

import numpy as np

from cavcore.cav.batch import Fits
from cavcore.config.defaults import DEFAULT_PENALTIES
from cavcore.linalg.spaces import Space
from cavcore.utils.arrays import Array
from cavcore.utils.errors import InputError, check_integers, suggest_choices

# Fits a slice of the batch, given its positives, its negatives and the index of its first fit.
Fitter = Callable[[Array, Array, int], Fits]


class FittedRows(NamedTuple):
    """The distinct rows of one fit, as the input of an influence function."""

    points: Array  # (rows, dimension), in the fit's `Subspace`
    multiplicities: Array  # (rows,), negated for the negatives
    costs: Array  # (rows,), before division by the penalty
    margins: Array  # (rows,)


@dataclass(frozen=True)
class Method:
    """A CAV method. Each module in `cavcore.cav.methods` defines one as `METHOD`."""

    # Takes the space, the settings, the number of rows in a fit and the number of fits.
    make_fitter: Callable[[Space, "FitConfig", int, int], Fitter]
    # Returns the change in the CAV, (negatives, dimension), that one copy of each negative row
    # causes. If it is None, variance forecasts use a jackknife.
    compute_influence: Callable[[FittedRows, "FitConfig"], Array] | None = None
    is_exact: bool = True  # the rows determine the CAV, so it has a certificate and a forecast


@dataclass(frozen=True)
class FitConfig:
    """The settings that all fits of a batch share."""

    method_name: str
    penalty: float
    balanced: bool  # whether both classes have the same total weight
    seed: int

    @property
    def class_weight(self) -> str:
        """The value of the option `class_weight`."""
        return "balanced" if self.balanced else "none"

    @property
    def method(self) -> Method:
        """The method, imported on first use because `sgd` loads scikit-learn."""
        return importlib.import_module(f"cavcore.cav.methods.{self.method_name}").METHOD


def make_fit_config(
    method: str, penalty: float | None, class_weight: str | None, seed: int
) -> FitConfig:
    """Validate these arguments of `fit_cavs` and apply defaults. Raises InputError."""
    if not isinstance(method, str) or method not in DEFAULT_PENALTIES:
        suggestion = suggest_choices(method, DEFAULT_PENALTIES)
        raise InputError(f"There is no method {method!r}. {suggestion}")
    if str(class_weight) not in ("None", "none", "balanced"):
        raise InputError(f"class_weight must be 'none' or 'balanced', not {class_weight!r}.")
    check_integers(0, seed=seed)
    default_penalty = DEFAULT_PENALTIES[method]  # None if the method ignores the penalty
    is_valid = isinstance(penalty, Real) and (0 < penalty < np.inf or not default_penalty)
    if penalty is not None and not is_valid:
        raise InputError(f"penalty must be a positive number, not {penalty!r}.")
    penalty = float(penalty or default_penalty or 0.0)
    return FitConfig(method, penalty, class_weight == "balanced", seed)
