"""The interface that each framework implements for `ModelRunner`."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

from cavcore.config.inputs import Model
from cavcore.extraction.source import Layout
from cavcore.extraction.tracing import LayerTrace
from cavcore.utils.arrays import Array

# Converts examples to model inputs: either one stacked batch, or a list with an input for each.
Encoder = Callable[[Any], Any]


@dataclass(frozen=True)
class Vocabulary:
    """The conversion between a language model's token texts and token indices."""

    get_index: Callable[[str], int]
    get_text: Callable[[int], str]


@dataclass
class LoadedModel:
    """A framework's model object, with its input encoders and its known properties."""

    module: Any
    encoders: dict[str, Encoder]  # by kind of example
    labels: list[list[str]] = field(default_factory=list)  # the synonyms of each output's label
    # A model that cavcore loaded from a library is not shared with the caller. It is safe to
    # rewrite it, to call it from several threads and to pass it a batch of one.
    from_library: bool = True
    description: str = ""  # settings outside `module` that affect results, such as the tokenizer's
    task: str | None = None  # if the model declares one
    has_head: bool = True  # False if it is known to return embeddings instead of logits
    accuracy: float | None = None  # on held-out rows, for a model that the study trained
    count_truncated: Callable[[list[Any]], int] | None = None  # texts over the maximum length
    get_token_spans: Callable[[Any], list[tuple[int, int]]] | None = None  # character offsets
    vocabulary: Vocabulary | None = None
    is_masked_lm: bool = False  # whether it predicts the token at `mask_token_id`, not the next
    mask_token_id: int | None = None


class Readout(NamedTuple):
    """The columns of the output matrix: the logits, then the value of each class function."""

    needs_logits: bool | None  # None if there is no class, so that any output values suffice
    functions: Mapping[str, Callable[[Any], Any]]  # by class name
    task: str | None
    spec: Model
    mask_token_id: int | None = None  # the token at which logits are read, if not the last


class ForwardOptions(NamedTuple):
    """What a forward pass must provide. It returns activations only without gradients or shifts."""

    needs_gradients: bool = False
    needs_shifts: bool = False
    needs_outputs: bool = True  # if False, the pass may stop after the last captured layer
    use_replay: bool = False  # whether a shifted pass may reuse the outputs of earlier layers
    pooled_channel_axes: Sequence[int | None] = ()  # see `ActivationSource.read_batches`
    sum_over_batch: Sequence[bool] = ()  # per layer, whether gradients may be summed over examples
    optimize_model: bool = False  # whether to spend time on rewriting the model for speed


class ForwardResult(NamedTuple):
    """The result of one forward pass. Lists have an entry for each captured layer."""

    values: list[Array]  # the activations, if `ForwardOptions` allows them
    shapes: list[tuple[int, ...]]  # with the batch axis first
    outputs: Array  # (batch, outputs), as `Readout` defines them
    masks: Sequence[Array | None]  # token masks; a `Network` gives those that the model computes
    # Takes a target's gradient with respect to `outputs`, and returns its gradient at each layer.
    backward: Callable[[Array], list[Array]]
    # Takes a layer index and an array to add to that layer's output, and returns the new outputs.
    forward_with_shift: Callable[[int, Array], Array]


# Takes a batch and whether it contains padding.
ForwardFunction = Callable[[Any, bool], ForwardResult]


class Network(Protocol):
    """A loaded model in one framework. `trace_layers` must run before any forward pass."""

    loaded: LoadedModel
    settings_digest: str  # of the layers' options
    on_cpu: bool
    compiles_each_shape: bool  # if True, a short batch is filled up to avoid a compilation
    worker_count: int  # number of batches to run concurrently
    ends_in_sigmoid: bool

    def trace_layers(self, trial_batch: Any, readout: Readout, /) -> LayerTrace:
        """Return the layer calls for a batch of two copies of an example."""

    def has_new_layers(self) -> bool:
        """Return whether a forward pass has replaced any of the model's layers."""

    def compute_outputs(self, batch: Any) -> Array:
        """Return the (batch, outputs) matrix that `Readout` defines."""

    def get_named_inputs(self, batch: Any) -> Mapping[str, Any]:
        """Return the tensors of `batch` by the names of the model's inputs."""

    def capture_layers(
        self, layouts: Sequence[Layout], options: ForwardOptions, /
    ) -> AbstractContextManager[ForwardFunction]:
        """Return a context that provides a forward function which captures these layers."""

    def iterate_weights(self) -> Iterator[Any]:
        """Yield the model's weights, for their digest."""
