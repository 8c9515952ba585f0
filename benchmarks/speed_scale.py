"""Time of studies with many concepts, classes, layers and models, on a small synthetic network."""

import shutil
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch import nn

from harness import Config, format_duration, format_table, measure_cold_run

_CHANNEL_COUNT, _POSITION_COUNT, _WIDTH, _BLOCK_COUNT = 32, 4, 256, 10
_HEADERS = [
    "concepts × classes × layers × models",
    "findings",
    "report",
    "peak memory",
    "jobs",
    "stored statistics",
]


class _StudySize(NamedTuple):
    concept_count: int = 2
    class_count: int = 2
    layer_count: int = 1
    model_count: int = 1


def build_model() -> nn.Module:
    """Return a network with 1,000 outputs, whose blocks have positions that a study can pool."""
    torch.manual_seed(0)
    blocks = [nn.Sequential(nn.Conv1d(_CHANNEL_COUNT, _WIDTH, 1), nn.ReLU())]
    blocks += [
        nn.Sequential(nn.Conv1d(_WIDTH, _WIDTH, 1), nn.InstanceNorm1d(_WIDTH), nn.ReLU())
        for _ in range(_BLOCK_COUNT - 1)
    ]
    return nn.Sequential(*blocks, nn.Flatten(), nn.Linear(_POSITION_COUNT * _WIDTH, 1000))


def _write_study(size: _StudySize) -> Config:
    """Write the examples and weights of a study to scale/, and return its config."""
    rng, directory = np.random.default_rng(0), Path("scale")
    shutil.rmtree(directory, ignore_errors=True)
    (directory / "concepts").mkdir(parents=True)

    def write_set(name: str, example_count: int, shift_scale: float) -> str:
        inputs = rng.standard_normal((example_count, _CHANNEL_COUNT, _POSITION_COUNT))
        inputs += shift_scale * rng.standard_normal((_CHANNEL_COUNT, 1))
        file = directory / f"{name}.npy"
        np.save(file, inputs.astype(np.float32))
        return str(file)

    def write_model(index: int) -> Config:
        file, weights = directory / f"{index}.pt", build_model().state_dict()
        torch.save({key: (1 + index / 99) * value for key, value in weights.items()}, file)
        return {"source": "python", "name": f"{__file__}:build_model", "weights": str(file)}

    for k in range(size.concept_count):
        write_set(f"concepts/c{k}", 50, 0.5)
    return {
        "name": "scale",
        "models": {f"m{k}": write_model(k) for k in range(size.model_count)},
        "layers": [str(k) for k in range(_BLOCK_COUNT - size.layer_count, _BLOCK_COUNT)],
        "pooling": "mean",
        "random": write_set("random", 1000, 0),
        "concepts": "scale/concepts/*",
        "classes": {
            f"k{k}": {"index": k, "path": write_set(f"k{k}", 20, 0.5)}
            for k in range(size.class_count)
        },
    }


def _measure_study(size: _StudySize) -> list[str]:
    result, output_directory = measure_cold_run(_write_study(size)), Path("results/scale")
    start_time = Path("scale.yaml").stat().st_mtime  # written just before the workflow starts
    findings_time = (output_directory / "tables/findings.csv").stat().st_mtime
    statistics_files = output_directory.glob("statistics/**/*.h5")
    row = [
        " × ".join(map(str, size)),
        format_duration(findings_time - start_time),
        format_duration(result.seconds),
        f"{result.peak_gb:.1f} GB",
        str(len(list(output_directory.glob("benchmarks/*")))),
        f"{sum(file.stat().st_size for file in statistics_files) / 1e6:.0f} MB",
    ]
    print(row, flush=True)
    return row


def benchmark_tenfold(_image_directory: Path) -> str:
    """Measure a small study, and the same study with each of its sizes multiplied by 10."""
    base = _StudySize()
    sizes = [base, *(base._replace(**{name: 10 * count}) for name, count in base._asdict().items())]
    return format_table(_HEADERS, [_measure_study(size) for size in sizes])


def benchmark_scale(_image_directory: Path) -> str:
    """Measure a study of 200 concepts, 100 classes and 2 layers."""
    return format_table(_HEADERS, [_measure_study(_StudySize(200, 100, 2))])
