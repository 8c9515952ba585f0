"""A context manager that applies an edit to a layer in every forward pass of a torch model."""

import inspect
import threading
from collections import deque
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from cavcore.concepts.torch_edits import Edit
from cavcore.config.inputs import Model
from cavcore.extraction.masks import get_mask_name, read_token_mask
from cavcore.extraction.metadata import Site
from cavcore.extraction.outputs import get_float_tensors, replace_tensor
from cavcore.models.torch._compat import is_in_backward, is_in_checkpoint
from cavcore.models.torch.calling import get_named_inputs
from cavcore.models.torch.interception import EAGER_MODE, InterceptedCall, intercept_method
from cavcore.models.torch.token_positions import Generation, TokenInputs, TokenWindow, find_window
from cavcore.models.torch.wrappers import find_layer_path
from cavcore.utils.arrays import Array
from cavcore.utils.errors import InputError

_MAX_CHECKPOINTED_CALL_COUNT = 4096


@dataclass
class _ForwardPass:
    """The state of the outermost running call of a module that contains the layer."""

    is_root: bool
    needs_gradients: bool = field(default_factory=torch.is_grad_enabled)
    tokens: TokenInputs = field(default_factory=TokenInputs)
    reuses_encoder: bool = False
    mask: Array | None = None
    has_mask: bool = False  # true also for a mask without padding, for which `mask` is None
    is_decoder: bool = False  # whether the layer is in the decoder of an encoder-decoder model
    call_count: int = 0
    is_edited: bool = False
    is_checkpointed: bool = False


class _ThreadState(threading.local):
    forward_pass: _ForwardPass | None = None
    generation: Generation | None = None
    call_count = 0  # calls of the layer outside forward passes of the root module


def _compute_checksum(batch: Tensor) -> tuple[float, ...]:
    values = batch.detach().float().nan_to_num()
    return *values.shape, values.sum().item(), values.square().sum().item()


class _EditHandlers:
    """The replacements of `forward` and `generate` that apply one edit."""

    def __init__(self, spec: Model, site: Site, edit: Edit) -> None:
        self._spec, self._site, self._edit = spec, site, edit
        self._state, self._is_active, self._has_edited = _ThreadState(), True, False
        # A checkpoint recomputes the layer without the pass's mask and out of call order. So each
        # call is recorded under its output's checksum, with its window or None if not edited.
        self._checkpointed = deque[tuple[tuple[float, ...], TokenWindow | None]](
            maxlen=_MAX_CHECKPOINTED_CALL_COUNT
        )

    def deactivate(self) -> None:
        """Make later backward passes through a checkpointed edit raise `InputError`."""
        self._is_active = False

    def _has_mask(self, inputs: Mapping[str, Any]) -> bool:
        mask = inputs.get(get_mask_name(self._spec))
        return isinstance(mask, Tensor) and mask.ndim == 2

    def _read_mask(self, module: nn.Module, inputs: Mapping[str, Any]) -> Array | None:
        if not self._has_mask(inputs):
            return None
        return read_token_mask(module, self._spec, inputs, is_needed=False)

    def handle_generate(self, call: InterceptedCall) -> Any:
        """Run `generate`, and record the prompt so that each decoding step finds its tokens."""
        if self._state.generation is not None:
            return call.run()
        config = getattr(call.module, "config", None)
        generation = Generation(getattr(config, "is_encoder_decoder", False))
        # The inputs of an encoder-decoder model are the encoder's, and not the decoder's prompt.
        if not generation.is_encoder_decoder:
            inputs = {"inputs": next(iter(call.arguments), None)} | call.keywords
            generation.prompt_length = TokenInputs.from_inputs(inputs).token_count
            generation.prompt_mask = self._read_mask(call.module, inputs)
        self._state.generation = generation
        try:
            return call.run()
        finally:
            self._state.generation = None

    def _record_inputs(self, current: _ForwardPass, call: InterceptedCall) -> None:
        inputs = get_named_inputs(call.module, call.arguments) | call.keywords
        if not current.is_decoder and inputs.get("encoder_hidden_states") is not None:
            current.is_decoder, current.tokens, current.has_mask = True, TokenInputs(), False
        if current.tokens.token_count is None:
            current.tokens = TokenInputs.from_inputs(inputs)
        current.reuses_encoder |= inputs.get("encoder_outputs") is not None
        if not current.has_mask:
            current.has_mask = self._has_mask(inputs)
            current.mask = self._read_mask(call.module, inputs)

    def _check_edited(self, current: _ForwardPass) -> None:
        # Later decoding steps reuse the output of an encoder, which was edited when it ran.
        state = self._state
        is_decoding = state.generation or current.reuses_encoder or current.tokens.cached_count
        is_expected = current.is_root or self._site.calls == 1
        if is_expected and not current.is_edited and not (is_decoding and self._has_edited):
            raise InputError(
                f"The edit had no effect: it applies to call {self._site.call} of the layer "
                f"{self._site.module!r}, which ran {current.call_count} times in this pass. Edit a "
                "layer that every pass calls as a module, in the calling thread; a traced or "
                "exported model calls none."
            )

    def _check_active(self, _gradient: Tensor) -> None:
        if not self._is_active:
            raise InputError(
                f"Gradient checkpointing would recompute the layer {self._site.module!r} without "
                "the edit. Call backward() inside the steer() or erase() block."
            )

    def handle_ancestor(self, is_root: bool, call: InterceptedCall) -> Any:
        """Run a module that contains the layer, and check that the edit was applied."""
        if is_in_backward():
            return call.run()
        if current := self._state.forward_pass:
            self._record_inputs(current, call)
            return call.run()
        current = _ForwardPass(is_root)
        self._record_inputs(current, call)
        self._state.forward_pass = current
        try:
            output = call.run()
        finally:
            self._state.forward_pass = None
        self._check_edited(current)
        if current.is_checkpointed:
            for tensor in get_float_tensors(output).values():
                if tensor.requires_grad:
                    tensor.register_hook(self._check_active)
        return output

    def _register_call(self, current: _ForwardPass) -> TokenWindow | None:
        """Count a call of the layer, and return its window, or None if it is not to be edited."""
        state = self._state
        current.call_count += 1
        call_number = current.call_count
        if not current.is_root:
            call_number = state.call_count = state.call_count % self._site.calls + 1
        if call_number != self._site.call:
            return None
        current.is_edited = self._has_edited = True
        generation = state.generation
        # An encoder runs once, before the decoder's steps.
        if generation and (current.is_decoder or not generation.is_encoder_decoder):
            return generation.advance_window(current.tokens, current.mask)
        return find_window(current.tokens, current.mask)

    def _find_recorded_window(self, batch: Tensor) -> TokenWindow | None:
        checksum = _compute_checksum(batch)
        for recorded, window in reversed(self._checkpointed):
            if recorded == checksum:
                return window
        raise InputError(
            f"Gradient checkpointing recomputes the layer {self._site.module!r} for a forward pass "
            "that ran outside this steer() or erase() block, or that is not deterministic. Run "
            "both passes inside the block, or disable checkpointing."
        )

    def handle_layer(self, call: InterceptedCall) -> Any:
        """Run the layer, and return its edited output."""
        site, output = self._site, call.run()
        batch = get_float_tensors(output)[site.output].movedim(site.batch_axis, 0)
        if is_in_backward():
            window = self._find_recorded_window(batch)
        else:
            current = self._state.forward_pass or _ForwardPass(is_root=False)
            window = self._register_call(current)
            if current.needs_gradients and is_in_checkpoint():
                current.is_checkpointed = True
                self._checkpointed.append((_compute_checksum(batch), window))
        if window is None or not len(batch):
            return output
        edited = self._edit.apply(batch, window)
        return replace_tensor(output, site.output, edited.movedim(0, site.batch_axis))


@contextmanager
def apply_edit(model: nn.Module, spec: Model, site: Site, edit: Edit) -> Iterator[None]:
    """Apply `edit` at `site` in every forward pass of `model`, until the context exits.

    `spec` names the model's mask argument. A pass that skips the layer raises `InputError`.
    """
    *ancestors, layer = find_layer_path(model, site.module)
    handlers = _EditHandlers(spec, site, edit)
    with EAGER_MODE, ExitStack() as stack:
        stack.callback(handlers.deactivate)
        for ancestor in ancestors:
            handler = partial(handlers.handle_ancestor, ancestor is ancestors[0])
            stack.enter_context(intercept_method(ancestor, "forward", handler))
            if inspect.isfunction(getattr(type(ancestor), "generate", None)):
                generate = handlers.handle_generate
                stack.enter_context(intercept_method(ancestor, "generate", generate))
        stack.enter_context(intercept_method(layer, "forward", handlers.handle_layer))
        yield
