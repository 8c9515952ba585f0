"""Training a reference model on a study's table, and rebuilding it from its stored weights."""

import math
from collections.abc import Iterable
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor, nn
from torch.optim.adam import adam
from tqdm import tqdm

from cavcore.config.inputs import Model
from cavcore.datasets.tables.columns import Table
from cavcore.extraction.metadata import TrainingMetadata
from cavcore.extraction.network import LoadedModel
from cavcore.extraction.runner import seed_global_rngs
from cavcore.extraction.source import TrainedModel
from cavcore.models.reference import mlp, text_cnn
from cavcore.models.torch.calling import to_tensor
from cavcore.utils.arrays import make_rng, to_numpy
from cavcore.utils.errors import InputError
from cavcore.utils.threads import PROGRESS_BAR_OPTIONS

LEARNING_RATE = 2e-3
_ADAM_DEFAULTS = dict[str, Any](beta1=0.9, beta2=0.999, eps=1e-8, amsgrad=False, maximize=False)
_HELD_OUT_FRACTION = 0.2
_MIN_STEP_COUNT = 400
_MAX_CLASS_COUNT = 200


class _Architecture(Protocol):
    """What the module of a reference model defines. An encoding is stored as JSON."""

    EPOCH_COUNT: int
    BATCH_SIZE: int
    WEIGHT_DECAY: float

    def fit_encoding(self, table: Table, spec: Model) -> dict[str, Any]: ...

    def build_model(self, encoding: dict[str, Any], class_count: int) -> LoadedModel: ...

    def encode_table(self, loaded: LoadedModel, table: Table, spec: Model, /) -> Tensor: ...


_ARCHITECTURES: dict[str | None, _Architecture] = {"mlp": mlp, "text_cnn": text_cnn}


class AdamState:
    """The state of torch's functional Adam, which takes the same steps as `torch.optim.Adam`.

    That class imports torch's compiler, which takes longer than training the default model.
    """

    def __init__(self, parameters: Iterable[Tensor], weight_decay: float) -> None:
        self._parameters = list(parameters)
        self._options = dict[str, Any](_ADAM_DEFAULTS, lr=LEARNING_RATE, weight_decay=weight_decay)
        self._first_moments = list(map(torch.zeros_like, self._parameters))
        self._second_moments = list(map(torch.zeros_like, self._parameters))
        self._step_counts = [torch.tensor(0.0) for _ in self._parameters]

    def update_parameters(self, loss: Tensor) -> None:
        """Take one step against the gradient of the scalar `loss`."""
        gradients = list(torch.autograd.grad(loss, self._parameters))
        # The empty list is for the maxima of AMSGrad.
        state = self._first_moments, self._second_moments, list[Tensor](), self._step_counts
        with torch.no_grad():
            adam(self._parameters, gradients, *state, **self._options)


def _encode_targets(table: Table, column: str) -> tuple[list[str], Tensor]:
    """Return the class labels in sorted order, and each row's class index."""
    values, first_rows, class_indices = np.unique(
        table.get_categories(column).to_numpy(str), return_index=True, return_inverse=True
    )
    if not 2 <= len(values) <= min(_MAX_CLASS_COUNT, len(table) // 2):
        raise InputError(
            f"model.target: the column {column!r} has {len(values)} different values in "
            f"{len(table)} rows. It must have 2 to {_MAX_CLASS_COUNT} classes, with several rows "
            "each."
        )
    is_numeric = all(value.isdecimal() for value in values)
    order = np.argsort(values.astype(int) if is_numeric else values)
    labels = [str(cell).strip() for cell in table.get_cells(column).iloc[first_rows[order]]]
    return labels, torch.from_numpy(np.argsort(order)[class_indices])


def _fit_model(table: Table, spec: Model, seed: int) -> TrainedModel:
    architecture, target_column = _ARCHITECTURES[spec.name], spec.target or ""
    batch_size = architecture.BATCH_SIZE
    table = table[(table.get_categories(target_column) != "").to_numpy()]
    labels, targets = _encode_targets(table, target_column)
    order = torch.from_numpy(make_rng(seed, "held-out rows").permutation(len(table)))
    held_out_count = max(1, int(_HELD_OUT_FRACTION * len(table)))
    held_out_rows, training_rows = order[:held_out_count], order[held_out_count:]
    encoding = architecture.fit_encoding(table, spec)
    loaded = architecture.build_model(encoding, len(labels))
    module, inputs = loaded.module, architecture.encode_table(loaded, table, spec)

    optimizer = AdamState(module.parameters(), architecture.WEIGHT_DECAY)
    steps_per_epoch = math.ceil(len(training_rows) / batch_size)
    epoch_count = spec.epochs or max(architecture.EPOCH_COUNT, _MIN_STEP_COUNT // steps_per_epoch)
    for _ in tqdm(range(epoch_count), desc="training", unit="epoch", **PROGRESS_BAR_OPTIONS):
        for rows in training_rows[torch.randperm(len(training_rows))].split(batch_size):
            loss = nn.functional.cross_entropy(module(inputs[rows]), targets[rows])
            optimizer.update_parameters(loss)

    module.eval()
    with torch.no_grad():
        logits = torch.cat([module(inputs[rows]) for rows in held_out_rows.split(batch_size)])
    accuracy = int((logits.argmax(1) == targets[held_out_rows]).sum()) / held_out_count
    return TrainedModel(
        {name: to_numpy(tensor) for name, tensor in module.state_dict().items()},
        TrainingMetadata(encoding=encoding, labels=labels, held_out_accuracy=accuracy),
    )


def train_model(table: Table, spec: Model, seed: int) -> TrainedModel:
    """Train the model `spec.name` on the rows that have a `spec.target`, with a fifth held out.

    Raises an InputError if the target or an input column is unsuitable.
    """
    thread_count = torch.get_num_threads()
    torch.set_num_threads(1)  # rounding, which training amplifies, depends on the thread count
    try:
        with seed_global_rngs(seed), torch.inference_mode(False), torch.enable_grad():
            return _fit_model(table, spec, seed)
    finally:
        torch.set_num_threads(thread_count)


def rebuild_model(spec: Model, trained: TrainedModel) -> LoadedModel:
    """Return the model that `train_model` trained, with its encoder and its labels."""
    training = trained.training
    loaded = _ARCHITECTURES[spec.name].build_model(training.encoding, len(training.labels))
    loaded.module.load_state_dict({name: to_tensor(w) for name, w in trained.weights.items()})
    loaded.labels = [[label] for label in training.labels]
    loaded.description = training.model_dump_json()
    loaded.accuracy = training.held_out_accuracy
    return loaded
