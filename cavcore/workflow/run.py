"""One invocation of the workflow: its plan, and its upkeep of the study's directory.

Snakemake decides what runs. This module gives it the paths, and says which results with fixed names
are outdated. Only a real run changes anything on disk: before its first job, after the check, and
at its end.
"""

import atexit
import os
import sys
import tempfile
import uuid
from collections.abc import Callable, Collection
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import IO

from snakemake.logging import logger

from cavcore.analyses.registry import ANALYSES, REPORTED_ANALYSES, create_analyses
from cavcore.config.study import Study
from cavcore.io.records import AnalysisRecord, Origin
from cavcore.pipeline.budget import check_budget, get_memory_limit
from cavcore.pipeline.stages import get_record_file, list_table_files
from cavcore.utils.errors import InputError, suggest_choices
from cavcore.utils.files import StorageError, check_writable, read_json_model, write_json_model
from cavcore.workflow import cleanup, run_summary
from cavcore.workflow._compat import Invocation
from cavcore.workflow.input_files import InputFiles
from cavcore.workflow.inspection import INSPECTION_FILE, Inspections
from cavcore.workflow.job_settings import StageJob
from cavcore.workflow.lock import acquire_lock
from cavcore.workflow.plan import Plan, PlannedJob, compute_setup_key, make_plan
from cavcore.workflow.preparation import Preparation
from cavcore.workflow.publishing import REPORT_FILE
from cavcore.workflow.resources import PAGE_RESOURCES
from cavcore.workflow.result_files import ResultFiles
from cavcore.workflow.software import Software, get_model_environment

RUN_ID_FILE = "state/run_id"
_PLAN_FILE = "state/plan.json"
_SUBDIRECTORIES = (
    *("activations", "benchmarks", "cavs", "downloads", "figures", "gram", "logs", "model"),
    *("outdated", "state", "statistics", "tables"),
)


class StudyRun:
    """The state of one Snakemake process for the study in `directory`.

    Creating it verifies the results. A real run also locks the study, and withdraws the results
    that are already known to be invalid. `wait_for_check` raises until the checkpoint has run.
    """

    def __init__(
        self,
        study: Study,
        directory: Path,
        workflow_root: Path,
        invocation: Invocation,
        wait_for_check: Callable[[], object],
    ) -> None:
        self.study, self.directory, self.invocation = study, directory, invocation
        self._analyses, self._wait_for_check = create_analyses(study), wait_for_check
        self.software = Software(workflow_root, invocation.uses_conda, get_model_environment(study))
        self.results = ResultFiles(directory)
        self._verifier = self.results.publisher.verifier
        self._new_files = set[str]()  # the intermediate files that this run may write
        self._last_plan = last_plan = read_json_model(directory / _PLAN_FILE, Plan)
        origins: list[Origin] = [*self.results.records.values()]
        origins += [last_plan.origin] if last_plan else []
        recorded = {name: value for origin in origins for name, value in origin.inputs.items()}
        self.inputs = InputFiles(study, directory, recorded)
        previous = read_json_model(directory / INSPECTION_FILE, Inspections)
        self._has_inspection_file = previous is not None
        previous = previous or (last_plan.inspections if last_plan else None)
        self.preparation = Preparation(study, self.inputs, self.software, previous)
        if invocation.is_job:
            return
        if invocation.is_real_run:
            self._start()
        self._reject_modified_results()
        self._reject_damaged_files(self.preparation.trained_files)
        if invocation.is_real_run:
            if self._has_changed_dependencies or any(map(self._has_changed_fingerprints, origins)):
                self._withdraw_outdated({})
            self.inputs.cache.save()

    def _log(self, message: str, event: str = "info") -> None:
        if not self.invocation.is_job:
            logger.info(message, extra={"cavcore": event})

    def _start(self) -> None:
        acquire_lock(self.directory, self.invocation.on_cluster)
        for directory in self.directory, *(self.directory / name for name in _SUBDIRECTORIES):
            if directory.is_dir():
                check_writable(directory)
        cleanup.remove_partial_files(self.directory)
        run_summary.delete_job_errors(self.directory)
        (self.directory / RUN_ID_FILE).write_text(uuid.uuid4().hex)
        self._previous_backups = self.results.publisher.list_backups()
        self._monitor = run_summary.RunMonitor()
        logger.addFilter(self._monitor)
        atexit.register(self._finish)
        conda = " Its conda environments are created first." if self.invocation.uses_conda else ""
        self._log(f"Running the study in {self.directory}.{conda}", run_summary.RUN_STARTED)

    def get_rerun_trigger(self, output: str) -> str:
        """Return a file that is newer than `output`, so that a job with this input must run."""
        if not self.invocation.is_real_run:
            return self._temporary_file.name
        run_time = (self.directory / RUN_ID_FILE).stat().st_mtime
        path = self.directory / output
        for file in [path, *path.glob("**/*")] if path.exists() else []:
            if file.stat().st_mtime >= run_time:  # another machine's clock may be ahead
                os.utime(file, (run_time - 1, run_time - 1))
        return str(self.study.output_directory / RUN_ID_FILE)

    @cached_property
    def _temporary_file(self) -> IO[bytes]:
        """Stands in for `RUN_ID_FILE` in a dry run, which writes nothing under results/."""
        atexit.register((file := tempfile.NamedTemporaryFile(prefix="outdated.")).close)  # noqa: SIM115
        return file

    def _reject_modified_results(self) -> None:
        modified = self.results.find_modified()
        # Only the figures and the report can be rebuilt from the tables alone.
        computed = [file for file in modified if not file.startswith(("figures/", REPORT_FILE))]
        if computed and self.inputs.missing_errors:
            raise InputError(
                f"{self.directory / computed[0]} is not the file that cavcore wrote, and it cannot "
                f"be rebuilt without the study's data. {self.inputs.missing_errors[0]} Restore the "
                "data or that file. No result was changed."
            )
        if self.invocation.is_real_run:
            self.results.withdraw_modified(modified)
        else:
            self._log_modified(modified)

    def _log_modified(self, files: list[str]) -> None:
        for file in files:
            self._log(f"{self.directory / file} is not the file that cavcore wrote.")

    def _reject_damaged_files(self, files: Collection[str]) -> bool:
        """Move intermediate files that fail their checksum to outdated/. Return if any moved."""
        damaged = self._verifier.find_damaged(files)
        if not self.invocation.is_real_run:
            self._log_modified(damaged)
            return False
        for file in damaged:
            self.results.publisher.back_up(file)
        self._new_files.update(file for file in files if not self.results.has_files([file]))
        return bool(damaged)

    @property
    def _has_changed_dependencies(self) -> bool:
        """Whether a file that only the last check knows of is still there, with other content."""
        changed = self.preparation.changed_files.values()
        return any(os.path.exists(file) for files in changed for file in files)

    def _has_changed_fingerprints(self, origin: Origin) -> bool:
        current = self.inputs.fingerprints
        return any(
            current.get(name, old).digest != old.digest for name, old in origin.inputs.items()
        )

    def _matches_study(self, analysis: str, record: AnalysisRecord) -> bool:
        """Return whether tables are of this config and these inputs, whatever their software."""
        settings = self._analyses[analysis].model_dump(mode="json")
        return (
            not (self._has_changed_dependencies or self._has_changed_fingerprints(record))
            and record.inputs.keys() == self.inputs.fingerprints.keys()
            and record.setup == compute_setup_key(self.study)
            and record.provenance.settings == settings
            and self.results.has_files(list_table_files(analysis))
        )

    @cached_property
    def copied_table_keys(self) -> dict[str, str]:
        """The keys of the tables that are taken as they are, since their sources are not here."""
        is_fetched = all(directory.exists() for directory in self.inputs.downloads.values())
        is_prepared = is_fetched and self.results.has_files(self.preparation.trained_files)
        has_only_tables = not (is_prepared or self.results.has_files(["activations"]))
        is_forced = self.invocation.is_forced("tabulate_", "/tables/")
        if is_forced or not (self.inputs.missing_errors or has_only_tables):
            return {}
        records = self.results.records.items()
        keys = {name: record.key for name, record in records if self._matches_study(name, record)}
        if not self.inputs.missing_errors and not keys.keys() >= set(REPORTED_ANALYSES):
            return {}
        if keys:
            self._log(
                "The study's data or model are not here, so its tables are taken as they are."
            )
        return keys

    @property
    def needs_check(self) -> bool:
        """Whether the result of the last check cannot be trusted."""
        preparation = self.preparation
        is_valid = self._has_inspection_file and preparation.is_checked
        return not is_valid or preparation.has_untracked_inputs

    def _get_inspections(self) -> Inspections:
        predicted = self.preparation.predict_inspections()
        if self.inputs.missing_errors:
            if not self.preparation.is_checked:
                raise self.inputs.missing_errors[0]
            return predicted
        if not self.invocation.is_real_run:  # at a checkpoint, a dry run would show no later job
            if self.needs_check:
                self._log(
                    "A real run first checks the data and the model, and redoes more if the model "
                    "has changed in a way that no file shows."
                )
            return predicted
        if not (self.needs_check or self.invocation.is_forced("check")):
            return predicted
        self._wait_for_check()
        inspections = read_json_model(self.directory / INSPECTION_FILE, Inspections)
        expected = {name: check.key for name, check in self.preparation.check.models.items()}
        if not inspections or {n: m.check_key for n, m in inspections.models.items()} != expected:
            raise InputError("The study changed while it was checked. Run it again.")
        return inspections

    @cached_property
    def plan(self) -> Plan:
        """The jobs. In a real run, making it also withdraws the results that it outdates."""
        if self.invocation.is_job:  # it keeps to the run's plan, whatever has been edited since
            assert self._last_plan is not None
            return self._last_plan
        arguments = self.study, self.directory, self.inputs, self.software, self._get_inspections()
        plan = make_plan(*arguments)
        if self._reject_damaged_files(plan.list_intermediate_files()):
            plan = make_plan(*arguments)  # a missing shard needs a new job
        if self.invocation.is_real_run:
            self._apply_plan(plan)
        return plan

    def _withdraw_outdated(self, keys: dict[str, str]) -> None:
        last_stages = self._last_plan.tabulations if self._last_plan else {}
        self.results.withdraw_outdated(keys, {name: s.key for name, s in last_stages.items()})

    def _apply_plan(self, plan: Plan) -> None:
        keys = {
            name: stage.key for name, stage in plan.tabulations.items()
        } | self.copied_table_keys
        records = self.results.records
        current = {name for name, record in records.items() if record.key == keys[name]}
        if any(pending := plan.count_pending_rows(self.directory)):
            if self.inputs.missing_errors and records.keys() - current:
                raise self.inputs.missing_errors[0]  # nothing could replace the withdrawn tables
            if not self.inputs.missing_errors and len(current) < len(ANALYSES):
                limit = get_memory_limit(self.study.run, is_local=not self.invocation.on_cluster)
                check_budget(plan.size, plan.layers, pending, self.directory, limit)
        write_json_model(self.directory / _PLAN_FILE, plan)
        self._withdraw_outdated(keys | {file: stage.key for file, stage in plan.exports.items()})
        for inspection in plan.inspections.models.values():
            self.inputs.cache.find_changed(inspection.files)  # so that the jobs find them cached
        self.inputs.cache.save()

    def list_downloads(self) -> list[Path]:
        """Return the directories of the downloads that the study uses, relative to its own."""
        return [path.relative_to(self.directory) for path in self.inputs.downloads.values()]

    def get_job(self, output: str) -> PlannedJob:
        """Return the job that writes `output`. Copied tables have one without stages or inputs."""
        if output in map(get_record_file, self.copied_table_keys):
            return PlannedJob(stages=[], resources=PAGE_RESOURCES)
        if output not in self.plan.jobs:
            similar = (
                file for file in self.plan.jobs if Path(file).parts[0] == Path(output).parts[0]
            )
            raise InputError(f"The study has no file {output}. {suggest_choices(output, similar)}")
        return self.plan.jobs[output]

    def get_job_settings(self, output: str) -> StageJob:
        """Return the settings of the job that writes `output`."""
        stages = self.get_job(output).stages
        models = {s.model: self.plan.models[s.model] for s in stages if s.needs_model}
        return StageJob(stages=stages, models=models)

    def is_result_current(self, file: str, key: str) -> bool:
        """Return whether a figure, page or CAV file is intact and has `key`."""
        if self.invocation.is_real_run:
            # Snakemake deletes an output before its job, whatever the reason for that job.
            self.results.publisher.back_up_unless_intact([file], copy=True)
        return self.results.publisher.is_current(file, key)

    def is_cav_file_current(self, file: str) -> bool:
        """Return whether `file` is intact and is what the plan would export."""
        return self.is_result_current(file, self.get_job(file).stages[0].key)

    def get_table_key(self, analysis: str) -> str:
        """Return the key that the tables of `analysis` have once they are current."""
        return self.copied_table_keys.get(analysis) or self.plan.tabulations[analysis].key

    def are_tables_current(self, analysis: str) -> bool:
        """Return whether the stored tables of `analysis` have that key."""
        key, record = self.get_table_key(analysis), self.results.records.get(analysis)
        return record is not None and record.key == key

    def _finish(self) -> None:
        """At exit, since Snakemake's own output would bury the findings or the errors."""
        has_succeeded, publisher = self._monitor.has_succeeded, self.results.publisher
        if has_succeeded and "plan" in vars(self):
            used_files = {*self.plan.list_intermediate_files(), *self.plan.extractions}
            cleanup.remove_unused_files(
                self.directory, {*used_files, *self.preparation.trained_files}
            )
            self.results.discard_replaced()
        if backup_paths := publisher.prune_backups(
            publisher.list_backups() - self._previous_backups
        ):
            print(run_summary.describe_backups(backup_paths), file=sys.stderr, flush=True)
        self._verifier.mark_intact(self._new_files)
        with suppress(StorageError):  # the next run computes the cache again
            self._verifier.save_cache()
        if not has_succeeded:
            run_summary.print_errors(
                run_summary.find_errors(self.directory, self._monitor.is_interrupted)
            )
        elif not self.invocation.is_quiet:
            print(run_summary.summarize_results(self.study.name, self.directory), flush=True)
