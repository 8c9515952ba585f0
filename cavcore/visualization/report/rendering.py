"""Rendering the Jinja templates. Every value is escaped, so user input is never read as markup."""

import base64
import math
from functools import partial
from pathlib import Path
from urllib.parse import quote

from jinja2 import Environment, FileSystemLoader, StrictUndefined

from cavcore.visualization.report.amounts import format_amount

TEMPLATE_DIRECTORY = Path(__file__).parent / "templates"
MISSING_VALUE = "–"


def format_number(value: float | None, format_spec: str = ".2f") -> str:
    """Format a number with a typographic minus sign, and without a sign if it rounds to zero."""
    if value is None or math.isnan(value):
        return MISSING_VALUE
    text = format(value, format_spec)
    is_zero = not text.strip("+-0.%")
    return text.lstrip("+-") if is_zero else text.replace("-", "−")


def make_data_url(image: bytes, image_format: str) -> str:
    """Return the URL that embeds an encoded `image` in a page."""
    return f"data:image/{image_format};base64,{base64.b64encode(image).decode()}"


_LOADER = FileSystemLoader(TEMPLATE_DIRECTORY)
_JINJA = Environment(loader=_LOADER, autoescape=True, undefined=StrictUndefined, trim_blocks=True)
_JINJA.filters |= {
    "number": format_number,
    "amount": format_amount,
    "data_url": make_data_url,
    "file_link": partial(quote, safe=""),
}


def render_template(template: str, **values: object) -> str:
    """Render the file named `template` in `TEMPLATE_DIRECTORY` with these variables."""
    return _JINJA.get_template(template).render(values)
