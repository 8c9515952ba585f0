"""Connecting the stages of a study, and computing their keys.

A stage's key is a digest of its fields, which hold the paths of its inputs, and of its code. An
intermediate file has that key in its path, so it is either valid or absent. A result with a fixed
name, such as scores.csv, has the key in its record or its stamp.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import TypeVar

from cavcore.analyses.base import Analysis, CavAnalysis, ModelAnalysis, Scope
from cavcore.analyses.registry import create_analyses
from cavcore.config.defaults import LARGE_POOL_FACTOR
from cavcore.config.inputs import Layer, Setup
from cavcore.config.options import FitSettings
from cavcore.config.study import Study
from cavcore.io.records import Origin
from cavcore.pipeline.stages import Export, Extract, Fit, Measure, Reduce, Stage, Tabulate
from cavcore.pipeline.store import LayerFiles, Shard
from cavcore.utils.digests import compute_digest, make_slug

_MAX_SHARD_COUNT = 1000

StageType = TypeVar("StageType", bound=Stage)
# From a stage's class, and the modules that it loads by their names, to a digest of its code.
CodeDigester = Callable[[type[Stage], Sequence[str]], str]


def count_shards(job_count: float) -> int:
    """Return the number of shards for work that would fill `job_count` jobs."""
    return max(1, min(math.ceil(job_count), _MAX_SHARD_COUNT))


def list_model_modules(setup: Setup) -> list[str]:
    """Return the modules that opening the model imports by their names."""
    return [setup.model.provider_module, f"cavcore.models.torch.sources.{setup.model.source}"]


@dataclass(frozen=True)
class PlannedSet:
    """What planning needs to know of one example set."""

    example_count: int
    key: str  # changes with the examples and with the model
    shard_count: int = 1


def _get_activation_directory(layer: Layer) -> str:
    """Unlike the layer's slug, this depends on no other layer."""
    options = layer.model_dump(exclude={"name"}, exclude_none=True)
    name = make_slug(" ".join(map(str, [layer.name, *options.values()])))
    return f"activations/{name}{'+child' if isinstance(layer.name, int) else ''}"


def _add_key(stage: StageType, *dependencies: object) -> StageType:
    fields = stage.model_dump(exclude=set(stage.unkeyed_fields))
    return stage.replace(key=compute_digest(fields, *dependencies))


class ModelPlan:
    """The stages of one model. Its name is in no intermediate key, so models share no rework.

    Parameters
    ----------
    study
        The whole config.
    name
        The model's name under `models`, or "" for the study's only `model`.
    setup
        The model's setup, with each pattern of layers replaced by its matches.
    sets
        One entry for each of `setup.sets`.
    digest_code
        Gives the digest of a stage's code. By default, keys do not depend on the code.
    extended_pairs
        A digest of the pairs past a concept's `limit`, which are run but never extracted.
    max_shard_fits
        The number of fits above which an analysis of one layer is split into shards.
    """

    def __init__(
        self,
        study: Study,
        name: str,
        setup: Setup,
        sets: Sequence[PlannedSet],
        digest_code: CodeDigester = lambda stage_class, modules: "",
        extended_pairs: str = "",
        max_shard_fits: float = math.inf,
    ) -> None:
        self.name, self.setup, self.sets = name, setup, sets
        self._study, self._digest_code = study, digest_code
        self._extended_pairs, self._max_shard_fits = extended_pairs, max_shard_fits
        self._method_modules = [f"cavcore.cav.methods.{method}" for method in study.cav.methods]
        self._model_modules = list_model_modules(setup)
        self.extraction = Extract(model=name, shards=list(self._plan_shards()))
        self.layers = list(map(self._list_layer_files, range(len(setup.layers))))
        code = digest_code(Reduce, [])
        self.reductions = [_add_key(Reduce(model=name, layer=files), code) for files in self.layers]
        self.exports = list(map(self._plan_export, self.reductions))
        self.analysis_stages = {
            analysis_name: self._plan_analysis(analysis_name, analysis)
            for analysis_name, analysis in create_analyses(study).items()
        }

    @property
    def stages(self) -> list[Stage]:
        """All stages, each after those that it depends on."""
        analyses = (stage for stages in self.analysis_stages.values() for stage in stages)
        return [self.extraction, *self.reductions, *analyses, *self.exports]

    def _plan_shards(self) -> Iterator[Shard]:
        code = self._digest_code(Extract, self._model_modules)
        for set_index, (named, planned) in enumerate(zip(self.setup.sets, self.sets, strict=True)):
            name = "random" if named.role == "random" else f"{named.role}.{make_slug(named.name)}"
            count = planned.shard_count
            bounds = [planned.example_count * index // count for index in range(count + 1)]
            for layer_index, layer in enumerate(self.setup.layers):
                key = compute_digest(planned.key, layer, count, code)
                for index in range(count):
                    yield Shard(
                        file=f"{_get_activation_directory(layer)}/{name}/{key}/{index}.h5",
                        set_index=set_index,
                        layer_index=layer_index,
                        start=bounds[index],
                        stop=bounds[index + 1],
                    )

    def _list_layer_files(self, layer_index: int) -> LayerFiles:
        layer, sets = self.setup.layers[layer_index], [list[str]() for _ in self.sets]
        for shard in self.extraction.shards:
            if shard.layer_index == layer_index:
                sets[shard.set_index].append(shard.file)
        qualifier = layer.get_qualifier(self.setup.layers)
        prefix = "child " if isinstance(layer.name, int) else ""
        slug = make_slug(f"{prefix}{layer.name}{qualifier}")
        return LayerFiles(slug=slug, qualifier=qualifier, sets=sorted(sets))

    def _plan_export(self, reduction: Reduce) -> Export:
        suffix = f"@{make_slug(self.name)}" if self.name else ""
        stage = Export(
            model=self.name,
            file=f"cavs/{reduction.layer.slug}{suffix}.h5",
            layer=reduction.layer,
            gram_file=reduction.outputs[0],
            fit_settings=FitSettings.from_config(self._study),
            runs=self._study.cav.runs,
        )
        return _add_key(stage, self._digest_code(Export, self._method_modules))

    def _plan_analysis(self, name: str, analysis: Analysis) -> Sequence[Measure | Fit]:
        if isinstance(analysis, ModelAnalysis):
            return [self._plan_measurement(name, analysis)]
        return self._plan_fits(name, analysis) if isinstance(analysis, CavAnalysis) else []

    def _plan_measurement(self, name: str, analysis: ModelAnalysis) -> Measure:
        setup, settings = self.setup, analysis.replace(level=None).model_dump(mode="json")
        paths = sorted(
            {f"{named.examples.path} {named.examples.root}" for named in self._study.sets}
        )
        return _add_key(
            Measure(model=self.name, analysis=name, settings=settings, layers=self.layers),
            self._digest_code(Measure, [type(analysis).__module__, *self._model_modules]),
            (setup.classes, setup.target, setup.data_seed),
            paths if analysis.shows_examples else self._extended_pairs,  # its tables name the files
        )

    def count_fits(self, analysis: CavAnalysis) -> int:
        """Return about how many fits `analysis` takes at one layer."""
        sets = self.setup.sets
        with_negatives = {named.name for named in sets if named.role == "negatives"}
        sizes = [
            planned.example_count
            for named, planned in zip(sets, self.sets, strict=True)
            if named.role == "concept" and named.name not in with_negatives
        ]
        # Against a large pool, concepts of one size share their null distribution.
        shared = [size for size in sizes if LARGE_POOL_FACTOR * size <= self.sets[0].example_count]
        null_count = len(with_negatives) + len(sizes) - len(shared) + len(set(shared))
        return analysis.count_fits_per_layer(Scope.from_study(self._study), null_count)

    def _plan_fits(self, name: str, analysis: CavAnalysis) -> list[Fit]:
        if not (fit_count := self.count_fits(analysis)):  # the config has turned it off
            return []
        shard_count = count_shards(1 + fit_count // self._max_shard_fits)
        code = self._digest_code(Fit, [type(analysis).__module__, *self._method_modules])
        layers = (
            Fit(
                model=self.name,
                analysis=name,
                settings=analysis.replace(level=None).model_dump(mode="json"),
                layer_slug=reduction.layer.slug,
                qualifier=reduction.layer.qualifier,
                gram_file=reduction.outputs[0],
                shard_count=shard_count,
            )
            for reduction in self.reductions
        )
        keyed = [_add_key(stage, code) for stage in layers]
        return [stage.replace(shard_index=index) for stage in keyed for index in range(shard_count)]


def plan_tables(
    study: Study,
    models: Sequence[ModelPlan],
    origin: Origin,
    digest_code: CodeDigester = lambda stage_class, modules: "",
) -> dict[str, Tabulate]:
    """Return the last stage of each analysis, by its name. `origin` goes into their records."""
    cav_sources = {
        export.file: compute_digest(export.layer.sets)
        for model in models
        for export in model.exports
    }
    origin, tables = origin.replace(cav_sources=cav_sources), {}
    for name, analysis in create_analyses(study).items():
        sources = {
            model.name: [
                s for part in (*analysis.requires, name) for s in model.analysis_stages[part]
            ]
            for model in models
        }
        stage = Tabulate(
            analysis=name,
            settings=analysis.model_dump(mode="json"),
            parts={m: [s.outputs[0] for s in stages] for m, stages in sources.items()},
            scope=Scope.from_study(study),
            origin=origin,
        )
        # Tables do not depend on the sharding of the fits, or on config keys beyond the settings.
        source_keys = {model: sorted({s.key for s in stages}) for model, stages in sources.items()}
        code = digest_code(Tabulate, [type(analysis).__module__])
        tables[name] = _add_key(stage, source_keys, origin.replace(config={}), code)
    return tables
