"""The private API of fontTools that speeds up saving a PDF."""

import io
import re
import zlib

from fontTools.subset import Options
from fontTools.ttLib import TTFont
from matplotlib import rc_context
from matplotlib.figure import Figure

from cavcore.visualization.figures.style import StyledFigure, get_rc_params


def read_pdf_streams(figure_class):
    """Return the page's drawing commands, and the one embedded font."""
    with rc_context(get_rc_params(["DejaVu Sans"])):
        figure = figure_class()
        figure.text(0.5, 0.5, "AVA To Wo")  # these pairs are kerned
        figure.savefig(file := io.BytesIO(), format="pdf")
    matches = re.findall(rb"\nstream\n(.*?)\nendstream", file.getvalue(), re.DOTALL)
    commands, *streams = map(zlib.decompress, matches)
    (font,) = (stream for stream in streams if stream.startswith(b"\0\1\0\0") and b"glyf" in stream)
    return commands, TTFont(io.BytesIO(font))


def test_a_pdf_has_the_same_text_without_layout_tables():
    commands, font = read_pdf_streams(StyledFigure)
    expected_commands, expected_font = read_pdf_streams(Figure)
    assert commands == expected_commands
    assert all(font["glyf"][name] == expected_font["glyf"][name] for name in "AVToW")
    assert "GPOS" in expected_font and "GPOS" not in font
    assert "GPOS" not in Options().drop_tables
