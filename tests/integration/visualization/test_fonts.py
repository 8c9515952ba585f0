"""Names in scripts that matplotlib's default font lacks."""

import io
import warnings

import pytest
from fontTools.fontBuilder import FontBuilder
from fontTools.pens.ttGlyphPen import TTGlyphPen
from matplotlib import font_manager

from cavcore.visualization.figures import fonts
from cavcore.visualization.figures.pages import list_default_pages

NAME = "条纹"


def write_font(path):
    """Write a font with only a regular face, in which each character of NAME is a triangle."""
    pen = TTGlyphPen(None)
    pen.moveTo((0, 0))
    pen.lineTo((500, 800))
    pen.lineTo((1000, 0))
    pen.closePath()
    glyphs = dict.fromkeys([".notdef", "triangle"], pen.glyph())
    builder = FontBuilder(1000)
    builder.setupGlyphOrder(list(glyphs))
    builder.setupCharacterMap(dict.fromkeys(map(ord, NAME), "triangle"))
    builder.setupGlyf(glyphs)
    builder.setupHorizontalMetrics(dict.fromkeys(glyphs, (1000, 0)))
    builder.setupHorizontalHeader(ascent=800, descent=-200)
    builder.setupNameTable({"familyName": "Triangles", "styleName": "Regular"})
    builder.setupOS2()
    builder.setupPost()
    builder.save(path)
    return str(path)


def test_a_chinese_name_uses_any_system_font_or_warns_once(
    large_results, tmp_path, monkeypatch, caplog
):
    tables = {
        name: large_results.tables[name].head(1).assign(concept=NAME)
        for name in ("findings", "effects")
    }
    monkeypatch.setattr(fonts, "_select_fallbacks", fonts._select_fallbacks.__wrapped__)
    monkeypatch.setattr(font_manager.fontManager, "ttflist", [*font_manager.fontManager.ttflist])

    def draw_pages(system_fonts):
        monkeypatch.setattr(font_manager, "findSystemFonts", lambda: system_fonts)
        for page in list_default_pages(tables):
            page.draw().savefig(image := io.BytesIO(), format="raw", dpi=40)
        return image.getvalue()

    with pytest.warns(UserWarning, match="No installed font has '条', '纹'") as caught:
        with_boxes = draw_pages([])
    assert len(caught) == 1
    with warnings.catch_warnings(action="error"):
        assert draw_pages([write_font(tmp_path / "triangles.ttf")]) != with_boxes
    assert not caplog.records
