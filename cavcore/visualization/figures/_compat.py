"""Every use of a private API in drawing. tests/unit/visualization/test_compat.py covers it."""

from collections.abc import Iterator
from contextlib import contextmanager

_LAYOUT_TABLES = ["GDEF", "GPOS", "GSUB", "MATH", "kern"]


@contextmanager
def omit_font_layout_tables() -> Iterator[None]:
    """Embed fonts in a PDF without their layout tables, which halves the time to save it.

    A PDF holds each glyph's position, so no viewer reads those tables. matplotlib offers no way to
    pass options to fontTools, which subsets the fonts, so this changes fontTools's private default.
    """
    from fontTools.subset import Options  # slow to import, and a dependency of matplotlib

    default = getattr(Options, "_drop_tables_default", [])
    Options._drop_tables_default = [*default, *_LAYOUT_TABLES]
    try:
        yield
    finally:
        Options._drop_tables_default = default
