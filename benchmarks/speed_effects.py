"""Time to measure effects, compared with a plain PyTorch loop, and the error of bfloat16."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import timm
import torch
from PIL import Image

import cavcore
from cavcore.analyses.effects.measurement import measure_effects
from cavcore.concepts.layer import LayerRows
from cavcore.config.study import load_study
from cavcore.extraction.extractor import Extractor
from cavcore.extraction.metadata import SetName, SetRows
from cavcore.utils.arrays import Array
from cavcore.utils.threads import get_thread_count
from data import make_image_config, make_large_image_config
from harness import format_duration, format_table, time_call
from speed_extraction import DEVICE, open_extractor

_REPEAT_COUNT = 1 if DEVICE == "cpu" else 3  # the first pass on a GPU mostly loads kernels
_BASELINE_BATCH_SIZE = 2 if DEVICE == "cpu" else 64


def _time_baseline(
    model_name: str, files: Sequence[Path], shifts_by_layer: dict[str, list[np.ndarray]]
) -> float:
    """Time a loop that decodes `files` once and adds each shift with a hook, without intervals."""
    torch.set_num_threads(get_thread_count())
    model = timm.create_model(model_name, pretrained=True).eval().to(DEVICE)
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model))

    def compute_logits(inputs: torch.Tensor) -> torch.Tensor:
        return torch.cat([model(batch) for batch in inputs.split(_BASELINE_BATCH_SIZE)])

    def compute_steered_logits(inputs: torch.Tensor, layer: str, shift: np.ndarray) -> torch.Tensor:
        vector = torch.from_numpy(shift).to(DEVICE)
        with model.get_submodule(layer).register_forward_hook(
            lambda _module, _inputs, output: output + vector.view(output.shape[1:])
        ):
            return compute_logits(inputs)

    @torch.inference_mode()
    def measure_steps() -> None:
        images = [transform(Image.open(file).convert("RGB")) for file in files]
        inputs = torch.stack(images).to(DEVICE)
        logits = compute_logits(inputs)
        for layer, shifts in shifts_by_layer.items():
            for shift in shifts:
                (compute_steered_logits(inputs, layer, shift) - logits).mean(0).cpu()

    return time_call(measure_steps, _REPEAT_COUNT)


def _extract_rows(extractor: Extractor) -> tuple[list[list[SetRows]], dict[SetName, Array]]:
    """Return each layer's rows of each set, and the model's outputs on each set."""
    layers, outputs = [list[SetRows]() for _ in extractor.poolers], {}
    for set_index, examples in enumerate(extractor.sets):
        rows = [np.empty((len(examples), pooler.width), np.float32) for pooler in extractor.poolers]
        sinks = {index: array.__setitem__ for index, array in enumerate(rows)}
        metadata, values = extractor.extract_set(set_index, slice(None), sinks)
        outputs[metadata[0].set_name] = values
        for layer, set_rows in zip(layers, zip(metadata, rows, strict=True), strict=True):
            layer.append(set_rows)
    return layers, outputs


def benchmark_effects(image_directory: Path) -> str:
    """Time the effects of 6 concepts at 2 layers on 64 examples, after extraction."""
    config = make_large_image_config(image_directory) | {"classes": {"zebra": {"index": 340}}}
    config["random"]["limit"] = 64
    for concept in config["concepts"].values():
        concept["limit"] = 10  # the baseline is given the shifts, so it reads no concept examples
    options = load_study(config).effects
    with open_extractor(config) as extractor:
        rows, outputs = _extract_rows(extractor)

        def measure_steps() -> None:
            layers = list(map(LayerRows, rows))
            measure_effects(options, extractor.setup, layers, extractor, outputs)

        seconds = time_call(measure_steps, _REPEAT_COUNT)
    shifts = {layer.name: list(layer.shifts.values()) for layer in map(LayerRows, rows)}
    baseline = _time_baseline(config["model"]["name"], extractor.sets[0].load_items(), shifts)
    row = [format_duration(seconds), format_duration(baseline), f"**{baseline / seconds:.1f}x**"]
    return format_table(["cavcore", "plain loop", "speedup"], [row])


def benchmark_bfloat16(image_directory: Path) -> str:
    """Measure how much `precision: bfloat16` changes the results of the image study."""
    config = make_image_config(image_directory, pool_size=200, concept_size=50)
    config["classes"]["zebra"]["limit"] = 100
    config["classes"]["crossword"] = {"index": 918}
    tables_by_precision = [
        cavcore.run_study(config, model=config["model"] | {"precision": precision}).tables
        for precision in ("float32", "bfloat16")
    ]
    rows = []
    for name, column, verdict_column in (
        ("findings", "effect", "verdict"),
        ("effects", "effect", "verdict"),
        ("scores", "tcav", "significant"),
    ):
        frames = [tables[name] for tables in tables_by_precision]
        keys = [key for key in ("layer", "concept", "class", "method") if key in frames[0]]
        exact, rounded = (frame.set_index(keys).sort_index() for frame in frames)
        change = (rounded[column] - exact[column]).abs()
        half_width = (exact[f"{column}_high"] - exact[f"{column}_low"]) / 2
        changed_count = (exact[verdict_column] != rounded[verdict_column]).sum()
        cells = f"{change.max():.3f}", f"{(change / half_width).max():.0%}"
        rows.append([name, *cells, f"{changed_count} of {len(exact)}"])
    headers = [
        "table",
        "largest change",
        "relative to the interval's half-width",
        "changed verdicts",
    ]
    return format_table(headers, rows)
