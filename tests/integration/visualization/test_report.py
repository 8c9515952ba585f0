"""The report, rendered from tables alone and opened in a browser."""

import io
import itertools
import re

import numpy as np
import pandas as pd
import pytest
from PIL import Image

from cavcore.io.tables import read_table
from cavcore.visualization.report.images import PageImage
from cavcore.visualization.report.report_page import Report

MARKUP = '</td></table><img src=x onerror="console.log(1)"><script>console.log(2)</script>'


def write_report(results, path, images=(), config=None, **tables):
    names = ("findings", "effects", "overlap", "scores", "layers", "examples")
    tables = {name: results.tables[name] for name in names} | tables
    report = Report(results.name, tables, results._report.records, config or results._report.config)
    path.write_text(report.render_page(images, 150, None), encoding="utf-8")
    return path


def read_findings_column(page, number):
    return page.locator(
        f"#table-findings tbody tr:visible td:nth-child({number})"
    ).all_inner_texts()


def test_a_large_study_has_a_heatmap_and_its_table_sorts_and_filters(
    large_results, tmp_path, open_page
):
    page = open_page(write_report(large_results, tmp_path / "report.html"))
    heatmap = page.locator(".map").first
    assert heatmap.locator("tbody td").count() == 24 * 6
    assert heatmap.locator("tbody tr").first.inner_text().split()[:3] == ["concept", "23", "−2.30"]
    assert heatmap.locator("tbody td").first.get_attribute("class") == "down5 associated"
    table = page.locator("#table-findings")
    for is_descending in (False, True):
        table.get_by_role("button", name=re.compile("^effect")).click()
        effects = [
            float(cell.split()[0].replace("−", "-")) for cell in read_findings_column(page, 3)
        ]
        assert len(effects) == 144
        assert effects == sorted(effects, reverse=is_descending)
    table.get_by_role("button", name="concept").click()
    assert read_findings_column(page, 1)[::6] == [f"concept {k}" for k in range(24)]
    table.get_by_role("searchbox").fill("ASSOCIATED  concept")
    associated = large_results.tables["findings"].query("verdict != 'unclear'")
    assert read_findings_column(page, 4) == ["associated"] * len(associated)
    assert table.locator("output").inner_text() == f"{len(associated)} of 144 rows"


@pytest.mark.parametrize("width", [1200, 360])
def test_a_small_study_shows_its_findings_in_the_first_viewport(
    large_results, tmp_path, open_page, width
):
    findings = large_results.tables["findings"].query("`class` == 'class 0'").head(3)
    page = open_page(
        write_report(large_results, tmp_path / "report.html", findings=findings), width
    )
    sentences = page.locator(".findings li:not(.scale) .words")
    assert [text.split(" is ")[0] for text in sentences.all_inner_texts()] == list(findings.concept)
    assert sentences.last.bounding_box()["y"] < 700
    dots = [dot.bounding_box()["x"] for dot in page.locator(".dot").all()]
    assert np.corrcoef(dots, findings.effect)[0, 1] > 0.999
    overview_text = page.inner_text("body").split("How each effect")[0].lower()
    assert not re.search(r"\b(t?cavs?|dom|logistic|hinge)\b", overview_text)
    assert page.evaluate("document.documentElement.scrollWidth") == width


def test_markup_in_names_is_escaped(large_results, tmp_path, open_page):
    tables = {
        name: large_results.tables[name].replace({"concept 23": MARKUP, "class 5": f"k{MARKUP}"})
        for name in ("findings", "effects", "overlap", "scores", "layers", "examples")
    }
    tables["effects"] = tables["effects"].assign(layer=MARKUP)
    texts = {"not_isolated": MARKUP, "adjusted_for": MARKUP, "located_by": MARKUP}
    tables["findings"] = tables["findings"].assign(**texts)
    config = {"model": {"source": "python", "name": f"m{MARKUP}", "weights": MARKUP}}
    path = write_report(large_results, tmp_path / "report.html", config=config, **tables)
    page = open_page(path, 360)
    assert page.locator(".findings b").first.inner_text() == MARKUP
    assert page.locator(".digest dd b").first.inner_text() == MARKUP
    assert page.locator("#models b").inner_text() == f"m{MARKUP}"
    assert read_findings_column(page, 1)[0] == MARKUP
    assert (page.locator("img").count(), page.locator("script").count()) == (0, 1)
    assert page.evaluate("document.documentElement.scrollWidth") == 360


def test_the_report_of_a_very_large_study_is_under_20_mb(large_results, tmp_path):
    names = itertools.product((f"{k} {'&' * 60}" for k in range(250)), map(str, range(110)))
    findings = pd.DataFrame(names, columns=["concept", "class"]).assign(
        **large_results.tables["findings"].iloc[0].drop(["concept", "class"])
    )
    noise = np.random.default_rng(0).integers(256, size=(900, 900), dtype=np.uint8)
    Image.fromarray(noise).save(png := io.BytesIO(), "png")
    images = [PageImage("f", "", "", "effects", k, 99, png.getvalue()) for k in range(1, 30)]
    path = write_report(large_results, tmp_path / "report.html", images, findings=findings)
    assert path.stat().st_size < 20e6
    assert "The figure has 99 pages" in path.read_text()
    assert '<code>results.tables["findings"]</code> has all' in path.read_text()


def test_the_overlap_warning_requires_overlap_at_every_layer(large_results, tmp_path):
    cells = [
        ("a", "b", "l", True),
        ("a", "b", "m", True),
        ("a", "c", "l", True),
        ("a", "c", "m", False),
    ]
    overlap = pd.DataFrame(cells, columns=["concept", "other", "layer", "alike"]).assign(cosine=0.9)
    page = write_report(large_results, tmp_path / "report.html", overlap=overlap).read_text()
    assert "“a” and “b” cannot be told apart" in page
    assert "“a” and “c”" not in page


def make_findings(results, rows):
    """Return a table `findings` with the fields in `rows`, and otherwise those of a real row."""
    defaults = results.tables["findings"].iloc[0].to_dict() | {"from_layer": "", "units": "logits"}
    table = pd.DataFrame([defaults | row for row in rows])
    return table.assign(effect_low=table.effect - 0.1, effect_high=table.effect + 0.1)


@pytest.mark.parametrize("class_count", [1, 400])
def test_the_first_viewport_names_the_model_and_each_concepts_size_evidence_and_layer(
    large_results, tmp_path, open_page, class_count
):
    pasted = {"evidence": "transplanted", "operation": "pasted", "region_share": 0.11}
    rows = [
        {"concept": "noise", "effect": 12.0, "verdict": "unclear", "evidence": "unpaired"},
        {"concept": "grass", "effect": 9.0, "verdict": "raises", "evidence": "unpaired"},
        {"concept": "mark", "effect": 2.0, "verdict": "raises", **pasted},
    ]
    classes = [f"k{k}" for k in range(class_count)]
    findings = make_findings(large_results, [r | {"class": k} for r in rows for k in classes])
    steps = [
        ("mark", "small", 0.5, "raises"),
        ("mark", "insignificant", 2.0, "unclear"),
        ("mark", "nearest", 1.8, "raises"),
        ("mark", "excessive", 7.0, "raises"),
        ("grass", "small", 4.0, "raises"),
        ("grass", "nearest", -9.0, "lowers"),
    ]
    effects = pd.DataFrame(steps, columns=["concept", "layer", "effect", "verdict"])
    effects = effects.merge(pd.DataFrame({"class": classes}), how="cross")
    config = {"model": {"source": "timm", "name": "resnet18"}}
    path = tmp_path / "report.html"
    page = open_page(
        write_report(large_results, path, (), config, findings=findings, effects=effects)
    )
    assert "resnet18, from timm" in page.inner_text("#models")
    entries = page.locator(".digest dd" if class_count > 1 else ".findings .words")
    mark, grass = (entries.nth(k).inner_text() for k in range(2))
    assert re.search(r"^mark raises .* by 2\.00", mark)
    assert "transplanted (pasted over 11% of the image); the layer “nearest” carries it" in mark
    assert re.search(r"^grass is associated with .*9\.00", grass)  # an older table's `raises`
    assert "unpaired; no studied layer carries" in grass
    assert entries.nth(2 if class_count == 1 else 15).bounding_box()["y"] < 750
    if class_count > 1:
        assert "noise" not in page.inner_text(".digest")
        assert page.get_by_text("These are 300 of 400 classes").count() == 1


def test_each_term_is_defined_where_it_first_appears(large_results, tmp_path):
    html = write_report(large_results, tmp_path / "report.html").read_text().split("</style>")[1]
    text = re.sub(r"<(?!dfn>)[^>]*>", " ", html)
    for term in ("negatives", "pool", "gap", "shift", "step", "CAV", "dom"):
        assert re.search(rf"(<dfn>)?\b{term}s?\b", text)[1], term


def test_a_table_finds_negative_numbers_keeps_its_view_on_back_and_has_its_csv(
    large_results, tmp_path, open_page
):
    findings = large_results.tables["findings"].head(3).assign(effect=[-0.398, 0.398, -0.3981])
    findings["concept"] = ["a", "=b", "c"]
    page = open_page(write_report(large_results, tmp_path / "report.html", findings=findings))
    table = page.locator("#table-findings")
    table.locator("summary").click()
    with page.expect_download() as download:
        table.get_by_role("link", name="findings.csv").click()
    pd.testing.assert_frame_equal(read_table(download.value.path()), findings)
    table.get_by_role("searchbox").fill("-0.398")
    for _ in range(2):
        table.get_by_role("button", name="concept").click()
    assert read_findings_column(page, 1) == ["c", "a"]
    (tmp_path / "other.html").write_text("other")
    open_page(tmp_path / "other.html").go_back()
    assert table.get_by_role("searchbox").input_value() == "-0.398"
    assert read_findings_column(page, 1) == ["c", "a"]


def test_a_narrow_dark_page_keeps_notes_in_view_and_figures_at_a_legible_size(
    large_results, tmp_path, open_page
):
    scores = large_results.tables["scores"].head(2).assign(degenerate_fits=[1, 2])
    Image.new("RGB", (1500, 300), "white").save(png := io.BytesIO(), "png")
    images = [PageImage("scores", "", "", "scores", 1, 1, png.getvalue())]
    findings = large_results.tables["findings"].head(2)
    path = write_report(
        large_results, tmp_path / "report.html", images, scores=scores, findings=findings
    )
    page = open_page(path, 390, "dark")
    points_per_image = 72 * 1500 / 150
    assert 7 * page.locator("img").bounding_box()["width"] / points_per_image > 9  # 7 pt, in px
    assert page.evaluate("document.documentElement.scrollWidth") == 390
    assert np.asarray(Image.open(io.BytesIO(page.locator(".plot").screenshot()))).mean() < 80
    assert np.asarray(Image.open(io.BytesIO(page.screenshot()))).mean() < 80
    table = page.locator("#table-scores")
    table.locator("summary").click()
    headers = table.locator("th").all_inner_texts()
    assert "verdict" not in headers
    assert all(" p of " in f" {header}" for header in headers if "p" in header.split())
    table.get_by_role("button", name=re.compile("^class")).dblclick()  # notes move with their rows
    assert table.locator(".note").first.inner_text().strip().startswith("2 of 2 CAVs")
    for offset in (0, 300):
        table.locator(".scroll").evaluate("(element, x) => element.scrollLeft = x", offset)
        box = table.locator(".note p").first.bounding_box()
        assert 0 < box["x"] < box["x"] + box["width"] < 390
