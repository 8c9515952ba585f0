"""The implementation of `Results.steer`, `Results.erase` and `Results.locate`.

Modules that load torch are imported inside functions, so `locate` on a Keras model loads none.
"""

import math
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, closing, contextmanager
from numbers import Real
from typing import Any, Protocol, runtime_checkable

import numpy as np
import pandas as pd

from cavcore.api.in_memory import get_layer_name, get_model_source
from cavcore.api.inputs import Preprocess, check_preprocess, merge_batches, read_inputs
from cavcore.concepts.erasure import MAX_RESIDUAL_SHARE
from cavcore.concepts.pooled_erasure import MeasuredErasure
from cavcore.concepts.shift import Eraser, Erasure, Locator, Shift
from cavcore.config.inputs import DEFAULT_TARGET, Layer, Model, Run, Setup
from cavcore.extraction.extractor import open_source
from cavcore.extraction.metadata import Site
from cavcore.extraction.source import InMemoryModel
from cavcore.utils.arrays import Array
from cavcore.utils.errors import InputError, format_values, suggest_choices

# The keys of the study's `model` section that also apply to the caller's model.
_MODEL_KEYS = ("task", "output", "mask", "padding_mask")
_TOKENIZER_KEYS = ("chat", "max_length")


class LayerShifts(Protocol):
    """The concepts at one layer, estimated in memory or read from a file."""

    concepts: list[str]

    def get_shift(self, concept: str) -> Shift:
        """Return the concept's shift."""

    def get_locator(self, concept: str) -> Locator:
        """Return the concept's locator."""

    def get_eraser(self, concept: str) -> Eraser:
        """Return the eraser that was fitted to the layer's pooled rows."""


@runtime_checkable
class MeasurableShifts(Protocol):
    """The `LayerShifts` of a study that can run its examples again."""

    def measure_erasure(self, concept: str, net: Any) -> MeasuredErasure:
        """Select an eraser by its measured effect. `net` is the model that will be edited."""


ModelShifts = Mapping[str, LayerShifts]  # by the layer's name in the tables


def _resolve_model_name(model: str | None, shifts: Mapping[str, ModelShifts]) -> str:
    if model is None:
        if len(shifts) > 1:
            names = format_values(shifts)
            raise InputError(f"The study has several models. Select one with model=: {names}.")
        return next(iter(shifts))
    if "" in shifts and str(model):
        raise InputError(f"The study has no model {model!r}. It has one, so leave out model=.")
    if str(model) not in shifts:
        raise InputError(f"The study has no model {model!r}. {suggest_choices(model, shifts)}")
    return str(model)


class ModelEditor:
    """Applies the concepts of one of a study's models, named `model`, to the caller's `net`.

    `shifts` and `preprocess` are indexed by model name. `config` and `tables` are the study's.
    """

    def __init__(
        self,
        net: Any,
        model: str | None,
        shifts: Mapping[str, ModelShifts],
        config: Mapping[str, Any],
        preprocess: Mapping[str, Preprocess],
        tables: Mapping[str, pd.DataFrame],
    ) -> None:
        source, name = get_model_source(net), _resolve_model_name(model, shifts)
        self._net, self._layers, self._preprocess = net, shifts[name], preprocess.get(name)
        self._model_name, self._tables, self._is_keras = name, tables, source == "keras"
        section = config.get("models", {}).get(name) or config.get("model", {})
        options = {key: section.get(key) for key in _MODEL_KEYS}
        self._spec = Model(source=source, name="model", **options)
        self._tokenizer_spec = self._spec.replace(**{k: section.get(k) for k in _TOKENIZER_KEYS})

    def _resolve_layer(self, layer: Any) -> str:
        """Return the layer's name in the study's tables."""
        if self._is_keras:
            name = get_layer_name(self._net, layer)
            nested = (path for path in self._layers if path.endswith(f".{name}"))
            match = name if name in self._layers else next(nested, None)
        else:
            from cavcore.models.torch.wrappers import match_layer_name, unwrap_module

            module = unwrap_module(self._net)
            name = layer if isinstance(layer, str) else get_layer_name(module, layer)
            match = match_layer_name(name, self._layers)
        if match is None:
            hint = suggest_choices(name, self._layers)
            raise InputError(f"The study has no layer {name!r}. {hint}")
        return match

    def _find_concept(self, concept: str, layer: Any) -> tuple[str, Shift, Site]:
        """Return the layer's name in the tables, and the concept's shift and its site there."""
        layer_name = self._resolve_layer(layer)
        shifts = self._layers[layer_name]
        if concept not in shifts.concepts:
            hint = suggest_choices(concept, shifts.concepts)
            raise InputError(f"The study has no concept {concept!r}. {hint}")
        shift = shifts.get_shift(concept)
        if shift.site is None:
            raise InputError(
                "steer, erase and locate need a study of a model, but this study's model.source is "
                "'activations'."
            )
        return layer_name, shift, shift.site

    def _check_torch_model(self) -> None:
        if self._is_keras:
            raise InputError(
                "steer and erase need a torch model, since Keras caches its compiled passes."
            )

    @contextmanager
    def steer(self, concept: str, layer: Any, strength: float, positions: str) -> Iterator[Any]:
        """Add `strength` times the concept's shift at `layer`; see `Results.steer`."""
        if not (isinstance(strength, Real) and math.isfinite(strength)):
            raise InputError(f"strength must be a finite number, not {strength!r}.")
        if str(positions) not in ("pooled", "all"):
            raise InputError(f"positions must be 'pooled' or 'all', not {positions!r}.")
        _, shift, site = self._find_concept(concept, layer)
        self._check_torch_model()
        from cavcore.concepts.torch_edit_context import apply_edit
        from cavcore.concepts.torch_edits import make_steering_edit

        edit = make_steering_edit(shift, float(strength), all_positions=positions == "all")
        with apply_edit(self._net, self._spec, site, edit):
            yield self._net

    def _select_rows(self, table_name: str, concept: str, layer_name: str) -> pd.DataFrame:
        """Return a table's rows for this model, concept and layer, indexed by class."""
        table = self._tables[table_name]
        filters = {"concept": concept, "model": self._model_name, "layer": layer_name}
        for column in filters.keys() & set(table):
            table = table[table[column].fillna("").astype(str) == filters[column]]
        return table.set_index("class")

    def _assess_stored_eraser(self, concept: str, layer_name: str) -> str | None:
        """Return why a pooled layer's stored eraser is insufficient, or None if it suffices.

        To first order, it removes the effect of adding the shift, which the study has measured.
        """
        advice = "Stored results have no examples to fit on: use those of cavcore.run_study(config)"
        if "effects" not in self._tables:
            return f"at {layer_name!r} it cannot be checked without the target `findings`. {advice}"
        effects = self._select_rows("effects", concept, layer_name)
        findings = self._select_rows("findings", concept, layer_name)
        is_unpaired = findings["evidence"].isin(["unpaired", "transplanted"])
        gaps = findings["gap"].where(is_unpaired, findings["effect"])
        gap, residual = np.linalg.norm(gaps), np.linalg.norm(gaps - effects["effect"])
        if residual <= max(MAX_RESIDUAL_SHARE * gap, np.linalg.norm(findings["bound"])):
            return None
        return f"at {layer_name!r} its eraser leaves about {residual:.3g} of {gap:.3g}. {advice}"

    def _prepare_erasure(self, concept: str, layer: Any) -> tuple[Site, Erasure, str | None]:
        """Return the site, the erasure, and why that is insufficient (None if it suffices)."""
        layer_name, shift, site = self._find_concept(concept, layer)
        self._check_torch_model()
        shifts, is_pooled = self._layers[layer_name], shift.pooler.pooling != "flatten"
        if is_pooled and isinstance(shifts, MeasurableShifts):
            erasure, share, is_sufficient = shifts.measure_erasure(concept, self._net)
            reason = f"at {layer_name!r} the best eraser leaves {share:.0%} of it"
            return site, erasure, None if is_sufficient else reason
        failure_reason = self._assess_stored_eraser(concept, layer_name) if is_pooled else None
        return site, Erasure(shift, shifts.get_eraser(concept)), failure_reason

    @contextmanager
    def erase(self, concept: str, layers: Any) -> Iterator[Any]:
        """Remove the concept at a layer or a list of layers; see `Results.erase`."""
        layers = layers if isinstance(layers, list | tuple) else [layers]
        if not layers:
            raise InputError(f"layer is {layers!r}. Pass at least one layer to erase at.")
        prepared = [self._prepare_erasure(concept, layer) for layer in layers]
        if all(failure_reasons := [reason for _, _, reason in prepared]):
            raise InputError(
                f"erase would not remove the effect of {concept!r}: {failure_reasons[-1]}. Or "
                "erase at a deeper layer, such as the one that the model pools, or study the layer "
                "with pooling: flatten."
            )
        from cavcore.concepts.torch_edit_context import apply_edit
        from cavcore.concepts.torch_edits import make_erasing_edit

        with ExitStack() as stack:
            for site, erasure, _ in prepared:
                edit = make_erasing_edit(erasure)
                stack.enter_context(apply_edit(self._net, self._spec, site, edit))
            yield self._net

    def _make_setup(self, site: Site, preprocess: Preprocess) -> Setup:
        """Return the setup that reads the activations of `net` at `site`."""
        name = site.module
        if not self._is_keras:
            from cavcore.models.torch.wrappers import resolve_layer_name

            name = resolve_layer_name(self._net, name)
        model = self._tokenizer_spec if hasattr(preprocess, "model_max_length") else self._spec
        layers = [Layer(name=name, call=site.call, output=site.output)]
        return Setup(
            model=model, layers=layers, sets=[], target=DEFAULT_TARGET, data_seed=0, run=Run()
        )

    def locate(self, concept: str, layer: Any, inputs: Any, preprocess: Preprocess) -> Array:
        """Return the concept's strengths (examples, *positions); see `Results.locate`."""
        layer_name, shift, site = self._find_concept(concept, layer)
        locator = self._layers[layer_name].get_locator(concept)
        check_preprocess(preprocess)
        examples = read_inputs(inputs, self._net, preprocess)
        if examples.kind != "arrays":
            preprocess = preprocess or self._preprocess
            if not preprocess:
                raise InputError(
                    f"inputs holds {examples.kind}. Pass the model's input tensors, or preprocess= "
                    "with a function that makes them, or with a tokenizer."
                )
        setup, model = self._make_setup(site, preprocess), InMemoryModel(self._net, preprocess)
        maps = []
        with closing(open_source(setup, examples, model)) as source:
            for indices, (values,), (mask,), _ in source.read_batches(examples, [0], None):
                maps.append((indices, locator.compute_strength_map(shift.pooler, values, mask)))
        return merge_batches(maps).astype(np.float32, copy=False)
