"""`InputError`, and helpers that check arguments and format error messages."""

import difflib
import os
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from numbers import Integral
from pathlib import Path

_MAX_SUGGESTION_COUNT = 4


class InputError(ValueError):
    """A config, an argument, a model or a file cannot be used.

    It is a `ValueError` whose message names the cause and the fix, so it can be shown to a user
    without a traceback.
    """


@contextmanager
def prefix_errors(key: str) -> Iterator[None]:
    """Prefix any `InputError` from the block with the config key `key`, unless that is empty."""
    try:
        yield
    except InputError as error:
        if not key:
            raise
        raise InputError(f"{key}: {error}") from error


def prefix_model_errors(name: str) -> AbstractContextManager[None]:
    """Prefix errors with `models.<name>`. The name of a study's only model is empty."""
    return prefix_errors(name and f"models.{name}")


def format_values(values: Iterable[object], max_count: int = 12) -> str:
    """Return the first `max_count` values, quoted and comma-separated, and how many follow."""
    quoted = [repr(str(value)) for value in values]
    suffix = f" and {len(quoted) - max_count} more" if len(quoted) > max_count else ""
    return ", ".join(quoted[:max_count]) + suffix


def suggest_choices(value: object, choices: Iterable[str]) -> str:
    """Return a sentence with the choices most similar to `value`, or else the first choices."""
    by_casefold = {choice.casefold(): choice for choice in choices}
    matches = difflib.get_close_matches(str(value).casefold(), by_casefold, _MAX_SUGGESTION_COUNT)
    if matches:
        return f"Did you mean {format_values(by_casefold[match] for match in matches)}?"
    return f"The choices are {format_values(by_casefold.values())}."


def check_integers(minimum: int, maximum: float = float("inf"), **values: object) -> None:
    """Raise `InputError` unless each keyword argument is an integer in [minimum, maximum]."""
    for name, value in values.items():
        if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < minimum:
            raise InputError(f"{name} must be an integer of at least {minimum}, not {value!r}.")
        if int(value) > maximum:
            raise InputError(f"{name} must be at most {maximum:,}, not {value!r}.")


def parse_path(name: str, value: object) -> Path:
    """Return the argument `name` as a path with `~` expanded, or raise `InputError`."""
    if not isinstance(value, str | os.PathLike):
        raise InputError(f"{name} must be a path, not {value!r}.")
    return Path(value).expanduser()
