"""Previews of examples: small images with heat maps, highlighted texts and table rows."""

import io
import math
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from difflib import SequenceMatcher
from itertools import accumulate, groupby

import numpy as np
from PIL import Image

from cavcore.analyses.galleries import Thumbnail
from cavcore.datasets.example_set import Examples
from cavcore.datasets.images import open_image
from cavcore.extraction.image_layout import convert_to_pixels, reshape_to_image
from cavcore.extraction.runner import ModelRunner
from cavcore.utils.arrays import Array, safe_divide
from cavcore.utils.errors import InputError

_MAX_IMAGE_SIZE, _MAX_HEAT_MAP_SIZE, _MAX_PNG_SIZE = 144, 36, 48  # in pixels
_LARGE_IMAGE_SIZE = 256
_MAX_COMPARED_WORD_COUNT = 2000  # comparing two texts takes quadratic time
_MAX_TEXT_LENGTH, _MAX_CELL_COUNT, _MAX_CELL_LENGTH = 500, 20, 60
_SHADE_COUNT = 5

HeatMap = Array | None  # the concept's strength at each position of an example, if it is known


def _encode_image(image: Image.Image, image_format: str) -> bytes:
    image.save(file := io.BytesIO(), image_format)
    return file.getvalue()


def _shrink_image(image: Image.Image, max_size: int) -> Image.Image:
    scale = min(1, max_size / max(image.size))
    return image.resize((math.ceil(scale * image.width), math.ceil(scale * image.height)))


def _make_image_thumbnail(image: Image.Image, max_size: int) -> Thumbnail:
    image = _shrink_image(image, max_size)
    image_format = "png" if max(image.size) <= _MAX_PNG_SIZE else "jpeg"
    return Thumbnail(_encode_image(image, image_format), image_format)


def _normalize_maps(maps: Sequence[HeatMap], reference_count: int) -> list[HeatMap]:
    """Scale to [0, 1], where 1 is the median peak of the first `reference_count` maps."""
    peaks = [heat.max() for heat in maps[:reference_count] if heat is not None and heat.size]
    scale = np.median(peaks) if peaks else 0
    return [None if heat is None else np.clip(safe_divide(heat, scale, 0.0), 0, 1) for heat in maps]


def _make_input_thumbnails(
    images: list[Array], maps: Sequence[HeatMap], reference_count: int, max_size: int
) -> Iterator[Thumbnail]:
    """Show the model's inputs, with any normalization undone by their range, and their maps."""
    low = np.min([values.min(axis=(0, 1)) for values in images], axis=0)
    high = np.max([values.max(axis=(0, 1)) for values in images], axis=0)
    if low.min() >= 0:
        low, high = 0, 1 if high.max() <= 1 else high.max()
    grids = [reshape_to_image(h, *image.shape[:2]) for h, image in zip(maps, images, strict=True)]
    for values, heat in zip(images, _normalize_maps(grids, reference_count), strict=True):
        colors = np.rint(255 * safe_divide(values - low, high - low, 0.5)).astype(np.uint8)
        thumbnail = _make_image_thumbnail(Image.fromarray(colors), max_size)
        if heat is not None:
            # The color runs from black over red to yellow, and its opacity grows. examples.css
            # has the same gradient as a scale.
            rgba = np.stack([2 * heat, 2 * heat - 1, 0 * heat, 0.3 + heat / 2], axis=-1)
            overlay = Image.fromarray((255 * np.clip(rgba, 0, 1)).astype(np.uint8))
            heat_map = _encode_image(_shrink_image(overlay, _MAX_HEAT_MAP_SIZE), "png")
            thumbnail = replace(thumbnail, heat_map=heat_map)
        yield thumbnail


def _map_to_characters(text: str, spans: list[tuple[int, int]], heat: HeatMap) -> HeatMap:
    """Convert a map over tokens, whose character ranges are `spans`, to one over characters."""
    if heat is None or heat.ndim != 1 or len(spans) < len(heat):
        return None
    values = np.zeros(len(text))
    # A convolution has fewer positions than tokens, and each is centered on one.
    for (start, end), value in zip(spans[(len(spans) - len(heat)) // 2 :], heat, strict=False):
        values[start:end] = value
    return values


def _make_text_thumbnail(text: str, heat: HeatMap, center: int | None = None) -> Thumbnail:
    """Show the excerpt around `center` or the peak of `heat`, in segments of equal shade."""
    heat = np.zeros(len(text)) if heat is None else heat
    shades = np.rint(_SHADE_COUNT * heat).astype(int).tolist()
    if center is None:
        center = int(heat.argmax()) if len(heat) else 0
    start = max(0, min(center - _MAX_TEXT_LENGTH // 2, len(text) - _MAX_TEXT_LENGTH))
    stop = min(len(text), start + _MAX_TEXT_LENGTH)
    segments = [("… ", 0)] if start > 0 else []
    for shade, indices in groupby(range(start, stop), shades.__getitem__):
        segments.append(("".join(text[index] for index in indices), shade))
    if stop < len(text):
        segments.append((" …", 0))
    return Thumbnail(segments=[part for part, _ in segments], shades=[s for _, s in segments])


def _load_rows(examples: Examples) -> list[dict[str, str]]:
    table = examples.load_items()
    rows = zip(*map(table.get_cells, table.column_names), strict=True)
    return [dict(zip(table.column_names, map(str, cells), strict=True)) for cells in rows]


def _are_cells_equal(first: str, second: str) -> bool:
    with suppress(ValueError):  # an edit may return 39.0 for 39
        return first == second or float(first) == float(second)
    return False


def _make_row_thumbnails(
    sets: Sequence[Examples], originals: Sequence[Examples | None]
) -> Iterator[Thumbnail]:
    """Show rows with the concept's columns first, and with the original value of an edited cell."""
    rows, changes = list[dict[str, str]](), list[dict[str, str]]()
    for examples, original in zip(sets, originals, strict=True):
        rows += (new_rows := _load_rows(examples))
        for new, old in zip(new_rows, _load_rows(original) if original else new_rows, strict=True):
            changes.append({k: v for k, v in old.items() if not _are_cells_equal(v, new.get(k, v))})
    first_columns = set(sets[0].design.columns).union(*changes)
    for row, changed in zip(rows, changes, strict=True):
        names = sorted(row, key=lambda name: name not in first_columns)[:_MAX_CELL_COUNT]
        yield Thumbnail(
            cells={name: row[name][:_MAX_CELL_LENGTH] for name in names},
            original_cells={k: changed[k][:_MAX_CELL_LENGTH] for k in names if k in changed},
        )


def make_thumbnails(
    runner: ModelRunner | None,
    sets: Sequence[Examples],
    maps: Sequence[HeatMap],
    originals: Sequence[Examples | None],
    is_large: bool = False,
) -> list[Thumbnail]:
    """Return a thumbnail for each example of `sets`. `maps` has an entry for each.

    The first set holds examples of the concept, which fix the scale of the maps. `originals` has
    for each set the examples that it was edited from, or None. `is_large` gives larger images.
    """
    max_image_size = _LARGE_IMAGE_SIZE if is_large else _MAX_IMAGE_SIZE
    reference_count, kind = len(sets[0]), sets[0].kind
    if runner is None or any(examples.kind != kind for examples in sets):
        return [Thumbnail() for _ in maps]
    if kind == "texts":
        items = [item for examples in sets for item in examples.load_items()]
        texts = [text for examples in sets for text in examples.load_texts()]
        maps = list(map(_map_to_characters, texts, map(runner.get_token_spans, items), maps))
        return list(map(_make_text_thumbnail, texts, _normalize_maps(maps, reference_count)))
    if kind == "rows":
        return list(_make_row_thumbnails(sets, originals))
    inputs = [values for examples in sets for values in runner.get_input_arrays(examples)]
    images = [pixels for pixels in map(convert_to_pixels, inputs) if pixels is not None]
    if images and len(images) == len(inputs):
        return list(_make_input_thumbnails(images, maps, reference_count, max_image_size))
    if kind == "images":
        with suppress(InputError):  # raised for pixel values that only `preprocess` can scale
            files = (file for examples in sets for file in examples.load_items())
            return [_make_image_thumbnail(open_image(file), max_image_size) for file in files]
    return [Thumbnail() for _ in maps]


def make_boxed_thumbnails(
    images: Sequence[Array], boxes: Sequence[tuple[slice, slice]]
) -> list[Thumbnail]:
    """Show model inputs (height, width, 3), each with the rows and columns of a box outlined."""
    plain = _make_input_thumbnails(list(images), [None] * len(images), 0, _MAX_IMAGE_SIZE)
    thumbnails = []
    for thumbnail, image, box in zip(plain, images, boxes, strict=True):
        (top, bottom), (left, right) = (
            [index / size for index in indices.indices(size)[:2]]
            for indices, size in zip(box, image.shape[:2], strict=True)
        )
        thumbnails.append(replace(thumbnail, box=[top, left, bottom - top, right - left]))
    return thumbnails


def make_marked_thumbnail(text: str, spans: Sequence[tuple[int, int]]) -> Thumbnail:
    """Show `text` with the character ranges `spans` highlighted.

    A long text is cut to the excerpt around the first span, which may be empty.
    """
    heat = np.zeros(len(text))
    for start, end in spans:
        heat[start:end] = 1
    return _make_text_thumbnail(text, heat, center=min((start for start, _ in spans), default=0))


def _mark_differences(first: str, second: str) -> Iterator[Thumbnail]:
    """Yield a thumbnail of each text, in which the words that the other lacks are highlighted."""
    words = [re.findall(r"\w+\s*|\W", text)[:_MAX_COMPARED_WORD_COUNT] for text in (first, second)]
    first_words, second_words = ([word.strip() for word in side] for side in words)
    matcher = SequenceMatcher(None, first_words, second_words)
    edits = [bounds for tag, *bounds in matcher.get_opcodes() if tag != "equal"]
    for k, text in enumerate((first, second)):
        offsets = [0, *accumulate(map(len, words[k]))]
        spans = [(offsets[bounds[2 * k]], offsets[bounds[2 * k + 1]]) for bounds in edits]
        yield make_marked_thumbnail(text, spans)


def make_pair_thumbnails(
    runner: ModelRunner, examples: Examples, negatives: Examples
) -> tuple[Sequence[Thumbnail], Sequence[Thumbnail]]:
    """Return the thumbnails of both sides of pairs. Words and cells that differ are marked."""
    if examples.kind == negatives.kind == "texts":
        pairs = map(_mark_differences, examples.load_texts(), negatives.load_texts())
        first, second = zip(*pairs, strict=True)
        return first, second
    count = len(examples)
    thumbnails = make_thumbnails(
        runner, [examples, negatives], [None] * 2 * count, [negatives, None]
    )
    return thumbnails[:count], thumbnails[count:]
