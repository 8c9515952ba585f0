"""The stages of a study. Each names its input and output files, and says if it needs the model.

The workflow plans on hosts without NumPy, so a stage imports what it runs inside its `run`.
`workflow/software.py` follows those imports to find the code that the stage's key covers.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager, ExitStack, nullcontext
from functools import partial
from itertools import groupby
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, ClassVar, Literal, Protocol, cast

from pydantic import Field, JsonValue

from cavcore.analyses.base import (
    Analysis,
    CavAnalysis,
    ModelAnalysis,
    ModelContext,
    Scope,
    import_analysis_class,
)
from cavcore.config.base import FrozenModel
from cavcore.config.options import FitSettings
from cavcore.io.provenance import Provenance
from cavcore.io.records import AnalysisRecord, Origin
from cavcore.pipeline.store import LayerFiles, Shard, Store
from cavcore.utils.digests import compute_digest

if TYPE_CHECKING:
    from cavcore.extraction.extractor import Extractor


class ModelSession(Protocol):
    """A loaded model with the study's example sets. Consecutive stages share one."""

    extractor: Extractor
    model_key: str

    def check_unchanged(self) -> None:
        """Raise `InputError` if the files of the model or the examples changed during the run."""


def get_record_file(analysis: str) -> str:
    """Return the path of an analysis's JSON record, relative to the study's directory."""
    return f"tables/{analysis}.json"


def list_table_files(analysis: str) -> list[str]:
    """Return the paths of an analysis's CSV tables."""
    return [f"tables/{table}.csv" for table in import_analysis_class(analysis).tables]


def list_analysis_files(analysis: str) -> list[str]:
    """Return the paths of an analysis's record and tables."""
    return [get_record_file(analysis), *list_table_files(analysis)]


class Stage(FrozenModel):
    """One unit of a study's work. Its paths are relative to the study's directory."""

    needs_model: ClassVar[bool] = False
    unkeyed_fields: ClassVar[frozenset[str]] = frozenset({"model"})  # these change no output value

    model: str = ""  # its name under `models`
    key: str = ""  # a digest of the other fields and of the code

    @property
    def inputs(self) -> list[str]:
        """The files that `run` reads from the store."""
        return []

    @property
    def outputs(self) -> list[str]:
        """The files that `run` writes to the store."""
        raise NotImplementedError

    def run(self, store: Store, session: ModelSession | None) -> None:
        """Compute the outputs. `session` is None unless the stage needs the model."""
        raise NotImplementedError


class Extract(Stage):
    """Store the activations of some example sets, or for a class its gradients."""

    kind: Literal["extract"] = "extract"
    needs_model = True
    shards: list[Shard]

    @property
    def outputs(self) -> list[str]:
        """One file for each shard."""
        return [shard.file for shard in self.shards]

    def group_by_pass(self) -> list[list[Shard]]:
        """Group the shards that hold the same examples. One pass of the model fills a group."""
        groups: dict[tuple[int, int], list[Shard]] = {}
        for shard in self.shards:
            groups.setdefault((shard.set_index, shard.start), []).append(shard)
        return list(groups.values())

    def run(self, store: Store, session: ModelSession | None) -> None:
        """Write all shards. None gets its name unless the model and the data stayed the same."""
        assert session is not None
        extractor, setup = session.extractor, session.extractor.setup
        with ExitStack() as open_files:
            # The pool is the largest set, so a fault in any other shows sooner if it comes last.
            for shards in reversed(self.group_by_pass()):
                first, writers = shards[0], {}
                for shard in shards:
                    index = shard.layer_index
                    sets, layers = [setup.sets[shard.set_index]], [setup.layers[index]]
                    width, settings = extractor.poolers[index].width, setup.replace(sets=sets)
                    file = store.create_shard(shard, width, settings.replace(layers=layers))
                    writers[index] = open_files.enter_context(file)
                sinks = {index: writer.write_rows for index, writer in writers.items()}
                examples = slice(first.start, first.stop)
                layer_metadata, outputs = extractor.extract_set(first.set_index, examples, sinks)
                for writer, metadata in zip(writers.values(), layer_metadata, strict=True):
                    writer.write_metadata(metadata.replace(model_key=session.model_key), outputs)
            session.check_unchanged()


class Reduce(Stage):
    """Reduce a layer to what the fits need: its Gram matrix, or if it is narrow its rows."""

    kind: Literal["reduce"] = "reduce"
    layer: LayerFiles

    @property
    def inputs(self) -> list[str]:
        """The shards of every set at the layer."""
        return self.layer.files

    @property
    def outputs(self) -> list[str]:
        """The reduced layer."""
        return [f"gram/{self.layer.slug}/{self.key}/gram.h5"]

    def run(self, store: Store, session: ModelSession | None) -> None:
        """Write the reduced layer."""
        from cavcore.concepts.reduced_layer import ReducedLayer
        from cavcore.io.gram import write_layer

        layer = ReducedLayer.from_sets(store.read_sets(self.layer), self.layer.qualifier)
        provenance = Provenance.from_settings(self.layer)
        store.save(self.outputs[0], layer, lambda path: write_layer(path, layer, provenance))


class AnalysisStage(Stage):
    """A stage that runs a part of one analysis."""

    analysis: str  # its name in the registry
    settings: dict[str, JsonValue]

    def create_analysis(self) -> Analysis:
        """Return the analysis with its settings."""
        return import_analysis_class(self.analysis).model_validate(self.settings)


class Measure(AnalysisStage):
    """Run a `ModelAnalysis` on one model."""

    kind: Literal["measure"] = "measure"
    needs_model = True
    layers: list[LayerFiles]

    @property
    def inputs(self) -> list[str]:
        """The shards of every set at every layer."""
        return [file for layer in self.layers for file in layer.files]

    @property
    def outputs(self) -> list[str]:
        """The partial result."""
        return [f"statistics/{self.analysis}/all/{self.key}/0.h5"]

    def run(self, store: Store, session: ModelSession | None) -> None:
        """Write the partial result, unless the model or the data changed meanwhile."""
        from cavcore.concepts.layer import LayerRows
        from cavcore.io.statistics import write_statistics

        assert session is not None
        analysis = self.create_analysis()
        layers = [store.open_layer(layer, LayerRows) for layer in self.layers]
        context = ModelContext(session.extractor, layers, store.read_outputs(self.layers[0]))
        result = cast(ModelAnalysis, analysis).compute(context), Provenance.from_settings(analysis)
        session.check_unchanged()
        store.save(self.outputs[0], result, lambda path: write_statistics(path, *result))


class Fit(AnalysisStage):
    """Run one shard of a `CavAnalysis` at one layer."""

    kind: Literal["fit"] = "fit"
    unkeyed_fields = frozenset({"model", "shard_index", "shard_count"})
    layer_slug: str
    qualifier: str
    gram_file: str
    shard_index: int = 0
    shard_count: int = 1

    @property
    def inputs(self) -> list[str]:
        """The reduced layer."""
        return [self.gram_file]

    @property
    def outputs(self) -> list[str]:
        """The partial result."""
        key = compute_digest(self.key, self.shard_count)
        return [f"statistics/{self.analysis}/{self.layer_slug}/{key}/{self.shard_index}.h5"]

    def run(self, store: Store, session: ModelSession | None) -> None:
        """Write the partial result."""
        from cavcore.io.gram import read_layer
        from cavcore.io.statistics import write_statistics

        analysis = self.create_analysis()
        layer = store.load(self.gram_file, lambda path: read_layer(path, self.qualifier))
        result = (
            cast(CavAnalysis, analysis).compute_shard(layer, self.shard_index, self.shard_count),
            Provenance.from_settings(analysis, layer.sets[0].versions),
        )
        store.save(self.outputs[0], result, lambda path: write_statistics(path, *result))


class Tabulate(AnalysisStage):
    """Join the partial results of all models and layers into an analysis's tables."""

    kind: Literal["tabulate"] = "tabulate"
    unkeyed_fields = frozenset({"model", "parts", "origin"})
    parts: dict[str, list[str]]  # the files of each model's partial results
    scope: Scope
    origin: Origin

    @property
    def inputs(self) -> list[str]:
        """The partial results."""
        return sorted({file for files in self.parts.values() for file in files})

    @property
    def outputs(self) -> list[str]:
        """The record, then the tables."""
        return list_analysis_files(self.analysis)

    def run(self, store: Store, session: ModelSession | None) -> None:
        """Write the tables, and last their record, which holds their digests."""
        from cavcore.io.records import write_record
        from cavcore.io.statistics import read_statistics
        from cavcore.io.tables import write_table

        analysis = self.create_analysis()
        parts = {
            model: [store.load(file, read_statistics) for file in files]
            for model, files in self.parts.items()
        }
        results = {model: [result for result, _ in loaded] for model, loaded in parts.items()}
        versions = {
            k: v for loaded in parts.values() for _, p in loaded for k, v in p.versions.items()
        }
        record_file, *table_files = self.outputs
        tables = analysis.build_tables(results, self.scope)
        for file, table in zip(table_files, tables.values(), strict=True):
            store.save(file, table, partial(write_table, table=table))
        provenance = Provenance.from_settings(analysis, versions)
        record = AnalysisRecord(**dict(self.origin), key=self.key, provenance=provenance)

        def write(path: Path) -> None:
            write_record(path, record, [str(path.parents[1] / file) for file in table_files])

        store.save(record_file, record, write)


class Export(Stage):
    """Export a layer's unit CAVs, and each concept's shift, eraser and locator."""

    kind: Literal["export"] = "export"
    unkeyed_fields = frozenset()  # the file holds the model's name
    file: str
    layer: LayerFiles  # `io/cavs.py` reads `layer.sets` back from the file's provenance
    gram_file: str
    fit_settings: FitSettings
    runs: int

    @property
    def inputs(self) -> list[str]:
        """The reduced layer, and the shards that turn a CAV's coefficients into a vector."""
        return [self.gram_file, *self.layer.files]

    @property
    def outputs(self) -> list[str]:
        """The file under cavs/."""
        return [self.file]

    def run(self, store: Store, session: ModelSession | None) -> None:
        """Write the CAV file."""
        from cavcore.concepts.directions import compute_directions
        from cavcore.concepts.layer import LayerRows
        from cavcore.concepts.shift_estimation import ShiftEstimator
        from cavcore.io.cavs import write_cavs
        from cavcore.io.gram import read_layer

        rows = store.open_layer(self.layer, LayerRows)
        layer = store.load(
            self.gram_file, lambda path: read_layer(path, self.layer.qualifier, rows.sets)
        )
        directions = compute_directions(layer, self.fit_settings, self.runs)
        content = self.model, layer, directions, ShiftEstimator(rows)
        provenance = Provenance.from_settings(self)
        store.save(self.file, content, lambda path: write_cavs(path, *content, provenance))


AnyStage = Annotated[
    Extract | Reduce | Measure | Fit | Tabulate | Export, Field(discriminator="kind")
]
SessionFactory = Callable[[str], AbstractContextManager[ModelSession]]


def run_stages(stages: Iterable[Stage], store: Store, open_session: SessionFactory) -> None:
    """Run `stages` in order. Consecutive ones that need the same model share one load of it.

    `open_session` takes a model's name.
    """
    for model, group in groupby(stages, lambda stage: stage.model if stage.needs_model else None):
        with nullcontext() if model is None else open_session(model) as session:
            for stage in group:
                stage.run(store, session)
