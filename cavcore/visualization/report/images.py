"""Embedding figures in the report as data URLs, within a size limit."""

import io
from collections.abc import Sequence
from typing import NamedTuple

from PIL import Image

from cavcore.visualization.report.rendering import make_data_url

_MAX_SIDE_PIXELS = 1800
_MAX_TOTAL_URL_LENGTH = 8_000_000
_PALETTE_SIZE = 128
_DISPLAY_DPI = 112


class PageImage(NamedTuple):
    """A rendered page of a figure: the keys of `Page.metadata`, and the PNG file's content."""

    name: str
    title: str
    caption: str
    table: str
    number: int  # from 1
    pages: int  # the page count of its figure
    png: bytes


class EmbeddedImage(NamedTuple):
    """A page of a figure with the attributes of its `img` element."""

    page: PageImage
    data_url: str
    display_width: int


def _embed_image(page: PageImage, dpi: int) -> EmbeddedImage:
    image, buffer = Image.open(io.BytesIO(page.png), formats=["png"]), io.BytesIO()
    display_width = round(image.width * _DISPLAY_DPI / dpi)
    image.thumbnail((_MAX_SIDE_PIXELS, _MAX_SIDE_PIXELS))
    image.convert("RGB").quantize(_PALETTE_SIZE, Image.Quantize.MAXCOVERAGE).save(buffer, "png")
    return EmbeddedImage(page, make_data_url(buffer.getvalue(), "png"), display_width)


def embed_images(pages: Sequence[PageImage], dpi: int) -> list[EmbeddedImage]:
    """Embed the pages, rendered at `dpi`, that fit in the size limit, and keep their order.

    Lower page numbers have priority, so every figure's first page precedes any second page.
    """
    images, remaining_length = {}, _MAX_TOTAL_URL_LENGTH
    for index in sorted(range(len(pages)), key=lambda k: pages[k].number):
        image = _embed_image(pages[index], dpi)
        remaining_length -= len(image.data_url)
        if remaining_length < 0:
            break
        images[index] = image
    return [images[index] for index in sorted(images)]
