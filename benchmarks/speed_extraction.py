"""Time to extract activations, compared with a plain PyTorch loop with hooks."""

import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple
from unittest.mock import patch

import numpy as np
import timm
import torch
import transformers
from PIL import Image
from torch.utils.data import DataLoader

from cavcore.api.model_session import resolve_setups
from cavcore.config.loading import read_config
from cavcore.config.study import load_study
from cavcore.datasets.loading import open_sets
from cavcore.extraction.extractor import Extractor, open_source
from cavcore.io.activations import ShardWriter
from cavcore.io.hdf5 import create_hdf5
from cavcore.io.provenance import Provenance
from cavcore.utils.threads import get_thread_count, make_slices
from data import make_image_config
from harness import ROOT, Config, format_duration, format_table, time_call

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
_IMAGE_COUNT = 96 if DEVICE == "cpu" else 1000


class _Baseline(NamedTuple):
    seconds: float
    batch_size: int


@contextmanager
def open_extractor(config: Config) -> Iterator[Extractor]:
    """Load the study's model, and yield an extractor for its example sets."""
    setup = resolve_setups(load_study(config))[""]
    sets = open_sets(setup)
    with closing(open_source(setup, sets[0])) as source:
        yield Extractor(setup, sets, source)


def _write_pool(extractor: Extractor) -> None:
    with tempfile.TemporaryDirectory(dir=".") as directory, ExitStack() as files:
        sinks = {}
        for index, pooler in enumerate(extractor.poolers):
            provenance = Provenance.from_settings(extractor.setup)
            file = files.enter_context(create_hdf5(f"{directory}/{index}.h5", provenance))
            sinks[index] = ShardWriter(file, len(extractor.sets[0]), pooler.width).write_rows
        extractor.extract_set(0, slice(None), sinks)


def _time_cavcore(config: Config) -> tuple[float, Sequence[Any]]:
    """Return the seconds to write the pool's activations to HDF5, and the pool's examples."""
    with open_extractor(config) as extractor:
        return time_call(partial(_write_pool, extractor)), extractor.sets[0].load_items()


def _time_baseline(
    model: torch.nn.Module,
    layers: Sequence[str],
    run_batch: Callable[[Sequence[Any]], None],
    examples: Sequence[Any],
    batch_sizes: Sequence[int],
) -> _Baseline:
    """Time a loop that keeps the activations in memory, at the fastest of `batch_sizes`."""
    torch.set_num_threads(get_thread_count())
    activations = []
    for layer in layers:
        model.get_submodule(layer).register_forward_hook(
            lambda _module, _inputs, output: activations.append(output.cpu())
        )

    @torch.inference_mode()
    def run_all_batches(batch_size: int) -> None:
        for batch in make_slices(len(examples), batch_size):
            run_batch(examples[batch])
        activations.clear()

    run_all_batches(batch_sizes[-1])  # warm-up
    best_size = min(batch_sizes, key=lambda size: time_call(partial(run_all_batches, size), 1))
    return _Baseline(time_call(partial(run_all_batches, best_size)), best_size)


def _format_row(name: str, seconds: float, baseline: _Baseline, example_count: int) -> list[str]:
    return [
        name,
        format_duration(seconds / example_count),
        f"{format_duration(baseline.seconds / example_count)} (batches of {baseline.batch_size})",
        f"**{baseline.seconds / seconds:.1f}x**",
    ]


def _compare_on_images(config: Config) -> list[list[str]]:
    seconds, files = _time_cavcore(config)
    bfloat16_seconds, _ = _time_cavcore(
        config | {"model": config["model"] | {"precision": "bfloat16"}}
    )
    model = timm.create_model(config["model"]["name"], pretrained="weights" not in config["model"])
    model = model.eval().to(DEVICE)
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model))

    def decode_images(batch: Sequence[Path]) -> torch.Tensor:
        return torch.stack([transform(Image.open(file).convert("RGB")) for file in batch])

    def run_batch(batch: Sequence[Path]) -> None:
        model(decode_images(batch))

    def run_data_loader(all_files: Sequence[Path]) -> None:
        loader = DataLoader(
            all_files,
            batch_size=64,
            collate_fn=decode_images,
            num_workers=get_thread_count(),
            pin_memory=True,
        )
        for batch in loader:
            model(batch.to(DEVICE, non_blocking=True))

    if DEVICE == "cpu":
        baseline = _time_baseline(model, config["layers"], run_batch, files, (1, 2, 4, 8, 16, 32))
    else:
        baseline = _time_baseline(model, config["layers"], run_data_loader, files, [len(files)])
    return [
        _format_row("ResNet-50, `layer2` and `layer3`", seconds, baseline, len(files)),
        _format_row("the same with `precision: bfloat16`", bfloat16_seconds, baseline, len(files)),
    ]


def _make_text_config() -> Config:
    """Write 128 texts of 3 to 250 words to texts.txt, and return a DistilBERT study of them."""
    rng = np.random.default_rng(0)
    word_counts = rng.lognormal(3.7, 0.8, 128).clip(3, 250).astype(int)
    texts = (" ".join(rng.choice(["good", "bad", "film"], count)) for count in word_counts)
    Path("texts.txt").write_text("\n".join(texts))
    return read_config(ROOT / "config/imdb.yaml") | {
        "random": "texts.txt",
        "classes": {"positive": "texts.txt"},
        "layers": ["distilbert.transformer.layer.5"],
    }


def _compare_on_texts(config: Config) -> list[str]:
    seconds, texts = _time_cavcore(config)
    name = config["model"]["name"]
    model = transformers.AutoModelForSequenceClassification.from_pretrained(name).to(DEVICE)
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)

    def run_batch(batch: Sequence[str]) -> None:
        model(**tokenizer(list(batch), padding=True, return_tensors="pt").to(DEVICE))

    baseline = _time_baseline(model, config["layers"], run_batch, texts, (1, 2, 4, 16, 64))
    return _format_row("DistilBERT, last layer, 3 to 250 words", seconds, baseline, len(texts))


def benchmark_extraction(image_directory: Path) -> str:
    """Time extraction for ResNet-50 and DistilBERT, with the model already loaded."""
    rows = _compare_on_images(make_image_config(image_directory, _IMAGE_COUNT))
    rows.append(_compare_on_texts(_make_text_config()))
    return format_table(["time per example", "cavcore", "plain loop", "speedup"], rows)


def benchmark_onednn(image_directory: Path) -> str:
    """Time extraction with and without the direct calls to oneDNN."""
    rows = []
    for name, config in (
        ("ResNet-50", make_image_config(image_directory, _IMAGE_COUNT)),
        ("DistilBERT", _make_text_config()),
    ):
        with patch("cavcore.models.torch.network.use_onednn"):
            baseline, examples = _time_cavcore(config)
        seconds, _ = _time_cavcore(config)
        durations = (format_duration(total / len(examples)) for total in (seconds, baseline))
        rows.append([name, *durations, f"**{baseline / seconds:.2f}x**"])
    return format_table(["time per example", "direct calls", "without them", "speedup"], rows)
