"""Fetch, verify and unpack an archive."""

from pathlib import Path

import bootstrap  # noqa: F401
from cavcore.datasets.downloads import fetch_download
from cavcore.workflow.job import run_as_job
from cavcore.workflow.job_settings import DownloadJob

with run_as_job(snakemake.log[0]):
    job = DownloadJob.model_validate_json(snakemake.params.job)
    fetch_download(job.name, job.download, Path(snakemake.output.directory))
