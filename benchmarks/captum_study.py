"""Run the comparison study in Captum, and print the seconds of each stage as JSON.

Usage: captum_study.py IMAGES
"""

import json
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path
from typing import Any

import timm
import torch
from captum.concept import TCAV, Concept
from PIL import Image
from torch.utils.data import DataLoader

TEXTURES = ("striped", "zigzagged", "dotted")
SET_SIZE, RANDOM_SET_COUNT, ZEBRA_INDEX = 50, 10, 340


def time_stages(image_directory: Path) -> dict[str, float]:
    """Return the seconds of nested stages: "all" includes "cavs", which includes "activations"."""
    model = timm.create_model("resnet50.tv_in1k", pretrained=True).eval()
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
    seconds_by_stage: dict[str, float] = defaultdict(float)

    def load_images(subdirectory: str, start: int = 0) -> torch.Tensor:
        files = sorted((image_directory / subdirectory).iterdir())[start : start + SET_SIZE]
        return torch.stack([transform(Image.open(file).convert("RGB")) for file in files])

    def add_timer(stage: str, function: Callable[..., Any]) -> Callable[..., Any]:
        def call_function(*arguments: Any, **options: Any) -> Any:
            start = time.perf_counter()
            result = function(*arguments, **options)
            seconds_by_stage[stage] += time.perf_counter() - start
            return result

        return call_function

    sets = [load_images(f"concepts/{name}") for name in TEXTURES]
    sets += [load_images("random", SET_SIZE * k) for k in range(RANDOM_SET_COUNT)]
    concepts = [
        Concept(k, f"set{k}", DataLoader(inputs, batch_size=10)) for k, inputs in enumerate(sets)
    ]
    textures, random_sets = concepts[: len(TEXTURES)], concepts[len(TEXTURES) :]
    pairs = [[texture, random_set] for texture in textures for random_set in random_sets]
    with tempfile.TemporaryDirectory(dir=".") as directory:
        tcav = TCAV(model, ["layer2", "layer3"], save_path=directory)
        tcav.generate_activations = add_timer("activations", tcav.generate_activations)
        tcav.compute_cavs = add_timer("cavs", tcav.compute_cavs)
        add_timer("all", tcav.interpret)(load_images("classes/zebra"), pairs, target=ZEBRA_INDEX)
    return seconds_by_stage


if __name__ == "__main__":
    print(json.dumps(time_stages(Path(sys.argv[1]))))
