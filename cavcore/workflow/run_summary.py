"""How a run ended, and what it prints then: its findings, or the errors that stopped it."""

import atexit
import logging
import sys
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

from cavcore.utils.errors import InputError
from cavcore.utils.files import StorageError, check_writable
from cavcore.visualization.report.summary import summarize_findings_file
from cavcore.workflow.job import INTERRUPTED_MESSAGE
from cavcore.workflow.publishing import EXAMPLES_FILE, REPORT_FILE

RUN_STARTED = "run_started"  # a log record's field `cavcore` at the start of a real run
_MAX_LINE_COUNT = 14
_PROBE_BYTES = 1 << 20  # more than the cleanup of a failed job's log and metadata frees

printed_errors: list[str] = []
_fatal_errors: list[str] = []


class RunMonitor(logging.Filter):
    """Follows the log events, as `onsuccess` is not called in a module or with nothing to do."""

    def __init__(self) -> None:
        super().__init__()
        self._ends_in_error = self._saw_interrupt = False

    def filter(self, record: logging.LogRecord) -> bool:
        """Note errors and interrupts, and let every record pass."""
        # Snakemake catches an interrupt, and logs a message while it handles it.
        self._saw_interrupt |= isinstance(sys.exception(), KeyboardInterrupt)
        if record.levelno >= logging.ERROR:
            self._ends_in_error = True
        elif getattr(record, "event", None) == "job_finished":  # perhaps a failed job's retry
            self._ends_in_error = False
        return True

    @property
    def is_interrupted(self) -> bool:
        """Whether the user has interrupted the run."""
        uncaught = getattr(sys, "last_value", None)
        return self._saw_interrupt or isinstance(uncaught, KeyboardInterrupt)

    @property
    def has_succeeded(self) -> bool:
        """At exit, whether the run has built all its targets."""
        return not (self._ends_in_error or self.is_interrupted or _fatal_errors)


def print_errors(messages: Iterable[str]) -> None:
    """Print each distinct message once."""
    for message in messages:
        if message not in printed_errors:
            printed_errors.append(message)
            print(f"\ncavcore stopped: {message}", file=sys.stderr, flush=True)


@contextmanager
def stop_on_input_error() -> Iterator[None]:
    """Exit, and print the error after Snakemake's output. An exception would get a traceback."""
    try:
        yield
    except InputError as error:
        _fatal_errors.append(str(error))
        atexit.register(print_errors, [str(error)])
        sys.exit(1)


def check_working_directory(byte_count: int = 0) -> None:
    """Raise `StorageError` unless Snakemake can write there. It would fail with a traceback."""
    state_directory = Path(".snakemake").absolute()
    check_writable(state_directory if state_directory.is_dir() else Path.cwd(), byte_count)


def delete_job_errors(directory: Path) -> None:
    """Delete the messages that the failed jobs of an earlier run left."""
    for file in directory.glob("logs/*.error"):
        file.unlink()


def find_errors(directory: Path, is_interrupted: bool = False) -> list[str]:
    """Return the causes of a run's failure, other than that of `stop_on_input_error`."""
    messages = (file.read_text("utf-8") for file in sorted(directory.glob("logs/*.error")))
    if (errors := list(filter(None, messages))) or _fatal_errors:
        return errors
    try:  # on a full disk, neither a job nor Snakemake can store the cause of its failure
        check_writable(directory, _PROBE_BYTES)
        check_working_directory(_PROBE_BYTES)
    except StorageError as error:
        return [str(error)]
    return [INTERRUPTED_MESSAGE] if is_interrupted else []


def describe_backups(backup_paths: Mapping[Path, Path]) -> str:
    """Return a warning that lists each edited file, and where under outdated/ it is now."""
    heading = "These files were edited, or had no checksum. They were not used, and are kept:"
    return "\n".join(["", heading, *(f"  {old} -> {new}" for old, new in backup_paths.items())])


def summarize_results(study_name: str, directory: Path) -> str:
    """Return the largest findings and the paths of the pages. After a run, all are current."""
    findings = directory / "tables" / "findings.csv"
    lines = (
        summarize_findings_file(study_name, findings, _MAX_LINE_COUNT) if findings.exists() else []
    )
    pages = {"Examples": directory / EXAMPLES_FILE, "Report": directory / REPORT_FILE}
    paths = [f"{title}: {path}" for title, path in pages.items() if path.exists()]
    return "\n".join(["", *lines, "", *(paths or [f"Results: {directory}"])])
