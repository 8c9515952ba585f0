"""Converting what a torch model returns to a matrix of shape (examples, outputs)."""

import inspect
from collections.abc import Mapping
from contextlib import ExitStack, suppress
from typing import Any

import torch
from torch import Tensor, nn

from cavcore.datasets.model_inputs import list_parts
from cavcore.extraction.masks import find_token_mask, get_mask_name, get_token_ids
from cavcore.extraction.network import Readout
from cavcore.extraction.outputs import find_logits, make_function_column, sample_output_values
from cavcore.extraction.targets import PROBABILITY_OUTPUT_MESSAGE
from cavcore.models.torch._compat import WEIGHTED_NODE_PREFIXES, get_view_base
from cavcore.models.torch.calling import call_model, copy_inputs, get_named_inputs
from cavcore.models.torch.optimization import ONEDNN_NODE_PREFIX
from cavcore.models.torch.patching import add_forward_hooks
from cavcore.models.torch.wrappers import trace_input_name
from cavcore.utils.errors import InputError

_OUTPUT_ACTIVATIONS = (nn.Softmax, nn.LogSoftmax, nn.Sigmoid)
_ACTIVATION_ATTRIBUTE = "cavcore_activation"  # on an output: the module's type and its input


def _record_activation(module: nn.Module, inputs: tuple[Tensor, ...], output: Tensor) -> None:
    vars(output)[_ACTIVATION_ATTRIBUTE] = type(module), inputs[0]


def _are_probabilities(outputs: Tensor) -> bool:
    """Return whether `outputs` are probabilities or their logarithms, by range and by graph.

    In the autograd graph, a sigmoid or softmax must follow the last layer that has weights.
    """
    if outputs.grad_fn is None or outputs.max() > 1:
        return False
    activation_prefixes: tuple[str, ...] = ()
    if outputs.min() >= 0:
        activation_prefixes += "Sigmoid", "Softmax"
    if outputs.max() <= 0:
        activation_prefixes += "Sigmoid", "LogSigmoid"
    pending, visited = [outputs.grad_fn], set()
    while pending and activation_prefixes:
        node = pending.pop()
        visited.add(node)
        if node.name().startswith(activation_prefixes):
            return True
        if not node.name().startswith((*WEIGHTED_NODE_PREFIXES, ONEDNN_NODE_PREFIX)):
            pending += [child for child, _ in node.next_functions if child and child not in visited]
    return False


class OutputReader(ExitStack):
    """Runs a model and reads its outputs as `readout` specifies, until it is closed.

    It reads the input of a final softmax or sigmoid module instead of its output, and adds the
    module's type to `skipped_activations`.
    """

    def __init__(self, model: nn.Module, readout: Readout, sample_batch: Any) -> None:
        super().__init__()
        self.skipped_activations = set[type[nn.Module]]()
        self._readout, self._predicts_tokens = readout, readout.task == "next_token"
        self._forward_parameters = inspect.signature(model.forward).parameters
        self._mask_alias = trace_input_name(model, sample_batch, get_mask_name(readout.spec))
        if readout.task != "regression":
            activations = [m for m in model.modules() if isinstance(m, _OUTPUT_ACTIVATIONS)]
            self.enter_context(add_forward_hooks(activations, _record_activation))

    def get_named_inputs(self, model: nn.Module, batch: Any) -> Mapping[str, Any]:
        """Return the parts of `batch` by name, with the mask named as the inner module names it."""
        aliases = {self._mask_alias: get_mask_name(self._readout.spec)}
        parts = get_named_inputs(model, batch)
        return {aliases.get(name, name): part for name, part in parts.items()}

    def _find_token_indices(self, model: nn.Module, batch: Any) -> Tensor | None:
        """Return the index of each text's mask token or last token; None if that is always -1."""
        inputs, readout = self.get_named_inputs(model, batch), self._readout
        if readout.mask_token_id is not None:
            return (get_token_ids(inputs, batch) == readout.mask_token_id).int().argmax(1)
        mask = find_token_mask(model, readout.spec, inputs, is_needed=True, in_decoder=True)
        if mask is None or mask[:, -1].all():
            return None
        return torch.from_numpy(mask.shape[1] - 1 - mask[:, ::-1].argmax(axis=1))

    def _read_logits(self, output: Any, example_count: int, token_indices: Tensor | None) -> Tensor:
        readout = self._readout
        logits = find_logits(output, example_count, readout.spec.output, self._predicts_tokens)
        activation, inputs = getattr(get_view_base(logits), _ACTIVATION_ATTRIBUTE, (None, logits))
        if activation and inputs.numel() == logits.numel() and logits.is_contiguous():
            self.skipped_activations.add(activation)
            logits = inputs.reshape(logits.shape)
        if readout.task != "regression" and readout.needs_logits and _are_probabilities(logits):
            raise InputError(PROBABILITY_OUTPUT_MESSAGE)
        if self._predicts_tokens and logits.ndim == 3:
            if token_indices is None:
                logits = logits[:, -1]
            else:
                logits = logits[torch.arange(example_count), token_indices]
        return logits.reshape(example_count, -1)

    def compute_outputs(self, model: nn.Module, batch: Any) -> Tensor:
        """Return the logits and then each class function's value, as (examples, outputs).

        `model` is the reader's model or an optimized copy of it.
        """
        readout, example_count = self._readout, len(list_parts(batch)[0])
        token_indices = None
        options: dict[str, Any] = {}
        if self._predicts_tokens:
            token_indices = self._find_token_indices(model, batch)
            options["use_cache"] = False
            has_loss = isinstance(batch, dict) and "labels" in batch
            if token_indices is None and not readout.functions and not has_loss:
                options["logits_to_keep"] = 1  # the head is half of a small model's computation
        options = {name: options[name] for name in options if name in self._forward_parameters}
        output = call_model(model, copy_inputs(model, batch), **options)

        if readout.needs_logits is None:  # without a class, any of the output's values will do
            with suppress(InputError):
                return self._read_logits(output, example_count, token_indices)
            return sample_output_values(output, example_count, torch)

        columns = []
        if readout.needs_logits:
            columns.append(self._read_logits(output, example_count, token_indices))
        for name, function in readout.functions.items():
            columns.append(make_function_column(name, function(output), example_count, torch))
            if len({column.requires_grad for column in columns}) > 1:
                raise InputError(
                    "The `function` of a class cuts the gradient, as detach() does. Return a "
                    "tensor that is differentiable with respect to the model's output."
                )
        return columns[0] if len(columns) == 1 else torch.cat(columns, 1)
