"""Run a job's stages of the pipeline on the study's files."""

from pathlib import Path

import bootstrap  # noqa: F401
from cavcore.workflow.job import run_as_job
from cavcore.workflow.job_settings import StageJob

with run_as_job(snakemake.log[0]):
    StageJob.model_validate_json(snakemake.params.job).run(Path(snakemake.params.directory))
