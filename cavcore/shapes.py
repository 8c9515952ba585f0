"""The models and edits of the study `shortcut`, whose images show a circle or a square.

Both models were trained with a yellow sticker on some images. The shortcut model saw it on
squares only, and the clean model on both shapes.
"""

import random
from collections import OrderedDict
from pathlib import Path

from PIL import Image, ImageDraw, ImageOps
from safetensors.torch import load_file
from torch import nn

FOLDER = Path(__file__).parent / "data" / "shapes"


def network() -> nn.Module:
    """Return the untrained CNN, from RGB values in [0, 1] to the logits of circle and square."""

    def make_block(in_channels: int, out_channels: int, stride: int) -> nn.Module:
        convolution = nn.Conv2d(in_channels, out_channels, 3, stride, padding=1)
        return nn.Sequential(convolution, nn.BatchNorm2d(out_channels), nn.ReLU())

    head = nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(32, 2))
    layers = OrderedDict(
        block1=make_block(3, 16, stride=1),
        block2=make_block(16, 48, stride=2),
        block3=make_block(48, 48, stride=2),
        block4=make_block(48, 32, stride=1),
        head=head,
    )
    return nn.Sequential(layers)


def _load_model(name: str) -> nn.Module:
    model = network()
    model.load_state_dict(load_file(FOLDER / f"{name}.safetensors"))
    return model.eval()


def shortcut_model() -> nn.Module:
    """Return the model that was trained with stickers on squares only."""
    return _load_model("shortcut")


def clean_model() -> nn.Module:
    """Return the model that was trained with stickers on both shapes."""
    return _load_model("clean")


def sticker(image: Image.Image) -> Image.Image:
    """Return a copy of `image` with a small yellow cross at a random position."""
    x, y = (random.randrange(3, length - 3) for length in image.size)
    image = image.copy()
    draw = ImageDraw.Draw(image)
    draw.rectangle((x - 3, y - 1, x + 3, y + 1), "yellow")
    draw.rectangle((x - 1, y - 3, x + 1, y + 3), "yellow")
    return image


def grey(image: Image.Image) -> Image.Image:
    """Return a grayscale copy of `image`, in RGB mode."""
    return ImageOps.grayscale(image).convert("RGB")
