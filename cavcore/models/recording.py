"""Visiting the captured layers of a forward pass, and replaying its calls in a shifted pass.

A shift at a layer does not change what ran before it. So a shifted pass can reuse the recorded
outputs of those calls, and only has to run the modules after the layer.
"""

from collections import Counter, deque
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from cavcore.extraction.metadata import Site
from cavcore.extraction.outputs import get_float_tensors, replace_tensor
from cavcore.utils.errors import InputError

CapturedLayer = tuple[Any, Site]  # a torch module or a Keras layer, and the site of its tensor
# Takes the index of a captured layer and its tensor, and returns the tensor that replaces it.
TensorVisitor = Callable[[int, Any], Any]


class RecordedCall(NamedTuple):
    """A finished call of a torch module or a Keras layer."""

    module: Any
    output: Any


class StopForward(BaseException):
    """Aborts a forward pass after the last captured layer. `except Exception` does not catch it."""


class CallRecorder:
    """Calls `visit` on the tensor of each of `layers` in one forward pass.

    With `use_replay`, it records the outputs that a pass of `make_shifted_pass` can reuse.
    """

    def __init__(
        self, layers: Sequence[CapturedLayer], visit: TensorVisitor, use_replay: bool = False
    ) -> None:
        self._layers, self._visit, self._use_replay = layers, visit, use_replay
        self._call_counts = Counter[int]()  # by the id of the module
        self._stack: list[list[RecordedCall]] = [[]]  # the finished calls inside each running one
        # For each layer index that has run: the outermost calls up to and including the layer's.
        self._prefixes: dict[int, list[RecordedCall]] = {}

    def run_call(self, module: Any, run: Callable[[], Any]) -> Any:
        """Return the output of `run`, which is a call of `module`."""
        if not self._use_replay or len(self._prefixes) == len(self._layers):
            return run()
        self._stack.append([])
        try:
            output = run()
        finally:
            self._stack.pop()
        self._stack[-1].append(RecordedCall(module, output))
        return output

    def finish_call(self, module: Any, output: Any) -> Any:
        """Count a call of `module`. Return its `output`, with each captured tensor visited."""
        self._call_counts[id(module)] += 1
        for index, (layer_module, site) in enumerate(self._layers):
            if layer_module is module and site.call == self._call_counts[id(module)]:
                self._prefixes[index] = [call for calls in self._stack for call in calls]
                output = self._visit_output(index, output)
        return output

    def _visit_output(self, index: int, output: Any) -> Any:
        key = self._layers[index][1].output
        return replace_tensor(output, key, self._visit(index, get_float_tensors(output)[key]))

    def make_shifted_pass(self, index: int, add_shift: Callable[[Any], Any]) -> "CallRecorder":
        """Return the recorder of another pass over the batch, which shifts the layer `index`."""
        arguments = [self._layers[index]], lambda _index, tensor: add_shift(tensor)
        if self._use_replay:
            return _CallReplayer(*arguments, self._prefixes[index])
        return CallRecorder(*arguments)

    def check_all_reached(self) -> None:
        """Raise an InputError if the forward pass skipped a layer."""
        for index, (_, site) in enumerate(self._layers):
            if index not in self._prefixes:
                raise InputError(
                    f"The layer {site.module!r} runs for some inputs only. Select another layer."
                )


class _CallReplayer(CallRecorder):
    """Reuses the outputs of `prefix`, whose last call is that of the only entry of `layers`."""

    def __init__(
        self, layers: Sequence[CapturedLayer], visit: TensorVisitor, prefix: list[RecordedCall]
    ) -> None:
        super().__init__(layers, visit)
        self._pending_calls, self._is_visited = deque(prefix), False

    def run_call(self, module: Any, run: Callable[[], Any]) -> Any:
        if self._pending_calls and self._pending_calls[0].module is module:
            return self._pending_calls.popleft().output
        return run()

    def finish_call(self, module: Any, output: Any) -> Any:
        if self._pending_calls or self._is_visited:
            return output
        self._is_visited = True
        return self._visit_output(0, output)


def check_gradients(sites: Sequence[Site], gradients: Sequence[Any]) -> None:
    """Raise `InputError` if the gradient at one of `sites` is None."""
    for site, gradient in zip(sites, gradients, strict=True):
        if gradient is None:
            raise InputError(
                f"The class's output does not depend on the layer {site.module!r}, or the model or "
                "the class's function blocks its gradient, as detach() and no_grad do. Select a "
                "layer from which the output is computed."
            )
