"""Run the stage that exports a layer's CAVs, and publish its file."""

from pathlib import Path

import bootstrap  # noqa: F401
from cavcore.io.integrity import Stamp
from cavcore.workflow.job import run_as_job
from cavcore.workflow.job_settings import StageJob
from cavcore.workflow.publishing import Publisher

with run_as_job(snakemake.log[0]):
    job = StageJob.model_validate_json(snakemake.params.job)
    directory, (stage,) = Path(snakemake.params.directory), job.stages
    stamp = Stamp(key=stage.key, shows={stage.file: stage.key})
    with Publisher(directory).write_result(stage.file, stamp) as path:
        job.run(directory, output_directory=path.parents[1])
