"""The activation source that runs example sets through a model of any framework."""

import random
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from functools import cached_property, partial
from typing import Any, NamedTuple, TypeVar

import numpy as np

from cavcore.config.inputs import Layer, Setup
from cavcore.datasets.example_set import Examples
from cavcore.datasets.user_code import UserCode, wrap_user_errors
from cavcore.extraction import batching
from cavcore.extraction.batching import count_values, stack_inputs, unstack_examples
from cavcore.extraction.identity import compute_content_digest
from cavcore.extraction.masks import get_token_ids
from cavcore.extraction.metadata import ModelIdentity
from cavcore.extraction.model_validation import ModelValidator, wrap_model_errors
from cavcore.extraction.network import ForwardOptions, ForwardResult, Network, Readout
from cavcore.extraction.padding import PaddingRemover, TrimmedForward
from cavcore.extraction.pooling import resolve_pooling
from cavcore.extraction.source import LayerBatch, Layout, expand_layer_patterns
from cavcore.extraction.targets import Targets
from cavcore.utils.arrays import Array, to_numpy
from cavcore.utils.errors import InputError
from cavcore.utils.threads import get_thread_count, make_slices, map_in_threads

# Limits on a batch's largest tensor. On a CPU, batches that fit in the cache are the fastest.
_MAX_CPU_VALUE_COUNT = 1 << 21
_MAX_GPU_VALUE_COUNT = 1 << 26
_MAX_BATCH_SIZE = 4096
_PREFETCH_BATCH_COUNT = 2
_ENCODING_CHUNK_SIZES = {"images": 4, "texts": 256, "rows": 16_384}
_DIGEST_CHUNK_SIZE = 256
_IMAGE_DIGEST_CHUNK_SIZE = 16
_IDENTITY_EXAMPLE_COUNT = 4
_IDENTITY_OUTPUT_COUNT = 64
_MISSING_ENCODER_HINTS = {
    "texts": "Give model.preprocess, which converts a text to tensors.",
    "rows": "If the table holds texts, set `column`; if it lists images, set `image_column`.",
    "stored": "Use `model: {source: activations}`.",
}

Result = TypeVar("Result")


class ForwardBatch(NamedTuple):
    """A batch of a set's examples after its forward pass."""

    indices: Array  # of the examples in their set
    result: ForwardResult  # rows after the first `len(indices)` are copies that fill the batch
    masks: Sequence[Array | None]  # the token mask of each layer


@contextmanager
def seed_global_rngs(seed: int) -> Iterator[None]:
    """Seed the global generators of Python, NumPy and torch, and restore their states on exit."""
    with ExitStack() as cleanup:
        cleanup.callback(random.setstate, random.getstate())
        cleanup.callback(np.random.set_state, np.random.get_state())
        random.seed(seed)
        np.random.seed(seed % 2**32)
        if torch := sys.modules.get("torch"):
            cleanup.enter_context(torch.random.fork_rng(devices=[]))
            torch.default_generator.manual_seed(seed)
        yield


class ModelRunner(ExitStack):
    """Loads and validates a model, and runs examples through it. Implements `ActivationSource`.

    `open_network` loads the model, and registers on its `ExitStack` whatever `close` must undo.
    `functions` has the in-memory class functions, by their placeholder names in `setup`. The
    attribute `module` is the framework's model object.
    """

    def __init__(
        self,
        setup: Setup,
        pool: Examples,
        open_network: Callable[[UserCode, ExitStack], Network],
        functions: Mapping[str, Any],
    ) -> None:
        super().__init__()
        self._setup, self._pool = setup, pool
        with ExitStack() as cleanup:
            cleanup.enter_context(seed_global_rngs(0))  # every job must build the same model
            code = cleanup.enter_context(UserCode())
            self._network = network = open_network(code, cleanup)
            self._loaded = loaded = network.loaded
            self.module, self.accuracy = loaded.module, loaded.accuracy
            # User code may squeeze a batch axis of size 1.
            self._min_batch_size = 1 if loaded.from_library else 2
            if setup.model.labels:
                loaded.labels = [[label] for label in setup.model.labels]
            readout = self._build_readout(code, functions)
            self._mask_token_id = readout.mask_token_id if readout.needs_logits else None
            self._padding = PaddingRemover(network, setup.model)
            trial_batch = self._make_trial_batch(pool)
            self._trial_example_size = count_values(trial_batch) // 2
            trace = wrap_model_errors(pool, lambda: network.trace_layers(trial_batch, readout))
            self._trace, self._max_output_size = trace, trace.compute_max_output_size()
            self.layers = expand_layer_patterns(setup.layers, list(trace.get_call_counts()))
            self.layouts = wrap_model_errors(pool, lambda: [*map(trace.get_layout, self.layers)])
            if setup.sets:
                self._set_default_pooling(readout.task, trial_batch)
            self._validator = wrap_model_errors(pool, lambda: ModelValidator(network, trial_batch))
            self.targets = self._build_targets(readout)
            self.check_deterministic()
            check_independence = self._validator.check_batch_independence
            wrap_model_errors(pool, lambda: check_independence(pool, self._make_trial_batch))
            self.push(cleanup.pop_all())

    def _build_readout(self, code: UserCode, in_memory_functions: Mapping[str, Any]) -> Readout:
        classes, loaded, functions = self._setup.classes, self._loaded, {}
        task = self._setup.model.task or loaded.task
        for spec in classes:
            key = f"classes.{spec.name}.function" if spec.name else "The function"
            if spec.function and spec.function in in_memory_functions:
                functions[spec.name] = wrap_user_errors(key, in_memory_functions[spec.function])
            elif spec.function:
                functions[spec.name] = code.import_function(key, spec.function)
        needs_logits = len(functions) < len(classes) if classes else None
        if needs_logits and not loaded.has_head and task != "regression":
            raise InputError(
                "The model is not a trained classifier: it has no head, and returns embeddings. "
                "Give each class a `function` of them, or set model.name to a fine-tuned model."
            )
        is_masked_lm = task == "next_token" and loaded.is_masked_lm
        if needs_logits and is_masked_lm and loaded.mask_token_id is None:
            raise InputError(
                "A masked language model is measured at its mask token, whose index comes from its "
                "tokenizer. Give the tokenizer as `preprocess`."
            )
        mask_token_id = loaded.mask_token_id if is_masked_lm else None
        return Readout(needs_logits, functions, task, self._setup.model, mask_token_id)

    def _build_targets(self, readout: Readout) -> Targets:
        setup, task, output_count = self._setup, readout.task, len(self._validator.outputs)
        if self._network.ends_in_sigmoid and output_count - len(readout.functions) > 1:
            task = task or "multilabel"
        targets = Targets(setup.classes, self._loaded, output_count, task, setup.target)
        if setup.sets and all(named.role != "class" for named in setup.sets):
            return targets.get_effect_targets()  # no TCAV score needs the raw logits
        return targets

    def _set_default_pooling(self, task: str | None, batch: Any) -> None:
        """Pool causal language models at the last token, and masked sequences like texts."""
        lengths = {sequence.length for sequence in self._padding.find_sequences(batch)}
        for index, (layer, layout) in enumerate(zip(self.layers, self.layouts, strict=True)):
            shape, axis = layout.shape, layout.channel_axis
            is_sequence = len(shape) == 2 and axis is not None and shape[1 - axis] in lengths
            if task == "next_token" and not self._loaded.is_masked_lm:
                self.layers[index] = layer.replace(pooling=layer.pooling or "last")
            elif is_sequence and self._pool.kind != "texts":
                self.layers[index] = layer.replace(pooling=layer.pooling or "mean")

    def check_deterministic(self) -> None:
        """Raise `InputError` if the model no longer reproduces its first outputs."""
        wrap_model_errors(self._pool, self._validator.check_deterministic)

    def list_layouts(self) -> list[Layout]:
        """Return the layout of every layer call that can be captured."""
        layouts = []
        for name, call_count in self._trace.get_call_counts().items():
            for call in range(1, call_count + 1):
                with suppress(InputError):
                    layout = self._trace.get_layout(Layer(name=name, call=call))
                    label = f"{name} (call {call})" if call_count > 1 else name
                    layouts.append(layout._replace(name=label))
        return layouts

    @cached_property
    def plain_layouts(self) -> list[Layout]:
        """The layers, inside the study or not, that are called once and return one tensor."""
        return self._trace.list_plain_layouts()

    def compute_identity(self) -> ModelIdentity:
        """Return the digests of the weights and settings, and sample outputs if user code runs."""
        loaded, classes = self._loaded, self._setup.classes
        # Adding or removing any other class does not change the stored outputs.
        output_settings = [
            c.model_dump() for c in classes if c.function or not self.targets.stores_all_outputs
        ]
        if output_settings:
            has_logits = len(output_settings) < len(classes)
            output_settings.append({"logits": has_logits, "target": self._setup.target})
        settings = [self._network.settings_digest, loaded.description, loaded.labels]
        runs_user_code = not loaded.from_library or any(spec.function for spec in classes)
        return ModelIdentity(
            weights=compute_content_digest(self._network.iterate_weights()),
            settings=compute_content_digest([*settings, *output_settings]),
            outputs=self._compute_identity_outputs() if runs_user_code else [],
        )

    def _compute_identity_outputs(self) -> list[float]:
        outputs = []
        for index in range(min(_IDENTITY_EXAMPLE_COUNT, len(self._pool))):
            example = self._pool[index : index + 1]
            with seed_global_rngs(0):
                batch = self._make_trial_batch(example)
            values = wrap_model_errors(example, partial(self.compute_outputs, batch))
            outputs += np.nan_to_num(values[0, -_IDENTITY_OUTPUT_COUNT:]).tolist()
        return outputs

    def compute_input_digest(self, examples: Examples) -> str:
        """Return a digest of the encoded `examples`, or "" if their files determine them.

        They do not for edited examples, nor for texts and rows that name files for `preprocess`.
        """
        is_edited = any(
            s.pairing and s.pairing.edit and s.config_key == examples.key for s in self._setup.sets
        )
        if not (is_edited or (self._setup.model.preprocess and examples.kind != "images")):
            return ""
        chunk_size = _IMAGE_DIGEST_CHUNK_SIZE if examples.kind == "images" else _DIGEST_CHUNK_SIZE
        chunks = make_slices(len(examples), chunk_size)
        with seed_global_rngs(0):
            return compute_content_digest(self._encode_examples(examples[c]) for c in chunks)

    def _encode_examples(self, examples: Examples) -> Any:
        if examples.kind == "encoded":
            return examples.load_items()
        encoders = self._loaded.encoders
        if examples.kind not in encoders:
            raise InputError(
                f"{examples.key} holds {examples.kind}, but the model takes "
                f"{' or '.join(encoders)}. {_MISSING_ENCODER_HINTS.get(examples.kind, '')}"
            )
        inputs = wrap_model_errors(examples, lambda: encoders[examples.kind](examples.load_items()))
        if self._mask_token_id is not None:
            self._check_mask_tokens(examples, inputs, self._mask_token_id)
        return inputs

    def _check_mask_tokens(self, examples: Examples, inputs: Any, mask_token_id: int) -> None:
        for index, example in enumerate(unstack_examples(inputs)):
            token_ids = get_token_ids(self._network.get_named_inputs(example), example)
            if (count := int((token_ids == mask_token_id).sum())) != 1:
                vocabulary = self._loaded.vocabulary
                token = vocabulary.get_text(mask_token_id) if vocabulary else mask_token_id
                raise InputError(
                    f"{examples.describe_example(index)} has {count} mask tokens within the "
                    "model's maximum length. A masked language model is measured at its mask, so "
                    f"every text needs exactly one {token!r}."
                )

    def _make_trial_batch(self, examples: Examples) -> Any:
        """Return a batch of two copies of the first of `examples`."""
        return batching.repeat_first_example(stack_inputs(self._encode_examples(examples[:1])), 2)

    def encode_batch(self, examples: Examples) -> Any:
        """Return the model's inputs for `examples`, which must have one shape."""
        return wrap_model_errors(examples, lambda: stack_inputs(self._encode_examples(examples)))

    def compute_outputs(self, batch: Any) -> Array:
        """Return the (batch, outputs) matrix for an encoded `batch`."""
        return self._network.compute_outputs(batch)

    def check_examples(self, examples: Examples) -> None:
        """Raise `InputError` if the first of `examples` cannot be encoded."""
        self._encode_examples(examples[:1])

    def count_truncated(self, examples: Examples) -> int:
        """Return the number of texts that exceed the model's maximum length."""
        count_in_chunk = self._loaded.count_truncated
        if count_in_chunk is None or examples.kind != "texts":
            return 0
        chunks = make_slices(len(examples), _ENCODING_CHUNK_SIZES["texts"])
        return sum(count_in_chunk(examples[chunk].load_items()) for chunk in chunks)

    def encode_each(self, examples: Examples) -> list[Any]:
        """Return the model's input for each of `examples`, without a batch axis."""
        batches = (self.encode_batch(examples[k : k + 1]) for k in range(len(examples)))
        return [batching.select_examples(batch, 0) for batch in batches]

    def get_input_arrays(self, examples: Examples) -> list[Array]:
        """Return the largest input tensor of each encoded example, as a float32 array."""
        parts = map(batching.get_largest_part, self.encode_each(examples))
        return [to_numpy(part).astype(np.float32) for part in parts]

    def get_token_spans(self, text: Any) -> list[tuple[int, int]]:
        """Return the character offsets of each token of `text`, or [] if they are unknown."""
        return self._loaded.get_token_spans(text) if self._loaded.get_token_spans else []

    def _get_batch_size(self, example_size: int) -> int:
        """Return the batch size for examples with `example_size` input values each."""
        max_value_count = _MAX_CPU_VALUE_COUNT if self._network.on_cpu else _MAX_GPU_VALUE_COUNT
        expansion = self._max_output_size / self._trial_example_size
        size = min(int(max_value_count / (expansion * max(1, example_size))), _MAX_BATCH_SIZE)
        return self._setup.run.batch_size or max(self._min_batch_size, size)

    def _iterate_batches(self, examples: Examples) -> Iterator[tuple[Array, Any]]:
        batch_size = self._get_batch_size(self._trial_example_size)
        chunk_size = _ENCODING_CHUNK_SIZES.get(examples.kind, batch_size)
        chunks = make_slices(len(examples), chunk_size)
        worker_count, prefetch_count = 1, 1
        if examples.kind == "images" and not self._network.on_cpu and get_thread_count() > 1:
            # A GPU runs a batch much faster than one thread decodes it.
            worker_count = get_thread_count()
            prefetch_count = max(1, _PREFETCH_BATCH_COUNT * batch_size // chunk_size)
        encoded = map_in_threads(
            lambda c: self._encode_examples(examples[c]), chunks, worker_count, prefetch_count
        )
        is_unpadded = examples.kind == "texts" and self._loaded.vocabulary is not None
        if is_unpadded or self._network.compiles_each_shape:
            return batching.iterate_batches(chunks, encoded, self._get_batch_size)
        padding, get_key = self._padding, self._padding.get_batching_key
        encoded = (unstack_examples(x) if padding.find_sequences(x) else x for x in encoded)
        return batching.iterate_batches(chunks, encoded, self._get_batch_size, get_key)

    def _fill_batch(self, batch: Any, count: int) -> Any:
        """Repeat the `count` examples of `batch` up to a size that the model handles well."""
        size = self._min_batch_size
        if self._network.compiles_each_shape and count > 2:
            size = min(len(self._pool), self._get_batch_size(count_values(batch) // count))
        return batching.select_examples(batch, np.arange(size) % count) if size > count else batch

    @cached_property
    def _supports_replay(self) -> bool:
        return self._validator.supports_replay(self.layouts)

    def map_batches(
        self,
        examples: Examples,
        layers: Sequence[int | Layout],
        function: Callable[[ForwardBatch], Result],
        options: ForwardOptions,
    ) -> Iterator[Result]:
        """Yield `function(batch)` for each batch of `examples`, capturing `layers`.

        A layer is an index into the study's layers, or one of `plain_layouts`. `function` may be
        called from several threads at once.
        """
        layouts = [layer if isinstance(layer, Layout) else self.layouts[layer] for layer in layers]
        unpooled_layers = [
            k
            for k, layer in enumerate(layers)
            if not isinstance(layer, Layout)
            and resolve_pooling(self.layers[layer], layouts[k].shape, self._pool.kind) == "flatten"
        ]
        # For a single example or a table, optimizing the model takes more time than it saves.
        is_expensive = len(examples) > 1 and examples.kind != "rows"
        options = options._replace(
            use_replay=options.needs_shifts and self._supports_replay,
            optimize_model=is_expensive or self._setup.model.precision == "bfloat16",
        )
        with self._network.capture_layers(layouts, options) as forward:
            trimmed_forward = TrimmedForward(self._padding, forward, layouts, unpooled_layers)

            def process_batch(item: tuple[Array, Any]) -> Result:
                indices, batch = item

                def run_model() -> Result:
                    result = trimmed_forward(self._fill_batch(batch, len(indices)))
                    return function(ForwardBatch(indices, result, result.masks))

                batch_size = self._setup.run.batch_size or len(indices)
                return wrap_model_errors(examples[indices], run_model, batch_size)

            batches = self._iterate_batches(examples)
            yield from map_in_threads(process_batch, batches, self._network.worker_count)

    def read_batches(
        self,
        examples: Examples,
        layers: Sequence[int | Layout],
        class_index: int | None,
        include_outputs: bool = False,
        pooled_channel_axes: Sequence[int | None] = (),
    ) -> Iterator[LayerBatch]:
        """Yield activations or gradients. See `ActivationSource.read_batches`."""

        def read_batch(batch: ForwardBatch) -> LayerBatch:
            result, count = batch.result, len(batch.indices)
            values, outputs = result.values, None
            if class_index is not None:
                gradients = self.targets.compute_output_gradients(result.outputs, class_index)
                values = result.backward(gradients)
            if include_outputs:
                outputs = self.targets.select_stored_outputs(result.outputs[:count])
            masks = [None if mask is None else mask[:count] for mask in batch.masks]
            return LayerBatch(batch.indices, [array[:count] for array in values], masks, outputs)

        options = ForwardOptions(
            needs_gradients=class_index is not None,
            needs_outputs=include_outputs,
            pooled_channel_axes=pooled_channel_axes,
        )
        return self.map_batches(examples, layers, read_batch, options)
