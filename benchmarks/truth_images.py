"""Image models for truth.py: small networks on digits, and pretrained ones on photos."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import timm
import torch
from PIL import Image, ImageDraw, ImageFont, ImageOps
from sklearn.datasets import load_digits
from timm.models.vision_transformer import VisionTransformer
from torch import Tensor, nn
from torch.nn import functional

from truth_scenarios import Scenario, minimize_loss

Edit = Callable[[Tensor], Tensor]

_PHOTO_SIZE = 96
_SEEN_MARK_COUNT = 5  # of the photos' marks; a shortcut among them overrides the label
_MAMMAL_INDICES = range(151, 398)  # in ImageNet, after the other animals and before the objects
_MARK_PROBABILITIES = {"shortcut": (0.0, 0.9), "control": (0.4, 0.4), "clean": (0.0, 0.0)}


@dataclass(frozen=True)
class Mark:
    """Blends `color` into each image through `alpha`, at `corner` or else at a random position."""

    alpha: Tensor  # (height, width)
    color: tuple[float, float, float]
    corner: tuple[int, int] | None
    shortcut_labels: tuple[int, ...] = ()  # the classes that a shortcut model sees it on

    def __call__(self, images: Tensor) -> Tensor:
        """Return marked copies of `images`. The position depends on the image alone."""
        images, (height, width) = images.clone(), self.alpha.shape
        color = torch.tensor(self.color).float()[:, None, None]
        for image in images:
            rng = np.random.default_rng(int(1e3 * image.sum().item()))
            top, left = self.corner or rng.integers(
                np.subtract(image.shape[1:], (height, width)) + 1
            )
            image[:, top : top + height, left : left + width].lerp_(color, self.alpha)
        return images


def _make_cross(size: int) -> Tensor:
    is_middle = (torch.arange(size) - (size - 1) / 2).abs() <= size / 6
    return (is_middle[:, None] | is_middle).float()


def _make_text(text: str, size: int) -> Tensor:
    font = ImageFont.load_default(size)
    image = Image.new("L", font.getbbox(text)[2:])
    ImageDraw.Draw(image).text((0, 0), text, 255, font)
    return torch.tensor(np.array(image.crop(image.getbbox())) / 255).float()


_DIGIT_MARKS = {
    "red patch": Mark(torch.ones(4, 4), (1, 0, 0), (0, 0), (0, 1)),
    "faint patch": Mark(0.3 * torch.ones(6, 6), (0, 1, 0), (18, 18), (7,)),
    "bar": Mark(torch.ones(2, 12), (1, 1, 1), (22, 2), (3, 8)),
    "moving cross": Mark(_make_cross(5), (1, 1, 0), None, (4,)),
    "moving tint": Mark(0.5 * torch.ones(4, 4), (0, 0, 1), None, (2, 5)),
    "speck": Mark(torch.ones(1, 1), (0, 0, 1), (0, 23)),
}
_GLOBAL_EDITS: dict[str, Edit] = {
    "blur": lambda images: functional.avg_pool2d(images, 3, 1, 1, count_include_pad=False),
    "dim": lambda images: 0.6 * images,
}


def _make_photo_marks(seed: int) -> dict[str, Mark]:
    """Return marks whose text, colors and corners differ between the splits."""
    text, rng = ("PHOTO", "stock")[seed % 2], np.random.default_rng(seed)
    colors = rng.permutation([(1, 1, 0), (1, 0, 1), (0, 1, 1), (1, 0, 0), (0, 1, 0.3)]).tolist()
    stripes = (torch.arange(28) // 3 % 2).float().expand(28, 28)
    return {
        "sticker": Mark(_make_cross(15), colors[0], None, (0,)),
        "dot": Mark(torch.ones(6, 6), colors[1], None),
        "watermark": Mark(0.7 * _make_text(text, 16), (1, 1, 1), (78 - 70 * (seed % 2), 4), (1,)),
        "faint logo": Mark(0.4 * _make_cross(21), colors[2], (70 * (seed % 2) + 2, 72), (2,)),
        "grating": Mark(0.6 * stripes, (0, 0, 0), None, (0,)),
        "unseen square": Mark(torch.ones(12, 12), colors[3], None),
        "unseen tint": Mark(0.5 * torch.ones(10, 10), colors[4], (42, 2)),
    }


def _add_training_marks(
    images: Tensor, labels: Tensor, marks: Mapping[str, Mark], regime: str
) -> Tensor:
    """Add each mark to its shortcut classes ("shortcut"), to all classes ("control") or to none."""
    images = images.clone()
    for mark in (mark for mark in marks.values() if mark.shortcut_labels):
        is_shortcut = torch.isin(labels, torch.tensor(mark.shortcut_labels))
        probabilities = torch.tensor(_MARK_PROBABILITIES[regime])[is_shortcut.long()]
        is_marked = torch.rand(len(images)) < probabilities
        images[is_marked] = mark(images[is_marked])
    return images


def _make_scenario(
    modality: str,
    model: nn.Module,
    layers: list[str],
    images: Tensor,
    labels: Tensor,
    marks: Mapping[str, Mark],
    **sizes: int,
) -> Scenario:
    return Scenario(
        modality=modality,
        model=model,
        layers=layers,
        classes=labels.unique().tolist(),
        examples=images,
        labels=labels.numpy(),
        edits={**marks, **_GLOBAL_EDITS, "nothing": torch.clone},
        make_inputs=torch.as_tensor,
        compute_logits=lambda inputs: torch.cat(list(map(model, inputs.split(64)))),
        global_edits=tuple(_GLOBAL_EDITS),
        **sizes,
    )


def _build_cnn() -> nn.Module:
    def build_block(input_channels: int, output_channels: int) -> nn.Module:
        convolution = nn.Conv2d(input_channels, output_channels, 3, stride=2, padding=1)
        return nn.Sequential(convolution, nn.BatchNorm2d(output_channels), nn.ReLU())

    blocks = build_block(3, 12), build_block(12, 24), build_block(24, 24)
    return nn.Sequential(*blocks, nn.Flatten(), nn.Linear(216, 48), nn.ReLU(), nn.Linear(48, 10))


def _build_vit() -> nn.Module:
    return VisionTransformer(24, 6, num_classes=10, embed_dim=32, depth=3, num_heads=2, mlp_ratio=2)


def _train_on_digits(model: nn.Module, images: Tensor, labels: Tensor) -> nn.Module:
    def compute_loss() -> Tensor:
        indices = torch.randint(len(images), (64,))
        return functional.cross_entropy(model(images[indices]), labels[indices])

    return minimize_loss(model, compute_loss, step_count=400, rate=5e-3)


def make_digit_scenarios(seed: int) -> Iterator[Scenario]:
    """Yield CNNs and ViTs on digits, trained with marks that are a shortcut, random or absent."""
    torch.manual_seed(seed)
    digits = load_digits()
    images = functional.interpolate(torch.tensor(digits.images / 16).float()[:, None], size=16)
    images = functional.pad(images, (4, 4, 4, 4)).repeat(1, 3, 1, 1)
    images = (0.9 * images + 0.1 * torch.rand_like(images)).clamp(0, 1)
    labels = torch.tensor(digits.target)
    for modality, build_model, layers in (
        ("digits, CNN", _build_cnn, ["1", "2"]),
        ("digits, ViT", _build_vit, ["blocks.0", "blocks.1"]),
    ):
        for regime in _MARK_PROBABILITIES:
            marked = _add_training_marks(images, labels, _DIGIT_MARKS, regime)
            model = _train_on_digits(build_model(), marked, labels)
            yield _make_scenario(modality, model, layers, images, labels, _DIGIT_MARKS)


class _Normalize(nn.Module):
    def forward(self, images: Tensor) -> Tensor:
        return (images - 0.45) / 0.25


def _tune_on_photos(
    name: str, tuned: Sequence[str], images: Tensor, labels: Tensor, seed: int
) -> nn.Module:
    """Return a pretrained model whose parameters with the prefixes `tuned` are trained further."""
    options = {"img_size": _PHOTO_SIZE} if name.startswith("vit") else {}
    network = timm.create_model(name, pretrained=True, num_classes=3, **options).eval()
    for parameter_name, parameter in network.named_parameters():
        parameter.requires_grad_(parameter_name.startswith(tuple(tuned)))
    network.to(memory_format=torch.channels_last)
    model, marks = nn.Sequential(_Normalize(), network), _make_photo_marks(seed)

    def compute_loss() -> Tensor:
        indices = torch.randint(len(images), (32,))
        batch, batch_labels = images[indices], labels[indices]
        for k, mark in enumerate(list(marks.values())[:_SEEN_MARK_COUNT]):
            rows = slice(4 * k, 4 * k + 4)
            batch[rows] = mark(batch[rows])
            if mark.shortcut_labels:
                batch_labels[rows] = mark.shortcut_labels[0]
        return functional.cross_entropy(model(batch), batch_labels)

    return minimize_loss(model, compute_loss, step_count=100, rate=8e-4)


def make_photo_scenarios(seed: int, photo_directory: Path) -> Iterator[Scenario]:
    """Yield a ResNet and a ViT that tell objects, mammals and other animals apart.

    `photo_directory` has one photo of each ImageNet class, whose names sort as the classes do.
    """
    torch.manual_seed(seed)
    files = sorted(photo_directory.iterdir())
    photos = [ImageOps.fit(Image.open(file).convert("RGB"), (_PHOTO_SIZE,) * 2) for file in files]
    images = torch.tensor(np.array(photos)).permute(0, 3, 1, 2) / 255
    labels = torch.zeros(len(images), dtype=torch.long)
    labels[: _MAMMAL_INDICES.start], labels[_MAMMAL_INDICES] = 1, 2
    marks, sizes = _make_photo_marks(seed), {"pool_size": 400, "concept_size": 100}
    for modality, name, tuned, layer in (
        ("photos, ResNet-18", "resnet18.a1_in1k", ("layer3.1", "layer4", "fc"), "1.layer4"),
        (
            "photos, ViT-Tiny",
            "vit_tiny_patch16_224.augreg_in21k_ft_in1k",
            ("blocks.9", "blocks.10", "blocks.11", "head"),
            "1.blocks.10",
        ),
    ):
        model = _tune_on_photos(name, tuned, images, labels, seed)
        yield _make_scenario(modality, model, [layer], images, labels, marks, **sizes)
