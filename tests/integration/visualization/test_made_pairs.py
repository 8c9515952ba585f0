"""The pairs that cavcore made, on an examples page that is rendered from records alone."""

import numpy as np
import pandas as pd
import pytest

from cavcore.analyses.galleries import ExampleReference, GalleryExample, PairPreview, Thumbnail
from cavcore.analyses.thumbnails import make_boxed_thumbnails, make_marked_thumbnail
from cavcore.utils.tables import PartialResult
from cavcore.visualization.report.examples_page import render_examples_page

MARKUP = "</table><img src=x onerror=console.log(1)>"


def make_records(concept, operation, thumbnails):
    """Return a concept's gallery, and two pairs whose sides show `thumbnails`."""
    records = [
        GalleryExample(
            *(False, 0.9, False, kind, kind, concept, ExampleReference(1.0, row=0), thumbnails[0]),
            layer="l",
            concept=concept,
        )
        for kind in ("sample", "negatives")
    ]
    sides = ("source", "with", "without")[-len(thumbnails) :]
    return records + [
        PairPreview(pair, side, operation, MARKUP, MARKUP, pair - 0.5, thumbnail, concept=concept)
        for pair in range(2)
        for side, thumbnail in zip(sides, thumbnails, strict=True)
    ]


def write_page(directory, records, concepts, effects=()):
    table = pd.DataFrame(effects, columns=["concept", "class", "example", "effect"])
    page = render_examples_page("s", {"": [PartialResult(records)]}, table, concepts)
    (path := directory / "examples.html").write_text(page, encoding="utf-8")
    return path


def test_pasted_pairs_are_side_by_side_with_their_regions_outlined(tmp_path, open_page):
    boxes = [(slice(8, 16), slice(np.int64(30), None))] * 3
    records = make_records("c", "pasted", make_boxed_thumbnails(np.ones((3, 32, 40, 3)), boxes))
    effects = [("c", "a", "x", 0.0), ("c", "b", MARKUP, -4), ("c", "b", "z", 2), ("d", "b", "x", 9)]
    page = open_page(write_page(tmp_path, records, ["c"], effects), 390)
    pair = page.locator(".pair").first
    assert pair.locator("b").all_inner_texts() == ["−0.50", "source", "with it", "without it"]
    images = [image.bounding_box() for image in pair.locator("img").all()]
    assert len({image["y"] for image in images}) == 1
    image, box = images[1], pair.locator(".box").nth(1).bounding_box()
    for offset, size, expected in (("x", "width", 0.75), ("y", "height", 0.25)):
        assert (box[offset] - image[offset]) / image[size] == pytest.approx(expected, abs=0.01)
        assert box[size] / image[size] == pytest.approx(0.25, abs=0.01)
    ranking = page.locator(".rankings td").all_inner_texts()
    assert [cell.strip() for cell in ranking] == [MARKUP, "−4.00", "z", "+2.00"]
    assert page.evaluate("document.documentElement.scrollWidth") == 390


def test_both_sides_of_a_long_text_show_the_excerpt_of_the_removed_span(tmp_path, open_page):
    prefix, suffix = f"{'a ' * 900}{MARKUP} won an ", f" today{' z' * 900}"
    thumbnails = [
        make_marked_thumbnail(prefix + span + suffix, [(len(prefix), len(prefix + span))])
        for span in ("Oscar", "")
    ]
    page = open_page(write_page(tmp_path, make_records("c", "removed", thumbnails), ["c"]), 390)
    pair = page.locator(".pair").first
    with_span, without_span = pair.locator(".text").all_inner_texts()
    assert f"{MARKUP} won an Oscar today" in with_span
    assert f"{MARKUP} won an today" in without_span
    assert pair.locator("mark").all_inner_texts() == ["Oscar"]
    box = pair.locator(".text").first.bounding_box()
    assert box["x"] + box["width"] <= 390
    assert not page.locator("img").count()


def test_the_page_of_a_very_large_study_is_truncated_below_20_mb(tmp_path):
    concepts, thumbnails = [f"c{k}" for k in range(40)], [Thumbnail(bytes(60_000))] * 3
    records = [row for name in concepts for row in make_records(name, "pasted", thumbnails)]
    path = write_page(tmp_path, records, concepts)
    assert 10e6 < path.stat().st_size < 20e6
    assert "this page has no room" in path.read_text()
