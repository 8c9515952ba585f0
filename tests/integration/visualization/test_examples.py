"""The examples page, opened in a browser."""

import base64
import io
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
import transformers
from PIL import Image
from torch import nn

import cavcore
from cavcore import shapes

MARKUP = "<img src=x onerror=console.log(1)>"


@pytest.fixture(autouse=True)
def skip_figures(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("cavcore.visualization.figures.pages.list_default_pages", lambda tables: [])


def run_small_study(**config):
    defaults = {
        "cav": {"methods": "dom", "runs": 2},
        "significance": {"permutations": 1},
        "variability": {"n_random": 5, "draws": 2, "repeats": 1},
        "classes": {"k": {"index": 1}},
    }
    return cavcore.run_study(**defaults | config)


def decode_pixels(image):
    content = base64.b64decode(image.get_attribute("src").partition(",")[2])
    return np.asarray(Image.open(io.BytesIO(content)), float)


def find_group(page, title):
    return page.locator(".group").filter(has=page.get_by_role("heading", name=title)).first


def test_images_are_shown_with_their_paired_negatives_and_heatmaps(open_page):
    results = run_small_study(
        model=shapes.shortcut_model(),
        layers=["block3"],
        random="bundled:shapes",
        concepts={MARKUP: {"edit": shapes.sticker, "limit": 40}},
    )
    page = open_page(results.report(), 360)
    page.get_by_role("link", name="your own examples").click()
    assert page.locator("h2").inner_text().startswith(MARKUP)
    titles = "Some of its examples", "Their partners"
    edited_images, original_images = (
        map(decode_pixels, find_group(page, title).locator("img").all()) for title in titles
    )
    heatmaps = find_group(page, "Where it is").locator(".heat").all()
    assert len(heatmaps) == 6
    for edited, original, heatmap in zip(edited_images, original_images, heatmaps, strict=True):
        sticker = np.argwhere((edited != original).any(2)).mean(0)
        peak = np.unravel_index(decode_pixels(heatmap)[..., 3].argmax(), (8, 8))
        assert np.abs(4 * np.array(peak) - sticker).max() <= 6
    strongest = results.tables["strongest_examples"].query("end == 'strongest'").file.iloc[0]
    thumbnail = find_group(page, "Strongest in the pool").locator("img").first
    np.testing.assert_array_equal(decode_pixels(thumbnail), Image.open(strongest))
    assert page.locator(".legend .gradient").is_visible()
    assert "grayscale" in thumbnail.evaluate("image => getComputedStyle(image).filter")
    assert thumbnail.bounding_box()["width"] > 120
    page.get_by_label("Enlarge the images").check()
    assert thumbnail.bounding_box()["width"] > 300
    page.get_by_label("Show the heat maps").uncheck()
    assert not heatmaps[0].is_visible()
    largest = results.tables["example_effects"].iloc[0]
    moved = find_group(page, "The pairs that it moves most").locator(".pair").first.inner_text()
    assert float(moved.split()[1].replace("−", "-")) == pytest.approx(largest.effect, abs=0.05)
    assert largest.example in moved
    assert page.evaluate("document.documentElement.scrollWidth") == 360


def test_texts_are_shaded_by_token_and_stay_out_of_the_report(open_page):
    words = ["secret", "red", "green", "blue", "tall", "short", "wide"]
    vocabulary = {w: k for k, w in enumerate(["[PAD]", "[UNK]", "[CLS]", "[SEP]", "zebra", *words])}
    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    network = transformers.BertForSequenceClassification(
        transformers.BertConfig(vocab_size=12, **sizes)
    )
    rng = np.random.default_rng(0)
    texts = [" ".join([MARKUP, *rng.choice(words, 3 + k % 4)]) for k in range(40)]
    Path("pool.txt").write_text("\n\n".join([*texts, f"{texts[0]} zebra zebra"]))
    results = run_small_study(
        model={"module": network, "preprocess": transformers.BertTokenizer(vocab=vocabulary)},
        layers=["bert.encoder.layer.0"],
        random="pool.txt",
        concepts={
            "c": {"edit": lambda text: text.replace("> ", "> Zebra ")},
            "word": {"words": {"tall": "short"}},
        },
    )
    assert "secret" not in results.report().read_text()
    page = open_page(Path("examples.html"))
    for text in find_group(page, "Some of its examples").locator(".text").all():
        assert text.inner_text().startswith(MARKUP)
        darkest = max(text.locator("mark").all(), key=lambda mark: mark.get_attribute("style"))
        assert darkest.inner_text().lower() == "zebra"
    assert "line 81" in find_group(page, "Strongest in the pool").locator("tr").nth(1).inner_text()
    assert not page.locator("img").count()
    section = page.locator("section").last
    sides = section.locator(".pair").first.locator(".text").all()
    marked = [set(" ".join(side.locator("mark").all_text_contents()).split()) for side in sides]
    assert "tall" in marked[0] and "short" in marked[1] and "src" not in marked[0]
    examples, partners = (
        section.locator(".group", has_text=title).locator(".name").first.text_content()
        for title in ("Some of its examples", "Their partners")
    )
    assert partners == f"{examples}, edited"
    strengths = results.locate(
        network, "c", "bert.encoder.layer.0", ["red zebra", "zebra red tall wide"]
    )
    assert list(strengths.argmax(1)) == [2, 1]


def test_rows_are_labeled_by_line_number_or_row_index(open_page):
    frame = pd.DataFrame({"x": np.arange(30.0), "note": MARKUP})
    Path("table.csv").write_text("A title\n\n" + frame.to_csv(index=False))
    model = {"module": nn.Sequential(nn.Linear(1, 3), nn.Linear(3, 2)), "columns": ["x"]}
    for pool, column, number in (("table.csv", "line", 33), (frame, "row", 29)):
        config = {"layers": [0], "concepts": {"c": {"where": {"x": {"min": 20}}}}}
        results = run_small_study(
            model=model, random={"examples": pool, "where": {"x": {"min": 5}}}, **config
        )
        assert (
            results.tables["strongest_examples"].query("end == 'strongest'")[column].iloc[0]
            == number
        )
        assert "onerror" not in results.report("a #1.html").read_text()
        page = open_page(Path("a #1.html"))
        page.get_by_role("link", name="your own examples").click()
        cells = find_group(page, "Strongest in the pool").locator("tr").nth(1).locator("td")
        assert cells.all_inner_texts()[1:] == [f"{column} {number}", "29.0", MARKUP]
        edited, original = (
            find_group(page, title).locator("tr").nth(1)
            for title in ("Some of its examples", "Their partners")
        )
        _, label, x, _ = original.locator("td").all_inner_texts()
        assert edited.locator(".name").inner_text() == f"{label}, edited"
        assert edited.locator("del").all_inner_texts() == [x]
        assert float(edited.locator("ins").inner_text()) >= 20 > float(x)
        page.get_by_role("link", name="The report").click()
        assert "which concepts" in page.title()


def test_an_unrelated_examples_html_is_not_overwritten():
    Path("examples.html").write_text("mine")
    pool = torch.randn(20, 2)
    results = run_small_study(
        model=nn.Sequential(nn.Linear(2, 2)), layers=[0], random=pool, concepts={"c": pool + 1}
    )
    with pytest.raises(cavcore.InputError, match="would be overwritten"):
        results.report()
    assert "examples.html" not in results.report(examples=False).read_text()
    assert Path("examples.html").read_text() == "mine"


def test_the_heatmap_of_a_very_wide_input_is_downsampled(open_page):
    pool = torch.randn(12, 1, 8, 3000)
    network = nn.Sequential(nn.Conv2d(1, 2, 4, 4), nn.AdaptiveAvgPool2d(1), nn.Flatten())
    run_small_study(model=network, layers=[0], random=pool, concepts={"c": pool + 1}).report()
    page = open_page(Path("examples.html"))
    assert decode_pixels(page.locator(".heat").first).shape == (1, 36, 4)


def test_a_layer_that_does_not_separate_the_concept_ranks_no_examples(open_page):
    pool = torch.randn(200, 2, generator=torch.Generator().manual_seed(0))
    concepts = {"weak": {"edit": lambda x: x + 0.2}, "strong": {"edit": lambda x: x + 3}}
    model = nn.Sequential(nn.Identity(), nn.Linear(2, 2))
    results = run_small_study(model=model, layers=[0], random=pool, concepts=concepts)
    assert set(results.tables["strongest_examples"].concept) == {"strong"}
    Path("examples.html").write_text(results._render_examples("report.html"), encoding="utf-8")
    weak, strong = map(str, open_page(Path("examples.html")).locator("section").all_text_contents())
    assert "well enough to rank" in weak and "Strongest in" not in weak
    assert "well enough to rank" not in strong and "Strongest in" in strong
