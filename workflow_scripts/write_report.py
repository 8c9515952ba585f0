"""Write the report from the tables and the figures."""

from pathlib import Path

import bootstrap  # noqa: F401
from cavcore.io.integrity import Stamp, check_tables_unmodified
from cavcore.io.provenance import read_versioned_json
from cavcore.io.records import read_record
from cavcore.io.tables import read_tables
from cavcore.visualization.report.images import PageImage
from cavcore.visualization.report.report_page import Report
from cavcore.workflow.job import run_as_job
from cavcore.workflow.job_settings import ReportJob
from cavcore.workflow.publishing import REPORT_FILE, Publisher

with run_as_job(snakemake.log[0]):
    job = ReportJob.model_validate_json(snakemake.params.job)
    check_tables_unmodified([*snakemake.input.records, *snakemake.input.tables])
    figures = Path(snakemake.input.figures)
    images = [
        PageImage(**page, png=(figures / f"{page['name']}.png").read_bytes())
        for page in read_versioned_json(figures / "figures.json")["figures"]
    ]
    records = {Path(path).stem: read_record(path) for path in snakemake.input.records}
    report = Report(job.study_name, read_tables(snakemake.input.tables), records, job.config)
    page = report.render_page(
        images, job.figure_job.figures.dpi, job.examples_file, has_table_files=True
    )
    stamp = Stamp(key=job.key, shows=job.figure_job.table_keys)
    with Publisher(Path(snakemake.params.directory)).write_result(REPORT_FILE, stamp) as path:
        path.write_text(page, encoding="utf-8")
