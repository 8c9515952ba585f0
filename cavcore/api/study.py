"""Running the stages of a study in this process."""

import os
import tempfile
from collections.abc import Callable, Iterable, Mapping
from contextlib import nullcontext
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from cavcore.analyses.registry import EXAMPLE_ANALYSES, create_analyses
from cavcore.api.in_memory import ConfigObjects
from cavcore.api.model_session import StudyModel, resolve_setups
from cavcore.api.results import Frames, LazyTables, Results
from cavcore.concepts.layer import LayerRows
from cavcore.concepts.shift_estimation import ShiftEstimator
from cavcore.config.loading import read_config
from cavcore.config.study import Study, load_study
from cavcore.extraction.extractor import Extractor
from cavcore.io.provenance import Provenance
from cavcore.io.records import AnalysisRecord, Origin
from cavcore.io.tables import to_dataframe
from cavcore.pipeline.budget import StudySize, check_budget, get_memory_limit
from cavcore.pipeline.memory_store import MemoryStore
from cavcore.pipeline.planning import ModelPlan, PlannedSet, plan_tables
from cavcore.pipeline.stages import SessionFactory, Stage, list_table_files, run_stages
from cavcore.utils.errors import InputError
from cavcore.visualization.report.examples_page import render_examples_page, replace_report_link
from cavcore.visualization.report.report_page import Report

if TYPE_CHECKING:
    from cavcore.concepts.pooled_erasure import MeasuredErasure


class _MeasurableShifts(ShiftEstimator):
    """A layer's shifts in a study that can run its examples again."""

    def __init__(
        self, layer: LayerRows, measure_erasure: "Callable[[LayerRows, str, Any], MeasuredErasure]"
    ) -> None:
        super().__init__(layer)
        self.measure_erasure = partial(measure_erasure, layer)


def _check_memory_budget(extractor: Extractor) -> None:
    setup = extractor.setup
    size = StudySize.from_setup(setup, list(map(len, extractor.sets)))
    row_counts = [size.row_count] * len(setup.layers)
    limit = get_memory_limit(setup.run, is_local=True)
    check_budget(size, extractor.get_layer_sizes(), row_counts, Path(tempfile.gettempdir()), limit)


class _InMemoryRun:
    """Extracts and measures the findings at once, and runs any other stage when it is needed."""

    def __init__(self, study: Study, objects: ConfigObjects) -> None:
        self._study, self._store = study, MemoryStore()
        self._models, self._plans = dict[str, StudyModel](), list[ModelPlan]()
        for name, setup in resolve_setups(study).items():
            self._add_model(StudyModel(name, setup, objects))
        self._tables = plan_tables(study, self._plans, Origin(inputs={}))

    def _add_model(self, model: StudyModel) -> None:
        with model.open_first_session() as session:
            extractor = session.extractor
            _check_memory_budget(extractor)
            extractor.check_gradients()
            sets = [PlannedSet(len(examples), key=model.name) for examples in extractor.sets]
            plan = ModelPlan(self._study, model.name, extractor.setup, sets)
            for index, pooler in enumerate(extractor.poolers):
                shards = [shard for shard in plan.extraction.shards if shard.layer_index == index]
                self._store.allocate_layer(shards, pooler.width)
            self._plans.append(plan)
            self._run(plan.analysis_stages["findings"], lambda name: nullcontext(session))
        model.set_reference_outputs(self._store.read_outputs(plan.layers[0]))
        self._models[model.name] = model

    def _run(self, targets: Iterable[Stage], open_session: SessionFactory | None = None) -> None:
        stages = [stage for plan in self._plans for stage in plan.stages]
        pending = self._store.list_pending_stages(targets, stages)
        run_stages(
            pending, self._store, open_session or (lambda n: self._models[n].reopen_session())
        )

    def compute_tables(self, analysis: str) -> Frames:
        self._run([self._tables[analysis]])
        return {
            Path(file).stem: to_dataframe(self._store.values.pop(file))
            for file in list_table_files(analysis)
        }

    def render_examples(self, report_name: str) -> str:
        self._run(s for p in self._plans for n in EXAMPLE_ANALYSES for s in p.analysis_stages[n])
        parts = {
            model: [
                self._store.values[file][0]
                for name in EXAMPLE_ANALYSES
                for file in self._tables[name].parts[model]
            ]
            for model in self._models
        }
        effects = self.compute_tables("example_effects")["example_effects"]
        page = render_examples_page(self._study.name, parts, effects, self._study.concept_names)
        return replace_report_link(page, report_name)

    def make_shifts(self) -> dict[str, dict[str, ShiftEstimator]]:
        shifts: dict[str, dict[str, ShiftEstimator]] = {plan.name: {} for plan in self._plans}
        for plan in self._plans:
            for index, files in enumerate(plan.layers):
                layer = self._store.open_layer(files, LayerRows)
                measure_erasure = partial(self._models[plan.name].measure_erasure, index)
                shifts[plan.name][layer.name] = _MeasurableShifts(layer, measure_erasure)
        return shifts


def run_study(
    config: str | os.PathLike | Mapping[str, Any] | None = None, /, **keys: Any
) -> Results:
    """Run a study in this process, with the same results as the workflow.

    The findings are computed at once, and every other table when it is first read. No result is
    written to disk.

    Parameters
    ----------
    config : path or dict, optional
        A config file, or its content.
    **keys
        Top-level keys that add to those of `config`, or replace them. `model` may be a torch module
        or a Keras model. An example set may be an array or a tensor of the shape (examples, ...), a
        list of texts or images, a DataFrame, a Dataset or a DataLoader. To give a set options, put
        it in a dict under the key `examples`.

    Returns
    -------
    Results
        The tables, figures and report, and the means to steer, erase and locate each concept.

    Raises
    ------
    InputError
        If the config, the model or an example set cannot be used, or if the study exceeds the
        memory or the disk space.

    Examples
    --------
    >>> results = cavcore.run_study(
    ...     model=model,
    ...     layers=["layer3"],
    ...     random=photos,
    ...     concepts={"striped": stripes},
    ...     classes={"zebra": {"index": 340}},
    ... )
    >>> results.tables["findings"]
    """
    values = read_config(Path(config)) if isinstance(config, str | os.PathLike) else config
    if not isinstance(values, Mapping | None):
        raise InputError(
            f"The config must be a file or a dict of keys, not {type(values).__name__}. Give "
            "a model by name, as in run_study(model=net, ...)."
        )
    objects = ConfigObjects({**(values or {}), **keys})
    study = load_study(objects.config)
    records = {
        name: AnalysisRecord(key="", inputs={}, provenance=Provenance.from_settings(analysis))
        for name, analysis in create_analyses(study).items()
    }
    run = _InMemoryRun(study, objects)
    tables = LazyTables({name: partial(run.compute_tables, name) for name in records})
    shifts = run.make_shifts()
    return Results(
        Report(study.name, tables, records, study.dump_for_report()),
        lambda: shifts,
        run.render_examples,
        {name: model.preprocess for name, model in objects.models.items()},
    )
