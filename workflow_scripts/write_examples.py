"""Write the page that shows each concept's examples."""

from pathlib import Path

import bootstrap  # noqa: F401
from cavcore.io.integrity import Stamp, check_tables_unmodified
from cavcore.io.tables import read_table
from cavcore.io.statistics import read_statistics
from cavcore.visualization.report.examples_page import render_examples_page
from cavcore.workflow.job import run_as_job
from cavcore.workflow.job_settings import ExamplesJob
from cavcore.workflow.publishing import EXAMPLES_FILE, Publisher

with run_as_job(snakemake.log[0]):
    job = ExamplesJob.model_validate_json(snakemake.params.job)
    directory = Path(snakemake.params.directory)
    parts = {
        model: [read_statistics(directory / file)[0] for file in files]
        for model, files in job.files.items()
    }
    check_tables_unmodified([snakemake.input.effects])
    page = render_examples_page(
        job.study_name, parts, read_table(snakemake.input.effects), job.concepts
    )
    stamp = Stamp(key=job.key, shows=job.table_keys)
    with Publisher(directory).write_result(EXAMPLES_FILE, stamp) as path:
        path.write_text(page, encoding="utf-8")
