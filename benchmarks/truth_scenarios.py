"""The scenarios of truth.py, and those on tables. Edits of the inputs give the true effects."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
import torch
import transformers
from torch import nn

from cavcore.config.inputs import Model
from cavcore.config.patterns import BUNDLED_DATA_DIRECTORY
from cavcore.datasets.tables.loading import convert_frame_to_table
from cavcore.models.reference.training import rebuild_model, train_model
from harness import Config

Examples = np.ndarray | torch.Tensor


@dataclass(frozen=True)
class Scenario:
    """A model, labelled examples, and for each concept a function that adds it to examples."""

    modality: str
    model: nn.Module
    layers: list[str]
    classes: list[int]
    examples: Examples
    labels: np.ndarray
    edits: dict[str, Callable[[Any], Examples]]
    make_inputs: Callable[[Any], Any]  # converts examples to an example set for `run_study`
    compute_logits: Callable[[Any], torch.Tensor]  # runs the model on examples, without cavcore
    pooling: str = "flatten"
    model_config: Config | None = None  # if set, `run_study` gets this in place of `model`
    tokenizer: transformers.PreTrainedTokenizerBase | None = None
    pool_size: int = 800
    concept_size: int = 200
    global_edits: tuple[str, ...] = ()  # those that change the whole image
    # Concepts that are part of some examples: for each, those examples and them without it.
    occurrences: dict[str, tuple[Examples, Examples]] = field(default_factory=dict)

    @torch.no_grad()
    def compute_targets(self, examples: Examples, is_centered: bool) -> np.ndarray:
        """Return the logits of `classes`, or a binary model's log-odds, as (examples, classes)."""
        logits = self.compute_logits(examples).double().numpy()
        if logits.shape[1] == 2:
            return logits[:, 1:] - logits[:, :1]
        return logits[:, self.classes] - is_centered * logits.mean(axis=1, keepdims=True)


def minimize_loss(
    model: nn.Module, compute_loss: Callable[[], torch.Tensor], step_count: int, rate: float
) -> nn.Module:
    """Train the parameters that require gradients, with a rate that decays linearly to 0."""
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], rate)
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0, step_count)
    for _ in range(step_count):
        optimizer.zero_grad()
        compute_loss().backward()
        optimizer.step()
        schedule.step()
    return model.eval()


_COLUMN_VALUES = {
    "female": {"sex": "Female"},
    "male": {"sex": "Male"},
    "married": {"marital-status": "Married-civ-spouse"},
    "never married": {"marital-status": "Never-married"},
    "master's": {"education": "Masters", "education-num": 14},
    "ninth grade": {"education": "9th", "education-num": 5},
    "aged 22": {"age": 22},
    "aged 50": {"age": 50},
    "60 hours": {"hours-per-week": 60},
    "20 hours": {"hours-per-week": 20},
    "manager": {"occupation": "Exec-managerial"},
    "farmer": {"occupation": "Farming-fishing"},
    "capital gain": {"capital-gain": 10_000},
    "black": {"race": "Black"},
    "own child": {"relationship": "Own-child"},
    "federal": {"workclass": "Federal-gov"},
}
_HIDDEN_COLUMNS = [
    [],
    ["sex", "race", "workclass"],
    ["sex", "marital-status", "relationship", "age"],
    ["education", "education-num", "occupation", "hours-per-week", "capital-gain"],
]


def _set_columns(rows: np.ndarray, values: dict[str, str | int]) -> np.ndarray:
    return pd.DataFrame(rows).assign(**values).to_records(index=False)


def _make_table_scenario(frame: pd.DataFrame, hidden_columns: list[str], seed: int) -> Scenario:
    columns = [name for name in frame if name not in (*hidden_columns, "income")]
    spec = Model(source="train", name="mlp", target="income", columns=columns)
    loaded = rebuild_model(spec, train_model(convert_frame_to_table("adult", frame), spec, seed))

    def encode_rows(rows: np.ndarray) -> torch.Tensor:
        return loaded.encoders["rows"](convert_frame_to_table("rows", pd.DataFrame(rows)))

    sample = frame.sample(8000, random_state=seed)
    return Scenario(
        modality="table",
        model=loaded.module.eval(),
        layers=["layer1", "layer2"],
        classes=[1],
        examples=sample.to_records(index=False),
        labels=sample.income.str.contains(">").to_numpy(int),
        edits={name: partial(_set_columns, values=v) for name, v in _COLUMN_VALUES.items()},
        make_inputs=encode_rows,
        compute_logits=lambda rows: loaded.module(encode_rows(rows)),
    )


def make_table_scenarios(seed: int) -> Iterator[Scenario]:
    """Yield four networks on UCI Adult, three of which never see some columns."""
    file = BUNDLED_DATA_DIRECTORY / "adult.csv.gz"
    frame = pd.read_csv(file, skipinitialspace=True, keep_default_na=False)
    for hidden_columns in _HIDDEN_COLUMNS:
        yield _make_table_scenario(frame, hidden_columns, seed)
