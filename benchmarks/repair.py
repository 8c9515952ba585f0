"""Accuracy of `erase` and `locate` for a mark that is added to photos."""

from functools import cache
from pathlib import Path

import numpy as np
import timm
import torch
from torch import Tensor, nn
from torchvision import transforms

import cavcore
from cavcore.datasets.images import open_image
from harness import Config, format_table

ANIMAL_CLASS_COUNT = 398  # ImageNet's first classes are the animals
MARK_SIZE_DIVISOR = 5  # the width of an image divided by that of its mark
STEP_COUNT, BATCH_SIZE, TRAINING_SIZE = 100, 32, 600
BASE_CONFIG = {"effects": {"examples": 2}, "classes": {"animal": {"index": 1}}}


@cache
def load_photos(image_directory: Path, size: int) -> tuple[Tensor, Tensor]:
    """Return one photo of each ImageNet class in random order, and labels with 1 for animals."""
    steps = [transforms.Resize(size), transforms.CenterCrop(size), transforms.ToTensor()]
    transform = transforms.Compose([*steps, transforms.Normalize(0.45, 0.25)])
    files = sorted((image_directory / "random").iterdir())
    inputs = torch.stack([transform(open_image(file)) for file in files])
    order = torch.randperm(len(inputs), generator=torch.Generator().manual_seed(0))
    return inputs[order], (order < ANIMAL_CLASS_COUNT).long()


def add_marks(inputs: Tensor, is_moving: bool, seed: int = 0) -> tuple[Tensor, np.ndarray]:
    """Return `inputs` with a checkered patch, and each patch's top left corner as (y, x).

    The patch is at a random location if `is_moving`, and otherwise in the top left corner.
    """
    inputs, size = inputs.clone(), inputs.shape[-1] // MARK_SIZE_DIVISOR
    corners = np.full((len(inputs), 2), 2)
    if is_moving:
        corners = np.random.default_rng(seed).integers(inputs.shape[-1] - size, size=corners.shape)
    stripes = torch.arange(size) * 4 // size
    patch = ((stripes[:, None] + stripes) % 2 * 4.0 - 2) * torch.tensor([1, -1, 1])[:, None, None]
    for image, (y, x) in zip(inputs, corners, strict=True):
        image[:, y : y + size, x : x + size] = patch
    return inputs, corners


def make_concepts(inputs: Tensor, is_moving: bool) -> Config:
    """Return the mark as a paired concept and as an unpaired one."""
    examples = add_marks(inputs, is_moving)[0]
    return {
        "paired": {"examples": examples, "negatives": inputs, "paired": True},
        "unpaired": examples,
    }


def train_shortcut_model(inputs: Tensor, labels: Tensor, is_moving: bool) -> nn.Module:
    """Fine-tune a ResNet-18 on photos in which 90% of the animals, and no objects, are marked."""
    torch.manual_seed(0)
    model = timm.create_model("resnet18.a1_in1k", pretrained=True, num_classes=2)
    optimizer = torch.optim.AdamW(model.parameters(), 1e-3)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 1e-3, total_steps=STEP_COUNT)
    for step in range(STEP_COUNT):
        indices = torch.randint(len(inputs), (BATCH_SIZE,))
        is_marked = (labels[indices] == 1) & (torch.rand(BATCH_SIZE) < 0.9)
        marked = add_marks(inputs[indices], is_moving, step)[0]
        batch = torch.where(is_marked[:, None, None, None], marked, inputs[indices])
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(batch), labels[indices]).backward()
        optimizer.step()
        schedule.step()
    return model.eval()


@torch.no_grad()
def evaluate_model(
    model: nn.Module, inputs: Tensor, labels: Tensor, is_moving: bool
) -> tuple[float, float]:
    """Return the mark's mean effect on the log-odds, and the accuracy on unmarked `inputs`."""
    log_odds = model(inputs).diff().ravel()
    marked_log_odds = model(add_marks(inputs, is_moving, 1)[0]).diff().ravel()
    accuracy = ((log_odds > 0) == labels).float().mean().item()
    return (marked_log_odds - log_odds).mean().item(), accuracy


def benchmark_erasing(image_directory: Path) -> str:
    """Measure the fraction of the mark's effect that `erase` removes, and the accuracy change."""
    inputs, labels = load_photos(image_directory, 96)
    training_inputs, test_set = (
        inputs[:TRAINING_SIZE],
        (inputs[TRAINING_SIZE:], labels[TRAINING_SIZE:]),
    )
    layers, rows = ["layer2", "layer3"], []
    for is_moving in (False, True):
        model = train_shortcut_model(training_inputs, labels[:TRAINING_SIZE], is_moving)
        effect, accuracy = evaluate_model(model, *test_set, is_moving)
        concepts = make_concepts(training_inputs[:200], is_moving)
        config = BASE_CONFIG | {"random": training_inputs[200:], "concepts": concepts}
        for pooling in ("flatten", "mean"):
            results = cavcore.run_study(config, model=model, layers=layers, pooling=pooling)
            for concept in concepts:
                row = [f"{'moving' if is_moving else 'fixed'}, {effect:+.1f}", pooling, concept]
                for erased_layers in (*layers, layers):
                    try:
                        with results.erase(model, concept, erased_layers):
                            new_effect, new_accuracy = evaluate_model(model, *test_set, is_moving)
                    except cavcore.InputError:
                        row.append("rejected")
                    else:
                        accuracy_change = 100 * (new_accuracy - accuracy)
                        row.append(f"{1 - new_effect / effect:.0%} ({accuracy_change:+.1f})")
                rows.append(row)
    headers = ["mark and its effect", "pooling", "evidence", "`layer2`", "`layer3`", "both"]
    return format_table(headers, rows)


def _compute_hit_rate(maps: np.ndarray, corners: np.ndarray, image_size: int) -> float:
    """Return the fraction of `maps` whose highest cell overlaps the mark."""
    grid_size = int(np.sqrt(maps[0].size))
    # A transformer's special tokens come before its patches.
    peaks = maps.reshape(len(maps), -1)[:, -(grid_size**2) :].argmax(axis=1)
    starts = np.column_stack(np.divmod(peaks, grid_size)) * image_size / grid_size
    ends = starts + image_size / grid_size
    overlaps = (ends > corners) & (starts < corners + image_size // MARK_SIZE_DIVISOR)
    return overlaps.all(axis=1).mean()


def benchmark_locating(image_directory: Path) -> str:
    """Measure how often the peak of the map from `locate` is on the mark."""
    image_size, rows = 224, []
    inputs, _ = load_photos(image_directory, image_size)
    test_inputs, corners = add_marks(inputs[-100:], is_moving=True, seed=1)
    concepts = make_concepts(inputs[:60], is_moving=True)
    config = BASE_CONFIG | {"random": inputs[60:260], "concepts": concepts}
    for name, layer_names, poolings in (
        ("resnet50.tv_in1k", ["layer2", "layer3"], ["flatten", "mean"]),
        (
            "vit_small_patch16_224.augreg_in21k_ft_in1k",
            ["blocks.3", "blocks.8"],
            ["flatten", "mean", "cls"],
        ),
    ):
        model = timm.create_model(name, pretrained=True)
        layers = [{"name": n, "pooling": pooling} for n in layer_names for pooling in poolings]
        results = cavcore.run_study(config, model=model, layers=layers)
        for layer in results.tables["effects"].layer.unique():
            row = [name.partition(".")[0], layer]
            for concept in concepts:
                maps = results.locate(model, concept, layer, test_inputs)
                row.append(f"{_compute_hit_rate(maps, corners, image_size):.0%}")
            rows.append(row)
    return format_table(["model", "layer", *concepts], rows)
