"""The table that `cavcore layers` prints: each layer's shape, and its size on disk."""

import math
from contextlib import closing

from tabulate import tabulate

from cavcore.api.model_session import resolve_model, resolve_setups
from cavcore.config.inputs import Setup
from cavcore.config.loading import read_config
from cavcore.config.study import load_study
from cavcore.datasets.loading import open_sets
from cavcore.extraction.extractor import open_source
from cavcore.extraction.source import Layout
from cavcore.utils.errors import prefix_model_errors


def _format_row(layout: Layout, example_count: int) -> list[str]:
    shape, width = layout.shape, math.prod(layout.shape)
    if layout.channel_axis is not None:
        pooled_width = shape[layout.channel_axis]
    else:
        pooled_width = width if len(shape) < 2 else 0  # unknown without `channel_axis`
    sizes = (f"{4e-6 * example_count * w:,.1f}" if w else "?" for w in (width, pooled_width))
    return [layout.name, " x ".join(map(str, shape)), *sizes]


def _format_model(setup: Setup) -> str:
    sets = open_sets(setup)
    example_count = sum(map(len, sets))
    with closing(open_source(setup, sets[0], resolve_model(setup))) as source:
        rows = [_format_row(layout, example_count) for layout in source.list_layouts()]
    headers = ["layer", "shape", "MB flattened", "MB pooled"]
    table = tabulate(
        rows, headers, disable_numparse=True, colalign=("left", "left", "right", "right")
    )
    return (
        f"{table}\n\nShapes are those of the first random example; sizes are for "
        f"{example_count:,} examples."
    )


def format_layer_table(config_file: str) -> str:
    """Return a text table of every layer that each model of the config offers."""
    config = read_config(config_file)
    # The user may be looking for the layers' names, so the config need not have `layers` yet.
    study = load_study(config | {"layers": [0]} if isinstance(config, dict) else config)
    paragraphs = []
    for name, setup in resolve_setups(study).items():
        if name:
            paragraphs.append(f"The model {name}:")
        with prefix_model_errors(name):
            paragraphs.append(_format_model(setup.replace(layers=[])))
    return "\n\n".join(paragraphs)
