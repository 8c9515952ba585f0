"""The base classes of analyses.

The workflow imports every analysis in an environment without NumPy. So an analysis module holds
settings and table names, and imports its computation inside the methods that need it.
"""

from __future__ import annotations

import importlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from itertools import islice
from typing import TYPE_CHECKING, ClassVar, NamedTuple, Self

from cavcore.config.base import FrozenModel
from cavcore.config.options import FitSettings
from cavcore.utils.errors import InputError
from cavcore.utils.tables import PartialResult, Record, Table
from cavcore.utils.threads import PROGRESS_BAR_OPTIONS

if TYPE_CHECKING:
    from cavcore.concepts.layer import LayerRows
    from cavcore.concepts.reduced_layer import ReducedLayer
    from cavcore.config.options import Options
    from cavcore.config.study import Study
    from cavcore.extraction.extractor import Extractor
    from cavcore.extraction.metadata import SetName
    from cavcore.utils.arrays import Array

_MAX_FIT_COUNT = 10**9
_PASSES_PER_CONCEPT = 40
# On a small layer, a quarter of a task's time is Python, so concurrent tasks keep the cores busy.
_MAX_SMALL_VALUE_COUNT, _MAX_CONCURRENT_TASK_COUNT = 1 << 22, 4


class Task(NamedTuple):
    """Work that depends on no other task, so that any job can run it."""

    compute_records: Callable[[], Iterable[Record]]
    concept: str | None = None  # the labels that all its records get
    method: str | None = None


class Scope(FrozenModel):
    """The names of a study's models, concepts and classes, in the order of its tables."""

    models: list[str] = []
    concepts: list[str]
    classes: list[str]

    @classmethod
    def from_study(cls, study: Study) -> Self:
        """Return the scope of `study`."""
        return cls(models=[*study.models], concepts=study.concept_names, classes=[*study.classes])


class Analysis(FrozenModel):
    """An analysis, whose fields are all the settings that it depends on."""

    tables: ClassVar[tuple[str, ...]]
    ranked_tables: ClassVar[tuple[str, ...]] = ()  # these keep the row order of `finalize`
    requires: ClassVar[tuple[str, ...]] = ()  # the analyses whose records `finalize` gets too
    shows_examples: ClassVar[bool] = False  # such tables stay out of the figures and the report
    empty_table_columns: ClassVar[tuple[str, ...]] = ()  # the header of a table without records
    # Only `finalize` reads the level, so the workflow leaves it out of the fits and their key.
    level: float | None = None

    @classmethod
    def from_options(cls, options: Options, scope: Scope) -> Self:
        """Return the analysis with the settings in `options`."""
        return cls()

    def finalize(self, result: PartialResult) -> PartialResult:
        """Return the records of `tables`, given the records of all models and layers."""
        return result

    def build_tables(
        self, parts: Mapping[str, Sequence[PartialResult]], scope: Scope
    ) -> dict[str, Table]:
        """Return each of `tables`. Their row order does not depend on the sharding.

        `parts` has each model's partial results, in the order of the layers. The only model of a
        study has the name "", and its tables have no column `model`.
        """
        result = PartialResult.from_models(parts)
        orders = {
            "model": scope.models,
            "layer": result.list_layers(),
            "concept": scope.concepts,
            "class": scope.classes,
            "method": self.methods if isinstance(self, CavAnalysis) else [],
        }
        result = self.finalize(result)
        tables = {}
        for name in self.tables:
            if self.empty_table_columns and name not in result.columns_by_table:
                tables[name] = Table(["model"] * any(parts) + [*self.empty_table_columns], [])
            else:
                tables[name] = result.build_table(
                    name, {} if name in self.ranked_tables else orders
                )
        return tables


class ModelContext(NamedTuple):
    """The inputs of an analysis that runs the model."""

    extractor: Extractor  # the open model, with its setup and its example sets
    layers: Sequence[LayerRows]
    outputs: Mapping[SetName, Array]  # (examples, outputs) for each set, as extraction found them


class ModelAnalysis(Analysis):
    """An analysis that runs the model again, with access to the rows of all layers."""

    def compute(self, context: ModelContext) -> PartialResult:
        """Return the partial result for one model."""
        raise NotImplementedError

    def count_forward_passes(self, scope: Scope, layer_count: int, class_example_count: int) -> int:
        """Return about how many examples `compute` runs through the model. This sizes its job."""
        return class_example_count + _PASSES_PER_CONCEPT * len(scope.concepts)


class CavAnalysis(Analysis, FitSettings):
    """An analysis that fits CAVs, in tasks that can be distributed over any number of jobs."""

    @classmethod
    def from_options(cls, options: Options, scope: Scope) -> Self:
        """Return the analysis with the fit settings in `options`."""
        return cls(**dict(FitSettings.from_config(options)))

    def make_tasks(self, layer: ReducedLayer) -> Iterator[Task]:
        """Yield the tasks at `layer`, in the same order in every job."""
        raise NotImplementedError

    def count_fits_per_contrast(self) -> int:
        """Return about how many CAVs are fitted for one concept, method and layer."""
        return 1

    def count_fits_per_null(self) -> int:
        """Return the fit count of one null distribution, which concepts of one size may share."""
        return 0

    def get_max_draw_size(self) -> int:
        """Return the largest number of random examples in one fit."""
        return self.n_random

    def count_fits_per_layer(self, scope: Scope, null_count: int = 1) -> int:
        """Return the fit count, which sizes the jobs. Raise an `InputError` above the limit."""
        contrast_fit_count = self.count_fits_per_contrast() * len(scope.concepts)
        count = (contrast_fit_count + self.count_fits_per_null() * null_count) * len(self.methods)
        if count > _MAX_FIT_COUNT:
            raise InputError(
                f"The study asks for {count:,} fits per layer, and the limit is "
                f"{_MAX_FIT_COUNT:,}. Lower cav.runs or significance.permutations, or split the "
                "concepts over several studies."
            )
        return count

    def compute_shard(self, layer: ReducedLayer, shard: int = 0, shards: int = 1) -> PartialResult:
        """Run every `shards`-th task at `layer`, starting at the index `shard`."""
        # The environment that plans the workflow has neither tqdm nor SciPy.
        from tqdm import tqdm

        from cavcore.linalg.parallel import map_parallel

        def run_task(task: Task) -> PartialResult:
            result = PartialResult(task.compute_records())
            return result.add_labels(layer=layer.name, concept=task.concept, method=task.method)

        tasks = islice(self.make_tasks(layer), shard, None, shards)  # lazily, to bound memory
        row_count, width = layer.space.row_count, layer.space.width
        is_small = row_count * min(row_count, width) <= _MAX_SMALL_VALUE_COUNT
        worker_count = _MAX_CONCURRENT_TASK_COUNT if is_small else 1
        parts = map_parallel(run_task, tasks, worker_count, is_nested=True)
        if layer.name:
            description = f"{self.tables[0]} at {layer.name}"
            parts = tqdm(parts, description, unit=" steps", **PROGRESS_BAR_OPTIONS)
        return PartialResult.from_parts(parts)


def import_analysis_class(name: str) -> type[Analysis]:
    """Return `ANALYSIS` of the module `cavcore.analyses.<name>`."""
    return importlib.import_module(f"cavcore.analyses.{name}").ANALYSIS
