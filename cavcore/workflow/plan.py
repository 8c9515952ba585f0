"""The jobs of a study whose models have been checked: each one's stages and its resources.

A rule has a fixed number of outputs, but which shards are missing is known only after the check.
So the output of an extraction job is a manifest, which lists the shards that the job wrote.
"""

import math
from collections.abc import Iterator
from functools import cached_property
from pathlib import Path

from cavcore.analyses.base import CavAnalysis, ModelAnalysis, Scope
from cavcore.analyses.registry import create_analyses
from cavcore.config.base import FrozenModel
from cavcore.config.study import Study
from cavcore.extraction.metadata import LayerSize
from cavcore.io.records import Origin
from cavcore.pipeline.budget import StudySize
from cavcore.pipeline.planning import ModelPlan, PlannedSet, StageType, count_shards, plan_tables
from cavcore.pipeline.stages import AnyStage, Export, Extract, Tabulate
from cavcore.pipeline.store import Shard
from cavcore.utils.digests import compute_digest
from cavcore.utils.files import read_json
from cavcore.workflow import resources
from cavcore.workflow.input_files import InputFiles
from cavcore.workflow.inspection import CheckedModel, Inspection, Inspections
from cavcore.workflow.resources import ResourceEstimate
from cavcore.workflow.software import Software

_MANIFEST_DIRECTORY = "activations/manifests"
_MAX_OPEN_FILE_COUNT = 500  # a job keeps its shards open, and a process may often open only 1,024


class PlannedJob(FrozenModel):
    """The stages that one job runs, and what it requests."""

    stages: list[AnyStage]
    resources: ResourceEstimate
    inputs: list[str] = []  # those of its stages, with a manifest in place of its shards


class Plan(FrozenModel):
    """All jobs that run stages. Jobs on a cluster read it back from state/plan.json."""

    origin: Origin
    inspections: Inspections
    size: StudySize
    models: dict[str, CheckedModel]
    jobs: dict[str, PlannedJob]  # by the first output of their rule

    def _select_stages(self, stage_class: type[StageType]) -> dict[str, StageType]:
        jobs = self.jobs.items()
        return {file: s for file, job in jobs for s in job.stages if isinstance(s, stage_class)}

    @cached_property
    def extractions(self) -> dict[str, Extract]:
        """By their manifests."""
        return self._select_stages(Extract)

    @cached_property
    def tabulations(self) -> dict[str, Tabulate]:
        """By their analyses."""
        return {stage.analysis: stage for stage in self._select_stages(Tabulate).values()}

    @cached_property
    def exports(self) -> dict[str, Export]:
        """By their files."""
        return self._select_stages(Export)

    def list_intermediate_files(self) -> set[str]:
        """Return the outputs that have their key in their path, without the manifests."""
        stages = (stage for job in self.jobs.values() for stage in job.stages)
        return {file for s in stages if not isinstance(s, Tabulate | Export) for file in s.outputs}

    @property
    def layers(self) -> list[LayerSize]:
        """The layers of all models."""
        return [layer for model in self.inspections.models.values() for layer in model.layers]

    def count_pending_rows(self, directory: Path) -> list[int]:
        """Return, for each of `layers`, about how many rows are still to be extracted."""
        counts = {name: [0] * len(model.layers) for name, model in self.inspections.models.items()}
        for manifest, stage in self.extractions.items():
            if not (directory / manifest).exists():
                for shard in stage.shards:
                    counts[stage.model][shard.layer_index] += shard.row_count
        return [count for layer_counts in counts.values() for count in layer_counts]


def compute_setup_key(study: Study) -> str:
    """Digest the config's models, layers, sets and downloads."""
    setups = [(name, setup.replace(run=None)) for name, setup in study.setups.items()]
    return compute_digest(setups, study.downloads)


class _ModelJobs:
    """Divides the stages of one model into jobs, and estimates their resources."""

    def __init__(
        self,
        study: Study,
        name: str,
        inputs: InputFiles,
        software: Software,
        inspection: Inspection,
    ) -> None:
        self._study, self._widths = study, [layer.width for layer in inspection.layers]
        self._sets = [inspection.sets[key] for key in inputs.set_keys]
        setup = inputs.setups[name].replace(layers=[size.layer for size in inspection.layers])
        self.size = StudySize.from_setup(setup, [entry.example_count for entry in self._sets])
        self.checked = CheckedModel(
            setup=setup, model_key=inspection.model_key, set_digests=inputs.set_digests
        )
        model = setup.model.replace(table=None), inspection.model_key
        sets = [
            PlannedSet(
                entry.example_count,
                compute_digest(model, key, entry),
                count_shards(resources.compute_job_fraction(entry, entry.example_count, study.run)),
            )
            for key, entry in zip(inputs.set_keys, self._sets, strict=True)
        ]
        self.plan = ModelPlan(
            study,
            name,
            setup,
            sets,
            software.digest_stage,
            inspection.extended_pairs,
            study.run.shard_fits,
        )

    def _pack_shards(self, shards: list[Shard]) -> list[list[Shard]]:
        """Let small sets share one load of the model, and all layers of a set one pass."""
        batches, load = list[list[Shard]](), math.inf
        for group in Extract(shards=shards).group_by_pass():
            inspected, row_count = self._sets[group[0].set_index], group[0].row_count
            fraction = resources.compute_job_fraction(inspected, row_count, self._study.run)
            if (load := load + fraction) > 1 or len(batches[-1]) >= _MAX_OPEN_FILE_COUNT:
                batches.append([])
                load = fraction
            batches[-1] += group
        return batches

    def list_extraction_jobs(self, directory: Path) -> Iterator[tuple[str, PlannedJob]]:
        """A stored shard stays with the job that wrote it. The missing ones get new jobs."""
        manifests = sorted((directory / _MANIFEST_DIRECTORY).glob("*.json"))
        keys = {file: path.stem for path in manifests for file in read_json(path).get("shards", [])}
        batches, missing = dict[str, list[Shard]](), list[Shard]()
        for shard in self.plan.extraction.shards:
            is_stored = shard.file in keys and (directory / shard.file).exists()
            (batches.setdefault(keys[shard.file], []) if is_stored else missing).append(shard)
        used_keys = [path.stem for path in manifests]
        batches |= {compute_digest(batch, used_keys): batch for batch in self._pack_shards(missing)}
        for key, shards in batches.items():
            stage = self.plan.extraction.replace(shards=shards)
            seconds = sum(
                resources.estimate_forward_seconds(self._sets[shard.set_index], shard.row_count)
                for shard, *_ in stage.group_by_pass()
            )
            estimate = resources.estimate_model_job(self.plan.setup, seconds)
            yield (
                f"{_MANIFEST_DIRECTORY}/{key}.json",
                PlannedJob(stages=[stage], resources=estimate),
            )

    def _estimate_measurement(self, analysis: ModelAnalysis) -> ResourceEstimate:
        scope, layer_count = Scope.from_study(self._study), len(self._widths)
        pass_count = analysis.count_forward_passes(scope, layer_count, self.size.gradient_count)
        seconds = resources.estimate_forward_seconds(self._sets[0], pass_count)
        memory = self.size.estimate_measurement_memory(self._widths)
        return resources.estimate_model_job(self.plan.setup, seconds, memory)

    def _estimate_fits(self, analysis: CavAnalysis, job_count: int) -> Iterator[ResourceEstimate]:
        sets = zip(self.plan.setup.sets, self._sets, strict=True)
        concept_size = max(entry.example_count for named, entry in sets if named.role == "concept")
        row_count = self.plan.count_fits(analysis) * (analysis.get_max_draw_size() + concept_size)
        shard_count = job_count // len(self._widths)
        for width in self._widths:
            estimate = resources.estimate_fitting(
                self.size, width, row_count / shard_count, job_count
            )
            yield from [estimate] * shard_count

    def list_other_jobs(self) -> Iterator[PlannedJob]:
        plan = self.plan
        for reduction, export, width in zip(
            plan.reductions, plan.exports, self._widths, strict=True
        ):
            estimate = resources.estimate_reduction(self.size, width)
            yield PlannedJob(stages=[reduction], resources=estimate)
            shorter = estimate.replace(core_seconds=estimate.core_seconds / 10)
            yield PlannedJob(stages=[export], resources=shorter)
        for name, analysis in create_analyses(self._study).items():
            stages, estimates = plan.analysis_stages[name], list[ResourceEstimate]()
            if isinstance(analysis, ModelAnalysis):
                estimates = [self._estimate_measurement(analysis)]
            elif isinstance(analysis, CavAnalysis) and stages:
                estimates = list(self._estimate_fits(analysis, len(stages)))
            for stage, estimate in zip(stages, estimates, strict=True):
                yield PlannedJob(stages=[stage], resources=estimate)


def make_plan(
    study: Study, directory: Path, inputs: InputFiles, software: Software, inspections: Inspections
) -> Plan:
    """Plan the jobs of the study in `directory`, from what the check found."""
    models = {
        name: _ModelJobs(study, name, inputs, software, inspections.models[name])
        for name in inputs.setups
    }
    loaded = [name for name, model in study.models_by_name.items() if model.source != "activations"]
    origin = Origin(
        inputs=inputs.fingerprints,
        setup=compute_setup_key(study),
        model=", ".join(inspections.models[name].model_key for name in loaded),
        config=study.dump_for_report(),
    )
    plans, size = [model.plan for model in models.values()], next(iter(models.values())).size
    estimate = resources.estimate_tabulation(size, sum(len(plan.layers) for plan in plans))
    tables = plan_tables(study, plans, origin, software.digest_stage).values()
    jobs = [PlannedJob(stages=[stage], resources=estimate) for stage in tables]
    jobs += [job for model in models.values() for job in model.list_other_jobs()]
    extractions = dict(job for m in models.values() for job in m.list_extraction_jobs(directory))
    manifests = {
        shard: file for file, job in extractions.items() for shard in job.stages[0].outputs
    }

    def add_inputs(job: PlannedJob) -> PlannedJob:
        return job.replace(inputs=sorted({manifests.get(f, f) for f in job.stages[0].inputs}))

    return Plan(
        origin=origin,
        inspections=inspections,
        size=size,
        models={name: model.checked for name, model in models.items()},
        jobs=extractions | {job.stages[0].outputs[0]: add_inputs(job) for job in jobs},
    )
