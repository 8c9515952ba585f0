"""The reference classifier for tables: a perceptron with two hidden layers of 32 units."""

from collections import OrderedDict
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from cavcore.config.inputs import Model
from cavcore.datasets.tables.columns import Table, normalize_column_name
from cavcore.extraction.network import LoadedModel
from cavcore.utils.errors import InputError

EPOCH_COUNT = 8
BATCH_SIZE = 256
WEIGHT_DECAY = 1e-3  # without it, the random initialization remains in the layers and in the CAVs
_HIDDEN_SIZE = 32
# A column may have one category for every two rows, within these bounds.
_MIN_CATEGORY_LIMIT, _MAX_CATEGORY_LIMIT = 20, 1000


def fit_encoding(table: Table, spec: Model) -> dict[str, Any]:
    """Return, by input column, its `mean` and `scale` if it is numeric, or its `categories`."""
    target = table.resolve_column(spec.target or "")
    names = [table.resolve_column(name) for name in spec.columns or table.column_names]
    if spec.columns and target in names:
        raise InputError(f"model.columns includes the target, {target!r}. Remove it.")
    category_limit = min(_MAX_CATEGORY_LIMIT, max(_MIN_CATEGORY_LIMIT, len(table) // 2))
    encoding: dict[str, Any] = {}
    for name in sorted(set(names) - {target}, key=normalize_column_name):
        if table.is_numeric(name):
            values = table.get_numbers(name)
            scale = np.nan_to_num(values.std()) or 1
            encoding[name] = {"mean": float(values.mean()), "scale": float(scale)}
            continue
        categories = sorted(table.get_categories(name).unique())
        if len(categories) > category_limit:
            raise InputError(
                f"{table.source}: the column {name!r} has {len(categories)} different texts, too "
                f"many for categories (at most {category_limit}). Write it as plain numbers, or "
                "leave it out of model.columns."
            )
        encoding[name] = {"categories": categories}
    if not encoding:
        raise InputError(f"{table.source} has no column besides the target.")
    return encoding


def build_model(encoding: dict[str, Any], class_count: int) -> LoadedModel:
    """Return the untrained model. Categories are one-hot, and a missing number is the mean."""

    def encode_rows(table: Table) -> Tensor:
        blocks = []
        for name, column in encoding.items():
            if "categories" in column:
                indices = {category: k for k, category in enumerate(column["categories"])}
                codes = table.get_categories(name).map(indices).to_numpy(float)
                blocks.append(codes[:, None] == np.arange(len(indices)))
            else:
                standardized = (table.get_numbers(name) - column["mean"]) / column["scale"]
                blocks.append(standardized.fillna(0).to_numpy()[:, None])
        return torch.from_numpy(np.concatenate(blocks, axis=1, dtype=np.float32))

    input_size = sum(len(c["categories"]) if "categories" in c else 1 for c in encoding.values())
    layers = OrderedDict[str, nn.Module](
        layer1=nn.Linear(input_size, _HIDDEN_SIZE),
        relu1=nn.ReLU(),
        layer2=nn.Linear(_HIDDEN_SIZE, _HIDDEN_SIZE),
        relu2=nn.ReLU(),
        output=nn.Linear(_HIDDEN_SIZE, class_count),
    )
    return LoadedModel(nn.Sequential(layers), {"rows": encode_rows})


def encode_table(loaded: LoadedModel, table: Table, _spec: Model) -> Tensor:
    """Return the training inputs, as (rows, features)."""
    return loaded.encoders["rows"](table)
