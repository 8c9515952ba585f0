"""Draw every figure from the tables."""

from pathlib import Path

import bootstrap  # noqa: F401
from cavcore.workflow.drawing import draw_figures
from cavcore.workflow.job import run_as_job
from cavcore.workflow.job_settings import FigureJob

with run_as_job(snakemake.log[0]):
    job = FigureJob.model_validate_json(snakemake.params.job)
    copies, directory = Path(snakemake.output.copies), Path(snakemake.params.directory)
    draw_figures(job, snakemake.input.tables, copies, directory)
