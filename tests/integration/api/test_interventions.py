"""The numerical results and the errors of `steer`, `erase` and `locate`."""

import copy
import random
from functools import cache

import numpy as np
import pytest
import torch
from PIL import Image
from timm.models.vision_transformer import VisionTransformer
from torch import nn
from torchvision.transforms.functional import to_tensor

import cavcore
from cavcore import InputError, shapes
from in_memory_studies import draw_normal, run_paired_study

ONE_CLASS_OPTIONS = {"classes": {"k": {"index": 1}}, "effects": {"examples": 8}}


class TwiceCalledRnn(nn.Module):
    """A model whose layer runs twice, and returns a tuple with the batch on the second axis."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.rnn, self.head = nn.RNN(6, 6), nn.Linear(6, 2)

    def forward(self, x, attention_mask=None):
        self.hidden = self.rnn(self.rnn(x.transpose(0, 1))[0])[0].transpose(0, 1)
        return self.head(self.hidden.tanh().sum(1))


def run_rnn_study(pooling):
    net, pool = TwiceCalledRnn(), draw_normal(60, 5, 6, seed=1)
    return net, pool, run_paired_study(net, "rnn", pooling, pool + 1, pool, call=2)


get_rnn_study = cache(run_rnn_study)  # for tests that do not modify the model


def compute_hidden(net, *inputs):
    net(*inputs)
    return net.hidden.detach()


POOLING_FUNCTIONS = {
    "flatten": lambda values: values,
    "mean": lambda values: values.mean(1),
    "max": lambda values: values.amax(1),
    "cls": lambda values: values[:, 0],
    "last": lambda values: values[:, -1],
}


@pytest.mark.parametrize("pooling", POOLING_FUNCTIONS)
def test_steering_adds_the_shift_and_gives_the_measured_effect(pooling):
    net, pool, results = get_rnn_study(pooling)
    pool_positions, before = POOLING_FUNCTIONS[pooling], net(pool).diff()
    shift = (
        pool_positions(compute_hidden(net, pool + 1)) - pool_positions(compute_hidden(net, pool))
    ).mean(0)
    expected = pool_positions(compute_hidden(net, pool)) - 2.5 * shift
    with results.steer(net, "c", "rnn (call 2)", -2.5):
        torch.testing.assert_close(pool_positions(compute_hidden(net, pool)), expected)
    with results.steer(net, "c", "rnn (call 2)"):
        change = (net(pool).diff() - before).mean().item()
    assert change == pytest.approx(results.tables["effects"].effect.item(), rel=1e-4)


@pytest.mark.parametrize("pooling", POOLING_FUNCTIONS)
def test_erasing_leaves_no_difference_of_means(pooling):
    net, pool, results = get_rnn_study(pooling)
    pool_positions = POOLING_FUNCTIONS[pooling]

    def compute_shift():
        concept, negatives = (pool_positions(compute_hidden(net, x)) for x in (pool + 1, pool))
        return (concept - negatives).mean(0)

    before = compute_shift().norm()
    with results.erase(net, "c", ["rnn (call 2)"]):
        assert compute_shift().norm() < (0.15 if pooling == "flatten" else 1e-4) * before


def test_steering_skips_padding():
    net, pool, results = get_rnn_study("last")
    mask = torch.tensor([[1, 1, 1, 0, 0], [0, 1, 1, 1, 1]])
    for positions, expected in (("pooled", torch.eye(5)[[2, 4]]), ("all", mask)):
        before = compute_hidden(net, pool[:2], mask)
        with results.steer(net, "c", "rnn (call 2)", positions=positions):
            assert ((compute_hidden(net, pool[:2], mask) != before).any(2) == expected.bool()).all()


def test_model_and_its_copies_are_restored_after_an_error():
    net, pool, results = run_rnn_study("mean")
    before = net(pool).detach()
    del net.hidden
    with pytest.raises(KeyError), results.erase(net, "c", "rnn (call 2)"):
        duplicate = copy.deepcopy(net)
        net(pool).sum().backward()  # the edited model can be trained
        raise KeyError
    assert not any(m._forward_hooks or m._forward_pre_hooks for m in net.modules())
    assert net.training
    for model in (net, duplicate):
        assert torch.equal(model(pool), before)


@pytest.fixture(scope="module")
def sticker_study():
    """Return the shortcut model, its study, and held-out images without and with stickers."""
    net = shapes.shortcut_model()
    images = [Image.open(file) for file in sorted(shapes.FOLDER.glob("*/*.png"))]
    concepts = {"sticker": {"edit": shapes.sticker}}
    results = cavcore.run_study(
        model=net,
        layers=["block3", "block4"],
        random=images[::2],
        concepts=concepts,
        **ONE_CLASS_OPTIONS,
    )
    random.seed(0)
    original = torch.stack([to_tensor(image) for image in images[1::2]])
    return net, results, original, torch.stack([to_tensor(shapes.sticker(i)) for i in images[1::2]])


def test_erasing_removes_a_known_shortcut(sticker_study):
    net, results, original, edited = sticker_study

    def measure_effect_and_errors():
        log_odds = net(original).diff().ravel()
        is_square = torch.arange(100) >= 50
        effect = (net(edited).diff().ravel() - log_odds).mean()
        return effect, ((log_odds > 0) != is_square).sum()

    effect, errors = measure_effect_and_errors()
    with results.erase(net, "sticker", "block4"):
        residual, erased_errors = measure_effect_and_errors()
    assert effect > 2
    assert abs(residual) < 0.2 * effect
    assert erased_errors <= errors + 2


def test_locating_a_sticker(sticker_study):
    net, results, original, edited = sticker_study
    maps = results.locate(net, "sticker", "block3", edited)
    covered = nn.functional.max_pool2d((edited != original).any(1).float(), 5, 4, 2).flatten(1)
    assert maps.shape == (100, 8, 8)
    assert covered[range(100), maps.reshape(100, -1).argmax(1)].mean() >= 0.95
    assert maps.mean() == pytest.approx(1, abs=0.2)
    assert results.locate(net, "sticker", net.block3, original).mean() == pytest.approx(0, abs=0.1)


@pytest.mark.parametrize("pooling", ["flatten", "mean", "cls"])
def test_locating_a_patch_in_a_vision_transformer(pooling):
    torch.manual_seed(0)
    net = VisionTransformer(32, 8, num_classes=2, embed_dim=48, depth=2, num_heads=2)
    original, patch_indices = torch.randn(120, 3, 32, 32) / 2, torch.randint(16, (120,))
    edited = original.clone()
    for image, patch_index in zip(edited, patch_indices, strict=True):
        image[0, patch_index // 4 * 8 :, patch_index % 4 * 8 :][:8, :8] = 2
    keys = {"layers": ["blocks.0"], "pooling": pooling, "random": original[:80]}
    results = cavcore.run_study(model=net, concepts={"c": edited[:80]}, **keys, **ONE_CLASS_OPTIONS)
    maps = results.locate(net, "c", "blocks.0", edited[80:])
    assert maps.shape == (40, 17)
    assert np.mean(maps[:, 1:].argmax(1) == patch_indices[80:].numpy()) >= 0.95


def test_concept_with_a_zero_shift_is_neither_erased_nor_located(sticker_study):
    net, _, original, _ = sticker_study
    keys = {"layers": ["block3"], "random": original, "concepts": {"c": {"edit": lambda x: x}}}
    results, before = cavcore.run_study(model=net, **keys, **ONE_CLASS_OPTIONS), net(original)
    with results.erase(net, "c", "block3"):
        assert torch.equal(net(original), before)
        assert net(original[:0]).shape == (0, 2)
    assert not results.locate(net, "c", "block3", original).any()
    assert list(results.tables["findings"].iloc[0][["effect", "largest_change"]]) == [0, 0]
    assert "No example moved by more than 0," in repr(results)


def test_invalid_arguments_raise_input_error(sticker_study):
    net, results, original, _ = sticker_study
    head_results = cavcore.run_study(
        model=net,
        layers=["head"],
        random=original,
        concepts={"c": original + 1},
        **ONE_CLASS_OPTIONS,
    )

    def run_edited(
        method, module=net, concept="sticker", layer="block3", inputs=original, **options
    ):
        with method(module, concept, layer, **options) as edited_model:
            edited_model(inputs)

    for call, message in [
        (lambda: run_edited(results.steer, concept="stiker"), "Did you mean 'sticker'"),
        (lambda: run_edited(results.steer, layer="block1"), "The study has no layer"),
        (lambda: run_edited(results.steer, strength=np.nan), "finite number"),
        (lambda: run_edited(results.steer, positions="last"), "'pooled' or"),
        (lambda: run_edited(results.steer, module="net"), "torch.nn.Module"),
        (lambda: run_edited(results.erase, module=net.head), "The model has no layer"),
        (lambda: run_edited(results.erase, model="a"), "leave out model="),
        (lambda: run_edited(results.erase, inputs=original[:, :, :16]), "need pooling"),
        (lambda: results.locate(net, "sticker", "block3", ["a text"]), "preprocess="),
        (lambda: head_results.locate(net, "c", "head", original), "no positions"),
    ]:
        with pytest.raises(InputError, match=message):
            call()
