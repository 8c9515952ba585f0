"""Time of each public function, on arrays and on models of several sizes."""

import os
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import numpy as np
import timm
import torch

import cavcore
from data import Layer, make_synthetic_layer
from harness import Config, format_duration, format_table, time_call

_WORDS = "the a man woman house said went old new because and city of music river to".split()  # noqa: SIM905


class _Timings(dict[str, float]):
    """Seconds by the name of an operation."""

    @contextmanager
    def record(self, name: str) -> Iterator[None]:
        """Store the wall time of the `with` block under `name`."""
        start = time.perf_counter()
        yield
        self[name] = time.perf_counter() - start


def _make_image_sets(pool_size: int, shape: tuple[int, ...]) -> Config:
    pool = np.random.default_rng(0).random((pool_size, *shape), np.float32)
    return {
        "random": pool,
        "concepts": {f"c{k}": pool[: pool_size // 5] * (1 + k / 3) + 0.2 for k in range(3)},
        "classes": {"k": {"index": 3, "examples": pool[-pool_size // 5 :]}},
    }


def _time_torch_model(name: str, layer: str, pool_size: int, image_size: int) -> _Timings:
    model, timings = timm.create_model(name).eval(), _Timings()
    sets = _make_image_sets(pool_size, (3, image_size, image_size))
    inputs = torch.from_numpy(sets["random"][:50])
    with timings.record("`run_study`"):
        results = cavcore.run_study(model=model, layers=layer, **sets)
    with timings.record("all other tables"):
        dict(results.tables)
    with tempfile.TemporaryDirectory() as directory, timings.record("`report`, with both pages"):
        results.report(f"{directory}/report.html")
    with torch.no_grad():
        with timings.record("a forward pass of 50 inputs"):
            model(inputs)
        with timings.record("the same inside `steer`"), results.steer(model, "c1", layer):
            model(inputs)
        with timings.record("the same inside `erase`"), results.erase(model, "c1", layer):
            model(inputs)
    with timings.record("`locate` on the same inputs"):
        results.locate(model, "c1", layer, inputs)
    return timings


def _time_keras_model(name: str, layer: str, pool_size: int, image_size: int) -> _Timings:
    os.environ.setdefault("KERAS_BACKEND", "jax")
    import keras  # reads KERAS_BACKEND on import

    shape, timings = (image_size, image_size, 3), _Timings()
    model = getattr(keras.applications, name)(weights=None, input_shape=shape)
    sets = _make_image_sets(pool_size, shape)
    with timings.record("Keras on JAX: `run_study`"):
        cavcore.run_study(model=model, layers=layer, **sets)
    with timings.record("Keras on JAX: `predict` on the pool, including compilation"):
        model.predict(sets["random"], verbose=0)
    return timings


def _time_language_model(name: str, layers: str, pool_size: int, max_words: int) -> _Timings:
    rng, timings = np.random.default_rng(0), _Timings()
    texts = [
        " ".join(rng.choice(_WORDS, rng.integers(max_words // 2, max_words)))
        for _ in range(pool_size)
    ]
    with timings.record("language model: `run_study` on all blocks"):
        cavcore.run_study(
            model={"source": "huggingface", "name": name},
            layers=layers,
            random=texts,
            concepts={"she": {"edit": lambda text: f"She said: {text}"}},
            classes={"he": {"token": " he", "against": " she"}},
        )
    return timings


def benchmark_live_calls(_image_directory: Path) -> str:
    """Time the functions that run a model, for a small and a large model of each kind."""
    _time_torch_model("test_resnet", "layer2", 20, 32)  # loads the libraries and the solvers
    small = (
        _time_torch_model("resnet18", "layer2", 100, 64)
        | _time_keras_model("MobileNet", "conv_pw_5_relu", 100, 64)
        | _time_language_model("distilbert/distilgpt2", "transformer.h.*", 32, 8)
    )
    large = (
        _time_torch_model("convnext_tiny", "stages.2", 250, 224)
        | _time_keras_model("ResNet50", "conv4_block6_out", 250, 224)
        | _time_language_model("HuggingFaceTB/SmolLM2-135M-Instruct", "model.layers.*", 100, 24)
    )
    rows = [[name, format_duration(small[name]), format_duration(large[name])] for name in small]
    return format_table(["operation", "small", "large"], rows)


def _time_array_functions(layer: Layer) -> dict[str, float]:
    arrays = layer.concepts["concept"], layer.pool
    test_significance = partial(cavcore.significance, *arrays, layer.gradients)
    result = test_significance(permutations=1)
    cavs = cavcore.fit_cavs(*arrays, cavcore.draw_random_sets(len(layer.pool), 100, 200))
    functions: dict[str, Callable[[], object]] = {
        "`significance`": test_significance,
        "`significance` with one permutation": partial(test_significance, permutations=1),
        "`Significance.plan`": partial(result.plan, 0.01),
        "`plan_direction`": partial(cavcore.plan_direction, *arrays),
        "`variability`": partial(cavcore.variability, *arrays, layer.gradients),
        "`predicted_variance`, 200 fits": cavs.predicted_variance,
        "`mean_direction`": cavs.mean_direction,
        "`vectors`, 200 fits": cavs.vectors,
    }
    return {name: time_call(function) for name, function in functions.items()}


def benchmark_calls(_image_directory: Path) -> str:
    """Time the functions on arrays. On the wide layer, most of them compute the Gram matrix."""
    shapes = [(16, 300), (128, 100_000), (1536, 20_000), (75_000, 2500)]
    _time_array_functions(make_synthetic_layer(8, 50))  # loads the solvers
    columns = [_time_array_functions(make_synthetic_layer(*shape)) for shape in shapes]
    rows = [[name, *(format_duration(column[name]) for column in columns)] for name in columns[0]]
    headers = (f"d = {width:,}, pool {pool_size:,}" for width, pool_size in shapes)
    return format_table(["logistic, n = 50", *headers], rows)
