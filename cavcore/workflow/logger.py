"""The logger plugin that `cavcore run` shows in place of Snakemake's full output."""

import atexit
import logging
import sys
import time

from snakemake_interface_logger_plugins.base import LogHandlerBase
from snakemake_interface_logger_plugins.common import LogEvent
from snakemake_interface_logger_plugins.registry import LoggerPluginRegistry

from cavcore.workflow import run_summary

PLUGIN_NAME = "cavcore"
# By a rule's name, or by its first word.
_STAGE_TITLES = {
    "download": "Downloading",
    "train": "Training the model",
    "check": "Checking the data and the model",
    "extract": "Extracting activations and gradients",
    "measure": "Measuring the effects",
    "measure_strongest": "Finding the concepts in the examples",
    "gram": "Preparing the layers",
    "fit": "Fitting CAVs",
    "export": "Exporting the directions",
    "tabulate": "Making the tables",
    "draw": "Drawing the figures",
    "write_report": "Writing the report",
}
# Until these have run, the total number of jobs is not known.
_PREPARATION_TITLES = {_STAGE_TITLES[rule] for rule in ("download", "train", "check")}
_REPEAT_INTERVAL_SECONDS = 30


class LogHandler(LogHandlerBase):
    """Prints a line for each stage of a real run, its warnings, and cavcore's own messages.

    Other records are buffered. They are printed at exit if the command ran no jobs, as in a dry
    run, or if it failed and no error of cavcore's says why.
    """

    writes_to_stream = True
    writes_to_file = has_filter = has_formatter = needs_rulegraph = False

    def __post_init__(self) -> None:
        self._buffer: list[logging.LogRecord] = []
        self._is_real_run = False
        self._printed_titles, self._started_jobs = set[str](), set[int]()
        self._start_time = self._last_line_time = time.monotonic()
        self._progress = ""
        atexit.register(self._print_buffer)

    def _print_stage(self, rule: str, job_id: int) -> None:
        title = _STAGE_TITLES.get(rule, _STAGE_TITLES.get(rule.partition("_")[0]))
        now, is_retry = time.monotonic(), job_id in self._started_jobs
        self._started_jobs.add(job_id)
        is_due = is_retry or now - self._last_line_time > _REPEAT_INTERVAL_SECONDS
        if title and (title not in self._printed_titles or is_due):
            self._printed_titles.add(title)
            minutes, seconds = divmod(int(now - self._start_time), 60)
            suffix = " (trying a failed job again)" if is_retry else self._progress
            print(f"{minutes:3}:{seconds:02}  {title}{suffix}", flush=True)
            self._last_line_time = now

    def emit(self, record: logging.LogRecord) -> None:
        """Print, buffer or drop one record."""
        fields = vars(record)
        event = fields.get("event")
        if fields.get("cavcore") == run_summary.RUN_STARTED:
            warnings = [held for held in self._buffer if held.levelno == logging.WARNING]
            self._is_real_run, self._buffer = True, []
            print(*map(self.format, [*warnings, record]), sep="\n", flush=True)
        elif "cavcore" in fields or (self._is_real_run and record.levelno == logging.WARNING):
            print(self.format(record), flush=True)
        elif not self._is_real_run or record.levelno >= logging.ERROR:
            if event != LogEvent.WORKFLOW_STARTED:
                self._buffer.append(record)
        elif event == LogEvent.JOB_INFO:
            self._print_stage(fields["rule_name"], fields["jobid"])
        elif event == LogEvent.PROGRESS and self._printed_titles - _PREPARATION_TITLES:
            self._progress = f" ({fields['done']} of {fields['total']} steps done)"

    def _print_buffer(self) -> None:
        has_failed = any(record.levelno >= logging.ERROR for record in self._buffer)
        if not run_summary.printed_errors and (has_failed or not self._is_real_run):
            for record in self._buffer:
                print(self.format(record), file=sys.stderr if has_failed else sys.stdout)


def register_plugin() -> None:
    """Make this module available as `--logger cavcore`, without a distribution of its own."""
    registry = LoggerPluginRegistry()
    registry.register_plugin(registry.module_prefix + PLUGIN_NAME, sys.modules[__name__])
