"""System fonts for the characters that matplotlib's default font lacks."""

import logging
import warnings
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import cache

import pandas as pd
from matplotlib import font_manager
from matplotlib.ft2font import FT2Font

from cavcore.utils.errors import format_values

DEFAULT_FAMILY = "DejaVu Sans"


def _find_missing_characters(characters: Iterable[str], font: FT2Font) -> frozenset[str]:
    return frozenset(char for char in characters if not font.get_char_index(ord(char)))


@cache
def _select_fallbacks(missing: frozenset[str]) -> tuple[tuple[str, ...], frozenset[str]]:
    """Return a few font families that cover `missing`, and the characters that no font has."""
    missing_by_path, family_by_path = {}, {}
    # matplotlib's own list of fonts is cached, and lacks those that were installed later.
    for path in sorted(font_manager.findSystemFonts()):
        try:
            font = FT2Font(path)
        except (OSError, RuntimeError):
            continue
        if font.scalable:
            missing_by_path[path] = _find_missing_characters(missing, font)
            family_by_path[path] = font.family_name
    families = []
    while missing and missing_by_path:
        best_path = min(missing_by_path, key=lambda path: len(missing & missing_by_path[path]))
        if missing <= missing_by_path[best_path]:
            break
        families.append(family_by_path[best_path])
        missing &= missing_by_path[best_path]
    for path, family in family_by_path.items():
        if family in families:
            font_manager.fontManager.addfont(path)
    return tuple(families), missing


def select_font_families(tables: Iterable[pd.DataFrame]) -> tuple[str, ...]:
    """Return the families that draw the names in `tables`. Warn once if some character has none."""
    columns = (table[name] for table in tables for name in table.select_dtypes(exclude="number"))
    characters = set("".join(str(name) for column in columns for name in column.unique()))
    default_font = FT2Font(font_manager.findfont(DEFAULT_FAMILY))
    missing = _find_missing_characters(filter(str.isprintable, characters), default_font)
    if not missing:
        return (DEFAULT_FAMILY,)
    fallbacks, missing = _select_fallbacks(missing)
    if missing:
        warnings.warn(
            f"No installed font has {format_values(sorted(missing), max_count=5)}, so the figures "
            "show boxes for them. Install a font that does, such as Noto Sans CJK, and draw the "
            "figures again.",
            stacklevel=1,
        )
    return (DEFAULT_FAMILY, *fallbacks)


@contextmanager
def suppress_font_warnings() -> Iterator[None]:
    """Suppress matplotlib's warnings on missing glyphs and on fonts without a bold face."""

    def is_other_message(record: logging.LogRecord) -> bool:
        return "Failed to find font weight" not in str(record.msg)

    logger = logging.getLogger(font_manager.__name__)
    logger.addFilter(is_other_message)
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Glyph .* missing from|Matplotlib currently does not")
            yield
    finally:
        logger.removeFilter(is_other_message)
