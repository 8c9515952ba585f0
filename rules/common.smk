# Reads the config, and defines the functions that give the rules their inputs and settings.

import runpy
import sys
from fnmatch import fnmatchcase
from functools import cache
from pathlib import Path

ROOT = Path(str(workflow.current_basedir)).parent
runpy.run_path(str(ROOT / "workflow_scripts" / "bootstrap.py"))

from cavcore.analyses.registry import ANALYSES, CAV_ANALYSES, MODEL_ANALYSES, REPORTED_ANALYSES
from cavcore.config.loading import read_config, restore_strings
from cavcore.config.study import load_study
from cavcore.pipeline.stages import get_record_file, list_analysis_files, list_table_files
from cavcore.utils.digests import KEY_PATTERN
from cavcore.utils.errors import InputError
from cavcore.utils.files import wrap_write_errors
from cavcore.visualization.figures.registry import FIGURES
from cavcore.workflow import page_planning, resources as estimates
from cavcore.workflow._compat import clear_checkpoint_reasons, get_invocation
from cavcore.workflow.inspection import INSPECTION_FILE
from cavcore.workflow.job_settings import DownloadJob
from cavcore.workflow.lock import acquire_lock
from cavcore.workflow.publishing import FIGURE_COPIES
from cavcore.workflow.run import RUN_ID_FILE, StudyRun
from cavcore.workflow.run_summary import check_working_directory, stop_on_input_error
from cavcore.workflow.software import get_model_environment

# The default study is loaded only in place of the user's, never merged with it.
if not workflow.overwrite_configfiles and not config.keys() & {"model", "models"}:

    configfile: str(ROOT / "config" / "adult.yaml")


with stop_on_input_error():
    check_working_directory()
    for file in workflow.overwrite_configfiles:
        # This also refuses the repeated keys that Snakemake's reader drops.
        config.update(restore_strings(config, read_config(file)))
    study = load_study(config)

RESULTS = study.output_directory
LOGS, BENCHMARKS = RESULTS / "logs", RESULTS / "benchmarks"
MODEL_ENV = f"../envs/{get_model_environment(study)}.yaml"
GPUS = {"gpu": study.run.gpus} if study.run.gpus else {}
# Snakemake adds priorities up, so this must outweigh a small job on every core.
FINDINGS_PRIORITY = 1000


def get_directory(wildcards=None):
    """Return the study's directory. Unlike RESULTS, it includes the prefix of a module."""
    return str(Path(rules.check.output.inspection).parents[1])


def wait_for_check():
    checkpoints.check.get()
    clear_checkpoint_reasons(workflow)


@cache
def get_study_run():
    """Return the state of this run. Snakemake knows its options only once it asks for inputs."""
    directory = Path(get_directory())
    with stop_on_input_error(), wrap_write_errors(directory):
        return StudyRun(study, directory, ROOT, get_invocation(workflow), wait_for_check)


def query_run(query):
    """Return a function of the wildcards, from a `query` of the run and the wildcards."""

    def evaluate(wildcards):
        study_run = get_study_run()
        with stop_on_input_error(), wrap_write_errors(study_run.directory):
            return query(study_run, wildcards)

    return evaluate


def query_files(query, flag=str):
    """Return an input function, from a `query` that gives paths in the study's directory."""
    return query_run(lambda run, w: [flag(str(RESULTS / file)) for file in query(run, w)])


get_downloads = query_files(lambda run, w: run.list_downloads(), ancient)
get_trained_models = query_files(lambda run, w: run.preparation.trained_files, ancient)
get_cav_files = query_files(lambda run, w: run.plan.exports)
get_default_cav_files = query_files(lambda run, w: page_planning.list_default_cav_files(run))
get_default_example_files = query_files(
    lambda run, w: page_planning.list_default_example_files(run)
)


def make_rerun_trigger(output, is_current):
    """Return the input function that makes `output` outdated, unless it `is_current`.

    Dates cannot tell whether a result with a fixed name is current, and its key can. Every run
    rewrites state/run_id. For a current result that input is ancient, so its date is ignored.
    """

    def get_trigger(run, wildcards):
        if not (run.invocation.is_job or is_current(run, wildcards)):
            return [run.get_rerun_trigger(output.format(**wildcards))]
        return [ancient(str(RESULTS / RUN_ID_FILE))] if run.results.has_files([RUN_ID_FILE]) else []

    return query_run(get_trigger)


def select_inputs(output, pattern):
    """Return an input function: those inputs of the job of `output` that match `pattern`."""
    return query_files(
        lambda run, w: [
            f for f in run.get_job(output.format(**w)).inputs if fnmatchcase(f, pattern)
        ]
    )


def make_settings_param(query):
    """Return a job's settings as a param. Snakemake does not track one that takes `output`."""
    return lambda wildcards, output: query_run(query)(wildcards).model_dump_json()


def make_stages_param(output):
    return make_settings_param(lambda run, w: run.get_job_settings(output.format(**w)))


def make_estimator(output):
    return lambda run, w: run.get_job(output.format(**w)).resources


def make_threads_function(estimate):
    def count_threads(run, wildcards):
        if run.invocation.on_cluster:
            return estimate(run, wildcards).cluster_threads
        return estimate(run, wildcards).get_local_threads(workflow.cores)

    return query_run(count_threads)


def make_resource_functions(estimate, megabytes_per_input_megabyte=0):
    def get_megabytes(wildcards, input, attempt):
        extra = megabytes_per_input_megabyte and megabytes_per_input_megabyte * input.size_mb
        return query_run(estimate)(wildcards).get_megabytes(attempt, extra)

    def get_minutes(wildcards, threads, attempt):
        return query_run(estimate)(wildcards).get_minutes(threads, attempt)

    return {"mem_mb": get_megabytes, "runtime": get_minutes}
