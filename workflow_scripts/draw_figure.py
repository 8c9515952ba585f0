"""Draw one figure from the tables of its analysis."""

from pathlib import Path

import bootstrap  # noqa: F401
from cavcore.workflow.drawing import draw_figure
from cavcore.workflow.job import run_as_job
from cavcore.workflow.job_settings import FigureJob

with run_as_job(snakemake.log[0]):
    job = FigureJob.model_validate_json(snakemake.params.job)
    name, directory = Path(snakemake.output.figure).name, Path(snakemake.params.directory)
    draw_figure(job, snakemake.input.tables, name, directory)
