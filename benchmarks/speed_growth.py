"""Time and peak memory of fitting and scoring, when one size grows tenfold."""

import resource
import shutil
import tracemalloc
from functools import partial
from pathlib import Path
from typing import NamedTuple

import h5py
import numpy as np

import cavcore
from data import make_synthetic_layer
from harness import (
    format_duration,
    format_table,
    make_snakemake_command,
    measure_process,
    time_call,
)

_MEMORY_LIMIT_BYTES = 1_500_000_000


class _Sizes(NamedTuple):
    width: int
    pool_size: int
    fit_count: int
    class_size: int = 500


def _measure_fits(sizes: _Sizes) -> list[str]:
    layer = make_synthetic_layer(sizes.width, sizes.pool_size, class_size=sizes.class_size)
    draws = cavcore.draw_random_sets(sizes.pool_size, 100, sizes.fit_count)

    def fit_and_score() -> None:
        cavs = cavcore.fit_cavs(layer.concepts["concept"], layer.pool, draws)
        cavs.tcav(layer.gradients)
        cavs.variance(unit=True)

    tracemalloc.start()
    fit_and_score()
    _, peak_bytes = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    return [format_duration(time_call(fit_and_score)), f"{peak_bytes / 1e6:,.0f} MB"]


def _measure_memory_limited_workflow(width: int = 400_000) -> list[str]:
    """Run the workflow on stored activations that are larger than `_MEMORY_LIMIT_BYTES`."""
    rng, block_size = np.random.default_rng(0), 50
    for name, row_count, group in (
        ("pool", 2000, "activations"),
        ("concept", 50, "activations"),
        ("class", 50, "gradients"),
    ):
        with h5py.File(f"{name}.h5", "w") as file:
            rows = file.create_dataset(f"{group}/layer", (row_count, width), "f4")
            for start in range(0, row_count, block_size):
                rows[start : start + block_size] = rng.random((block_size, width), np.float32)
    config = {
        "name": "memory_limited",
        "model": {"source": "activations"},
        "layers": ["layer"],
        "random": "pool.h5",
        "concepts": {"a": "concept.h5"},
        "classes": {"k": "class.h5"},
    }
    limit_memory = partial(resource.setrlimit, resource.RLIMIT_DATA, (_MEMORY_LIMIT_BYTES,) * 2)
    result = measure_process(make_snakemake_command(config, "scores"), preexec_fn=limit_memory)
    shutil.rmtree("results/memory_limited")
    Path("pool.h5").unlink()
    return [format_duration(result.seconds), f"{1e3 * result.peak_gb:,.0f} MB"]


def benchmark_growth(_image_directory: Path) -> str:
    """Measure logistic fits, scores and variances on synthetic layers of several sizes."""
    wide = _Sizes(width=20_000, pool_size=1000, fit_count=10_000)
    middle = _Sizes(width=1000, pool_size=5000, fit_count=2000)
    cases = {
        "10,000 fits, d = 20,000, pool of 1,000, 500 class examples": wide,
        "100,000 fits": wide._replace(fit_count=100_000),
        "d = 200,000": wide._replace(width=200_000),
        "5,000 class examples": wide._replace(class_size=5000),
        "2,000 fits, d = 1,000, pool of 5,000": middle,
        "pool of 50,000": middle._replace(pool_size=50_000),
    }
    rows = [[name, *_measure_fits(sizes)] for name, sizes in cases.items()]
    name = "workflow: 3.4 GB of activations under a 1.5 GB memory limit"
    rows.append([name, *_measure_memory_limited_workflow()])
    return format_table(["logistic fits, scores and variance", "time", "peak memory"], rows)
