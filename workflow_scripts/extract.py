"""Run a job's stages, and list the shards that they wrote in a manifest."""

from pathlib import Path

import bootstrap  # noqa: F401
from cavcore.utils.files import write_json
from cavcore.workflow.job import run_as_job
from cavcore.workflow.job_settings import StageJob

with run_as_job(snakemake.log[0]):
    job = StageJob.model_validate_json(snakemake.params.job)
    job.run(Path(snakemake.params.directory))
    write_json(snakemake.output.manifest, {"shards": job.stages[0].outputs})
