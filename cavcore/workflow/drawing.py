"""The jobs that draw figures from the tables into a study's directory."""

import multiprocessing
import shutil
import signal
import sys
import threading
from collections.abc import Sequence
from pathlib import Path

from cavcore.analyses.registry import ANALYSIS_BY_TABLE
from cavcore.io.integrity import Stamp, check_tables_unmodified
from cavcore.io.provenance import Provenance
from cavcore.io.tables import read_tables
from cavcore.utils.files import write_atomically, write_json
from cavcore.utils.threads import get_thread_count
from cavcore.visualization.figures.pages import Page, get_page, list_default_pages
from cavcore.visualization.figures.registry import parse_page_name
from cavcore.workflow.job_settings import FigureJob
from cavcore.workflow.publishing import FIGURE_INDEX_FILE, Publisher

_MAX_PROCESS_COUNT = 8


def _make_stamp(job: FigureJob, page: Page) -> Stamp:
    analysis = ANALYSIS_BY_TABLE[page.table]
    return Stamp(key=job.get_figure_key(analysis), shows={analysis: job.table_keys[analysis]})


def _save_pages(pages: Sequence[Page], suffixes: Sequence[str], dpi: int, directory: Path) -> None:
    """Draw the pages that no other process has begun. With no queue, none waits for a dead one."""
    for page in pages:
        try:
            (directory / f"{page.name}.png").touch(exist_ok=False)
        except FileExistsError:
            continue
        figure = page.draw()
        for suffix in suffixes:
            figure.savefig(directory / f"{page.name}.{suffix}", dpi=dpi)
            figure.set_layout_engine("none")  # the first format has laid it out


def _terminate_with_parent() -> None:
    """Kill this worker when its job dies. An orphan would hold the study's inherited lock."""
    if parent := multiprocessing.parent_process():
        parent.join()
        signal.raise_signal(signal.SIGKILL)


def _save_pages_in_parallel(
    pages: Sequence[Page], suffixes: Sequence[str], dpi: int, directory: Path
) -> None:
    def run_worker() -> None:
        signal.signal(signal.SIGINT, signal.SIG_DFL)
        threading.Thread(target=_terminate_with_parent, daemon=True).start()
        _save_pages(pages, suffixes, dpi, directory)

    # A spawned process would run Snakemake's script again, and only Linux forks safely.
    process_count = min(get_thread_count(), _MAX_PROCESS_COUNT) if sys.platform == "linux" else 1
    workers = [
        multiprocessing.get_context("fork").Process(target=run_worker, daemon=True)
        for _ in range(1, process_count)
    ]
    for worker in workers:
        worker.start()
    _save_pages(pages, suffixes, dpi, directory)
    for worker in workers:
        worker.join()
        if worker.exitcode:
            raise RuntimeError(f"A process that drew figures exited with code {worker.exitcode}.")


def draw_figures(job: FigureJob, tables: Sequence[str], copies: Path, directory: Path) -> None:
    """Draw all figures, and only then replace the old ones. `copies` gets the PNG files too."""
    check_tables_unmodified(tables)
    publisher, pages = Publisher(directory), list_default_pages(read_tables(tables))
    suffixes = list(dict.fromkeys(["png", *job.figures.formats]))
    stamps = {
        f"figures/{p.name}.{suffix}": _make_stamp(job, p) for p in pages for suffix in suffixes
    }
    stamps[FIGURE_INDEX_FILE] = Stamp(key=job.key, shows=job.table_keys)
    index = {"figures": [page.metadata for page in pages]} | Provenance.from_settings(
        job
    ).make_header()
    with (
        write_atomically(copies) as temporary_path,
        publisher.create_staging_directory() as staging,
    ):
        _save_pages_in_parallel(pages, suffixes, job.figures.dpi, staging)
        write_json(staging / Path(FIGURE_INDEX_FILE).name, index)
        shutil.copytree(staging, temporary_path, ignore=shutil.ignore_patterns("*.pdf", "*.svg"))
        for file in set(publisher.list_figures()) - stamps.keys():
            publisher.delete(file)
        for file, stamp in stamps.items():
            publisher.publish(staging / Path(file).name, file, stamp)


def draw_figure(job: FigureJob, tables: Sequence[str], name: str, directory: Path) -> None:
    """Draw the one figure whose file has this `name`, such as scores_2.svg."""
    check_tables_unmodified(tables)
    page = get_page(*parse_page_name(Path(name).stem), read_tables(tables))
    with Publisher(directory).write_result(f"figures/{name}", _make_stamp(job, page)) as path:
        page.draw().savefig(path, dpi=job.figures.dpi)
