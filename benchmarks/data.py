"""The study configs and the layer activations that the benchmarks use."""

from functools import cache
from pathlib import Path
from typing import NamedTuple

import numpy as np

from cavcore.config.loading import read_config
from cavcore.extraction.metadata import sort_sets
from cavcore.io.activations import StoredRows, read_set
from cavcore.utils.arrays import Array
from harness import ROOT, Config, make_snakemake_command, measure_process

TEXTURES = ("striped", "zigzagged", "dotted")
_MAX_ROTATED_WIDTH = 2000  # a random rotation costs O(width³)


class Layer(NamedTuple):
    """One layer's activations and one class's gradients, each of shape (examples, width)."""

    pool: Array
    concepts: dict[str, Array]
    gradients: Array


def make_adult_config() -> Config:
    """Return the config of the default study."""
    return read_config(ROOT / "config" / "adult.yaml")


def make_image_config(
    image_directory: Path, pool_size: int | None = None, concept_size: int | None = None
) -> Config:
    """Return the config of the image study on local images, optionally with smaller sets."""

    def make_set(subdirectory: str, limit: int | None = None) -> Config:
        return {"path": str(image_directory / subdirectory)} | ({"limit": limit} if limit else {})

    return read_config(ROOT / "config" / "images.yaml") | {
        "random": make_set("random", pool_size),
        "concepts": {name: make_set(f"concepts/{name}", concept_size) for name in TEXTURES},
        "classes": {"zebra": {"index": 340, **make_set("classes/zebra")}},
    }


def make_large_image_config(image_directory: Path) -> Config:
    """Return the image study with 6 concepts and 4 classes, two of which use random photos."""
    config = make_image_config(image_directory) | {"name": "large_images"}
    paths = [*image_directory.glob("concepts/*"), *image_directory.glob("classes/*")]
    config["concepts"] = {path.name: {"path": str(path), "limit": 120} for path in sorted(paths)}
    config["classes"] |= {
        "crossword": {"index": 918, "path": str(image_directory / "classes" / "crossword_puzzle")},
        **{str(k): config["random"] | {"index": k, "limit": 50 + k} for k in (1, 2)},
    }
    return config


def extract_stored_rows(config: Config, layer: str) -> dict[str, StoredRows]:
    """Run the workflow, and return the stored rows of the pool, each concept and each class."""
    measure_process(make_snakemake_command(config, "cavs"))
    sets = []
    for directory in Path("results", config["name"], "activations", layer).glob("*/*"):
        shards = sorted(directory.glob("*.h5"), key=lambda file: int(file.stem))
        sets.append(read_set(list(map(str, shards))))
    rows_by_name = {
        metadata.name: rows for metadata, rows in sort_sets(sets) if metadata.role != "negatives"
    }
    names = ("random", *config["concepts"], *config["classes"])
    return {name: rows_by_name[name] for name in names}


def _load_layer(config: Config, layer: str) -> Layer:
    sets = {name: rows[:, :] for name, rows in extract_stored_rows(config, layer).items()}
    pool, gradients = sets.pop("random"), sets.pop(next(iter(config["classes"])))
    return Layer(pool, sets, gradients)


@cache
def load_resnet_layer(image_directory: Path) -> Layer:
    """Return ResNet-50's flattened `layer3` in the image study."""
    return _load_layer(make_image_config(image_directory), "layer3")


@cache
def load_adult_layer(layer: str = "layer1") -> Layer:
    """Return a layer of the default study."""
    return _load_layer(make_adult_config(), layer)


def make_synthetic_layer(
    width: int, pool_size: int, concept_size: int = 50, class_size: int = 200
) -> Layer:
    """Return Gaussian rows with the spectrum and offset of a mean-pooled DistilBERT layer."""
    rng = np.random.default_rng(0)
    scales = np.arange(1, width + 1, dtype=np.float32) ** -0.5
    scales *= 5.3 / np.linalg.norm(scales)
    offset = rng.standard_normal(width, np.float32) * np.float32(9.3 / width**0.5)
    rotation = None
    if width <= _MAX_ROTATED_WIDTH:
        rotation = np.linalg.qr(rng.standard_normal((width, width), np.float32))[0]

    def sample_rows(row_count: int, shift: Array | float = 0) -> Array:
        rows = rng.standard_normal((row_count, width), np.float32)
        rows += shift
        rows *= scales
        rows = rows if rotation is None else rows @ rotation
        rows += offset
        return rows

    return Layer(
        sample_rows(pool_size),
        {"concept": sample_rows(concept_size, 0.15 * rng.standard_normal(width, np.float32))},
        sample_rows(class_size) - offset,
    )
