"""Exact concept activation vectors by the thousand, and TCAV answers that can be trusted."""

import importlib
from typing import TYPE_CHECKING, Any

from cavcore.utils.errors import InputError
from cavcore.utils.threads import set_threads
from cavcore.utils.versions import __version__

if TYPE_CHECKING:
    from cavcore.api.cav import Cav
    from cavcore.api.results import Results, load_results
    from cavcore.api.statistics import (
        Significance,
        plan_direction,
        relative_significance,
        significance,
        variability,
    )
    from cavcore.api.study import run_study
    from cavcore.api.tcav import Tcav
    from cavcore.cav.cavs import Cavs
    from cavcore.cav.fit import draw_random_sets, fit_cavs

# Loaded on first use: the workflow imports this package where not even NumPy is installed.
_MODULES = {
    "Cav": "api.cav",
    "Cavs": "cav.cavs",
    "Results": "api.results",
    "Significance": "api.statistics",
    "Tcav": "api.tcav",
    "draw_random_sets": "cav.fit",
    "fit_cavs": "cav.fit",
    "load_results": "api.results",
    "plan_direction": "api.statistics",
    "relative_significance": "api.statistics",
    "run_study": "api.study",
    "significance": "api.statistics",
    "variability": "api.statistics",
}
__all__ = [
    "Cav",
    "Cavs",
    "InputError",
    "Results",
    "Significance",
    "Tcav",
    "__version__",
    "draw_random_sets",
    "fit_cavs",
    "load_results",
    "plan_direction",
    "relative_significance",
    "run_study",
    "set_threads",
    "significance",
    "variability",
]


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module 'cavcore' has no attribute {name!r}")
    return getattr(importlib.import_module(f"cavcore.{_MODULES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
