"""Open every example set and load each model."""

from pathlib import Path

import bootstrap  # noqa: F401
from cavcore.utils.files import write_json_model
from cavcore.workflow.inspection import CheckJob
from cavcore.workflow.job import run_as_job
from cavcore.workflow.model_check import check_models

with run_as_job(snakemake.log[0]):
    job = CheckJob.model_validate_json(snakemake.params.job)
    inspections = check_models(job, Path(snakemake.params.directory))
    write_json_model(snakemake.output.inspection, inspections)
