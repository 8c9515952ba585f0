"""Extracting a study's example sets as rows: one pooled vector per example and layer."""

import importlib
from collections.abc import Callable, Generator, Mapping, Sequence
from contextlib import closing
from dataclasses import replace
from typing import TYPE_CHECKING, Any, cast

import numpy as np
from tqdm import tqdm

from cavcore.config.inputs import Setup
from cavcore.datasets.duplicates import profile_inputs
from cavcore.datasets.example_set import Examples, sample_indices
from cavcore.extraction.metadata import LayerSize, SetMetadata, SetName
from cavcore.extraction.pooling import make_pooler
from cavcore.extraction.source import ActivationSource, LayerBatch, ProvidedModel
from cavcore.utils.arrays import Array
from cavcore.utils.errors import InputError
from cavcore.utils.threads import PROGRESS_BAR_OPTIONS, map_in_threads
from cavcore.utils.versions import get_library_versions

if TYPE_CHECKING:  # the runner loads SciPy, which a study of stored arrays does not need here
    from cavcore.extraction.runner import ModelRunner

RowWriter = Callable[[Array, Array], None]  # takes ascending example indices and their rows

# A random pool without a `limit` is subsampled to this many values at its widest layer, but not
# below the minimum size, which widens the interval of a concept with 200 examples by only 2%.
_MAX_POOL_VALUE_COUNT = 1 << 27
_MIN_POOL_SAMPLE_SIZE = 5000


def open_source(
    setup: Setup,
    pool: Examples,
    provided: ProvidedModel = None,
    functions: Mapping[str, Any] | None = None,
) -> ActivationSource:
    """Open the model or the stored arrays of `setup`. The caller must close the result.

    `functions` has the in-memory class functions, by their placeholder names in `setup`.
    """
    module = importlib.import_module(setup.model.provider_module)
    return module.open_source(setup, pool, provided, functions or {})


def check_outputs(examples: Examples, outputs: Array) -> None:
    """Raise `InputError` if `outputs`, of shape (examples, outputs), has a non-finite value."""
    if invalid := np.flatnonzero(~np.isfinite(outputs).all(axis=1)).tolist():
        raise InputError(
            f"The model's output is NaN or infinite for {examples.describe_example(invalid[0])}."
        )


class Extractor:
    """A study's example sets, validated against the source of their activations.

    `sets` is in the order of `setup.sets`, so the random pool is first. `runner` is `source` if
    that runs a model, and None for stored arrays.
    """

    def __init__(self, setup: Setup, sets: Sequence[Examples], source: ActivationSource) -> None:
        setup = setup.replace(layers=source.layers)
        self.setup, self.sets, self.source = setup, sets, source
        self.runner = None if setup.model.source == "activations" else cast("ModelRunner", source)
        pool = sets[0]
        self.poolers = [
            make_pooler(layer, layout, pool.kind)
            for layer, layout in zip(setup.layers, source.layouts, strict=True)
        ]
        if len({pooler.name for pooler in self.poolers}) < len(
            {layer.name for layer in setup.layers}
        ):
            raise InputError("layers: one layer is listed twice, by its name and by its index.")
        if setup.sets[0].examples.limit is None:
            max_width = max(pooler.width for pooler in self.poolers)
            max_size = max(_MIN_POOL_SAMPLE_SIZE, _MAX_POOL_VALUE_COUNT // max_width)
            indices = sample_indices(len(pool), max_size, setup.data_seed, "random")
            self.sets = [pool[indices], *sets[1:]]
        for examples in sets:
            source.check_examples(examples)
        self._class_indices = {named.name: k for k, named in enumerate(setup.classes)}
        self._set_indices = {(named.role, named.name): k for k, named in enumerate(setup.sets)}

    def get_runner(self) -> "ModelRunner":
        """Return the model's runner. Raise `InputError` if the study has only stored arrays."""
        if self.runner is None:
            raise InputError("This needs a model to run, but model.source is 'activations'.")
        return self.runner

    def get_examples(self, name: SetName) -> Examples:
        """Return the examples of the set with this (role, name)."""
        return self.sets[self._set_indices[name]]

    def get_layer_sizes(self) -> list[LayerSize]:
        """Return the row width of each layer, as configured and with its positions pooled."""
        sizes = []
        layers, layouts = self.setup.layers, self.source.layouts
        for layer, pooler, layout in zip(layers, self.poolers, layouts, strict=True):
            axis, width = pooler.channel_axis, pooler.width
            channel_count = max(layout.shape, default=1) if axis is None else layout.shape[axis]
            pooled = min(width, channel_count)
            sizes.append(LayerSize(name=layout.name, layer=layer, width=width, pooled_width=pooled))
        return sizes

    def iterate_rows(
        self,
        examples: Examples,
        layers: Sequence[int],
        class_name: str | None,
        include_outputs: bool = False,
    ) -> Generator[tuple[LayerBatch, list[Array]]]:
        """Yield each batch and its float32 rows, of shape (batch, width), at each layer index.

        The rows are gradients of the class `class_name`, or activations if that is None. Raise
        `InputError` for a row that is not finite.
        """
        is_gradient = class_name is not None
        class_index = None if class_name is None else self._class_indices[class_name]
        poolers = [self.poolers[layer] for layer in layers]
        axes = [pooler.pooled_channel_axis for pooler in poolers]
        for batch in self.source.read_batches(examples, layers, class_index, include_outputs, axes):
            layer_rows = []
            for pooler, values, mask in zip(poolers, batch.values, batch.masks, strict=True):
                rows = pooler(values, mask, is_gradient)
                is_finite = np.isfinite(rows).all(axis=1)
                if not is_finite.all():
                    example = examples.describe_example(batch.indices[is_finite.argmin()])
                    raise InputError(
                        f"The layer {pooler.name!r} has NaN or infinite "
                        f"{'gradients' if is_gradient else 'activations'} for {example}. Remove "
                        "that example, or check the model's weights and preprocessing."
                    )
                layer_rows.append(rows)
            yield batch, layer_rows

    def check_gradients(self) -> None:
        """Compute the gradients of one example, so that errors surface before the extraction."""
        last_class = list(self._class_indices)[-1]
        list(self.iterate_rows(self.sets[-1][:1], range(len(self.poolers)), last_class))

    def extract_set(
        self, set_index: int, shard: slice, writers: Mapping[int, RowWriter]
    ) -> tuple[list[SetMetadata], Array]:
        """Pass the rows of the slice `shard` of a set to `writers`, which is keyed by layer index.

        Return the metadata at each of those layers, and the stored model outputs, of shape
        (examples, outputs).
        """
        named, examples = self.setup.sets[set_index], self.sets[set_index][shard]
        class_name = named.name if named.role == "class" else None
        outputs = np.empty((len(examples), 0), np.float32)
        position_means = {
            layer: np.zeros(self.poolers[layer].shape)
            for layer in writers
            if class_name is None and self.poolers[layer].pooling not in ("flatten", "mean")
        }

        def write_rows(item: tuple[LayerBatch, list[Array]]) -> LayerBatch:
            batch, layer_rows = item
            for write, rows in zip(writers.values(), layer_rows, strict=True):
                write(batch.indices, rows)
            return batch

        batches = self.iterate_rows(examples, list(writers), class_name, include_outputs=True)
        bar = tqdm(total=len(examples), desc=examples.key, unit=" examples", **PROGRESS_BAR_OPTIONS)
        with closing(batches), bar:
            # Writing a batch takes longer than its forward pass on a GPU, so it gets a thread.
            for batch in map_in_threads(write_rows, batches, worker_count=1):
                for layer, values, mask in zip(writers, batch.values, batch.masks, strict=True):
                    if layer in position_means:
                        rows = replace(self.poolers[layer], pooling="mean")(values, mask, False)
                        position_means[layer] += rows.sum(axis=0, dtype=float) / len(examples)
                if batch.outputs is not None:
                    if not outputs.size:
                        shape = len(examples), batch.outputs.shape[1]
                        outputs = np.empty_like(batch.outputs, shape=shape)
                    outputs[batch.indices] = batch.outputs
                bar.update(len(batch.indices))
        check_outputs(examples, outputs)
        if self.runner:
            self.runner.check_deterministic()
        metadata = self._build_metadata(set_index, examples, outputs)
        return [self._add_layer(metadata, k, position_means.get(k)) for k in writers], outputs

    def _build_metadata(self, set_index: int, examples: Examples, outputs: Array) -> SetMetadata:
        named, runner = self.setup.sets[set_index], self.runner
        metadata = SetMetadata(
            role=named.role,
            name=named.name,
            examples=len(examples),
            shape=(),
            design=examples.design,
            groups=examples.selected_groups,
            inputs=profile_inputs(self.sets[set_index]),
            available=len(examples.items),
            cut=runner.count_truncated(examples) if runner else 0,
            model_accuracy=runner.accuracy if runner else None,
            versions=get_library_versions(),
        )
        if named.role != "class" or runner is None:
            return metadata
        class_index = self._class_indices[named.name]
        target = runner.targets.class_targets[class_index]
        fraction = runner.targets.compute_predicted_fractions(outputs)[class_index]
        hit_count = None if np.isnan(fraction) else round(fraction * len(examples))
        return metadata.replace(index=target.index, label=target.label, hits=hit_count)

    def _add_layer(
        self, metadata: SetMetadata, layer: int, position_mean: Array | None
    ) -> SetMetadata:
        pooler, layout = self.poolers[layer], self.source.layouts[layer]
        return metadata.replace(
            layer=pooler.name,
            pooling=pooler.pooling,
            shape=pooler.shape,
            channel_axis=pooler.channel_axis,
            depth=layout.depth,
            site=layout.site,
            position_mean=[] if position_mean is None else position_mean.tolist(),
        )
