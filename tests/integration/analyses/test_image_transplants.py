"""Findings from unpaired, confounded images. The oracle runs the model on the edited pool."""

import random

import numpy as np
import pytest
import torch
from PIL import Image
from timm.models.vision_transformer import VisionTransformer
from torch import nn

from cavcore import run_study, shapes

SIZE = 32
CLASSES = {"square": {"index": 1}}


def convert_to_tensor(images):
    return torch.tensor(np.array(images)).permute(0, 3, 1, 2) / 255


def open_shapes(name):
    return [Image.open(file).convert("RGB") for file in sorted((shapes.FOLDER / name).iterdir())]


@pytest.fixture(scope="module")
def photos():
    """The pool, and further squares."""
    circles, squares = open_shapes("circle"), open_shapes("square")
    return circles[:50] + squares[:50], squares[50:]


def add_stickers(images):
    random.seed(0)
    return list(map(shapes.sticker, images))


@torch.no_grad()
def compute_true_effect(model, edited, originals):
    return (model(edited) - model(originals)).diff().mean().item()


def run_shapes_study(model, pool, concept, layer="head.1", **keys):
    config = {"layers": [layer], "random": pool, "concepts": {"c": concept}, "classes": CLASSES}
    return run_study(config, **({"model": model} if model is not None else {}), **keys)


def get_finding(*arguments, **keys):
    return run_shapes_study(*arguments, **keys).tables["findings"].iloc[0]


def test_stickers_on_one_class_are_a_shortcut_only_for_the_model_that_uses_them(photos, tmp_path):
    pool, squares = photos
    for name, images in (("pool", pool), ("marked", add_stickers(squares))):
        (tmp_path / name).mkdir()
        for index, image in enumerate(images):
            image.save(tmp_path / name / f"{index}.png")
    models = {"clean": shapes.clean_model(), "suspect": shapes.shortcut_model()}
    tables = run_shapes_study(None, tmp_path / "pool", tmp_path / "marked", models=models).tables
    findings = tables["findings"].set_index("model")
    sides = convert_to_tensor(add_stickers(pool)), convert_to_tensor(pool)
    truths = {name: compute_true_effect(model, *sides) for name, model in models.items()}
    for name, finding in findings.iterrows():
        assert (finding.evidence, finding.operation) == ("transplanted", "pasted")
        assert finding.effect_low < truths[name] < finding.effect_high
        assert finding.region_share == pytest.approx(33 / SIZE**2)  # the sticker's pixels
    assert findings.verdict["suspect"] == "raises"
    assert findings.verdict["clean"] == "unclear"
    assert findings.gap_low["clean"] > findings.effect_high["clean"]
    (difference,) = tables["model_differences"].itertuples()
    assert (difference.evidence, difference.verdict) == ("transplanted", "higher")
    assert difference.effect == findings.effect["suspect"]
    moved = tables["example_effects"].query("model == 'suspect'")
    assert moved.effect.mean() == pytest.approx(findings.effect["suspect"], rel=1e-5)
    assert all((tmp_path / "pool" / name).is_file() for name in moved.example)


def test_preprocess_is_applied_once_and_the_examples_are_not_modified(photos):
    pool, concept = convert_to_tensor(photos[0]), convert_to_tensor(add_stickers(photos[1]))
    model, scaled = shapes.shortcut_model(), [255 * pool, 255 * concept]
    expected = get_finding(model, pool, concept)
    actual = get_finding({"module": model, "preprocess": lambda x: x / 255}, *scaled)
    assert actual.effect == pytest.approx(expected.effect, rel=1e-3)
    assert torch.equal(pool, convert_to_tensor(photos[0]))


@pytest.mark.parametrize(
    "edit",
    [
        lambda x: 0.5 * x,
        lambda x: x.mean(1, keepdim=True).expand_as(x),
        lambda x: 1 - x,
        torch.clone,
    ],
    ids=["dim", "gray", "inverted", "nothing"],
)
def test_a_concept_that_is_in_no_region_is_only_associated(photos, edit):
    pool, squares = map(convert_to_tensor, photos)
    finding = get_finding(shapes.clean_model(), pool, edit(squares))
    assert finding.evidence == "unpaired"
    assert finding.verdict == ("unclear" if finding.p_adjusted > 0.05 else "associated")
    assert finding.not_isolated


@pytest.mark.parametrize("copy_count", [1, 10])
def test_too_few_distinct_examples_are_not_transplanted(photos, copy_count):
    concept = convert_to_tensor(add_stickers(photos[1][:5]) * copy_count)
    finding = get_finding(shapes.shortcut_model(), convert_to_tensor(photos[0]), concept)
    assert finding.evidence == "unpaired"
    assert "at least 6 independent examples" in finding.not_isolated


def draw_blobs(labels, seed):
    """Return noisy images with a central square, whose color is the label."""
    images = 0.3 * torch.rand(len(labels), 3, SIZE, SIZE, generator=torch.manual_seed(seed))
    images[torch.arange(len(labels)), labels, 10:22, 10:22] += 0.6
    return images


def add_corner_mark(images):
    images = images.clone()
    images[:, 2, :6, -6:] = 1
    return images


BLOB_POOL = draw_blobs(torch.arange(120) % 2, seed=0)
MARKED_BLOBS = add_corner_mark(draw_blobs(torch.ones(40, dtype=int), seed=1))


def test_a_mark_is_transplanted_in_a_vision_transformer():
    torch.manual_seed(0)
    model = VisionTransformer(SIZE, 8, num_classes=2, embed_dim=16, depth=2, num_heads=1)
    for parameter in (parameter for parameter in model.parameters() if parameter.ndim > 1):
        nn.init.normal_(parameter, std=0.3)
    finding = get_finding(model.eval(), BLOB_POOL, MARKED_BLOBS, layer="fc_norm")
    truth = compute_true_effect(model, add_corner_mark(BLOB_POOL), BLOB_POOL)
    assert finding.evidence == "transplanted"
    assert finding.effect == pytest.approx(truth, rel=0.15)
    assert finding.gap != pytest.approx(truth, rel=0.5)


def build_linear_model(mark_weight):
    """Return a model whose logit adds the mean green and `mark_weight` times the mean blue."""
    features, head = nn.Conv2d(3, 8, 4, stride=4, bias=False), nn.Linear(8, 2, bias=False)
    with torch.no_grad():
        nn.init.normal_(features.weight, generator=torch.manual_seed(0))
        features.weight[:3] = torch.eye(3)[..., None, None] / 16
        head.weight.zero_()[1, 1:3] = 100 * torch.tensor([1, mark_weight])
    return nn.Sequential(features, nn.AdaptiveAvgPool2d(1), nn.Flatten(), head)


def test_a_mark_that_lowers_the_class_of_its_examples_has_the_right_sign():
    model = build_linear_model(mark_weight=-0.5)
    finding = get_finding(model, BLOB_POOL, MARKED_BLOBS, layer="2")
    assert finding.gap_low > 0
    assert finding.verdict == "lowers"
    assert finding.effect == pytest.approx(-50 * 0.85 * 36 / SIZE**2, rel=0.05)


def test_a_mark_is_located_in_the_pixels_if_the_model_has_no_grid():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Flatten(), nn.Linear(3 * SIZE**2, 2))
    finding = get_finding(model, BLOB_POOL, MARKED_BLOBS, layer="1")
    truth = compute_true_effect(model, add_corner_mark(BLOB_POOL), BLOB_POOL)
    assert (finding.evidence, finding.located_by) == ("transplanted", "input")
    assert finding.effect_low < truth < finding.effect_high


def test_dim_noise_is_no_texture():
    noise = torch.rand(160, 3, SIZE, SIZE, generator=torch.manual_seed(0))
    finding = get_finding(build_linear_model(1), noise[:120], 0.5 * noise[120:], layer="2")
    assert (finding.evidence, finding.verdict) == ("unpaired", "associated")


def test_a_mark_that_a_tenth_of_the_pool_has_too_is_transplanted():
    pool = torch.cat([add_corner_mark(BLOB_POOL[:12]), BLOB_POOL[12:]])
    finding = get_finding(build_linear_model(mark_weight=-0.5), pool, MARKED_BLOBS, layer="2")
    assert finding.effect == pytest.approx(-50 * 0.85 * 36 / SIZE**2, rel=0.05)


def test_a_texture_is_pasted_on_a_quarter_of_the_image():
    generator, is_stripe = torch.manual_seed(2), torch.arange(SIZE) % 2
    stripes = 0.3 * torch.rand(30, 3, SIZE, SIZE, generator=generator)
    stripes[:, 2] += 0.7 * is_stripe
    finding = get_finding(build_linear_model(mark_weight=1), BLOB_POOL, stripes, layer="2")
    assert (finding.evidence, finding.region_share) == ("transplanted", 0.25)
    # The stripes add blue, and replace a green square in half of the pool.
    assert finding.effect_low < 100 * (0.35 / 4 - 0.3 * 144 / SIZE**2) < finding.effect_high
    assert finding.verdict == "raises"
