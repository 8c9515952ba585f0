"""Utilities that time functions and processes, run the workflow, and write tables into the docs."""

import re
import shutil
import statistics
import subprocess
import sys
import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import pandas as pd
import psutil
import yaml
from tabulate import tabulate

ROOT = Path(__file__).resolve().parents[1]
LOG_FILE = Path("output.log")
_POLL_INTERVAL_SECONDS = 0.1

Config = dict[str, Any]


class ProcessResult(NamedTuple):
    """A command's wall time, the peak memory of its largest process, and its output."""

    seconds: float
    peak_gb: float
    output: str


class WorkflowResult(NamedTuple):
    """A workflow's wall time, the peak memory of its largest process, and the time of each rule."""

    seconds: float
    peak_gb: float
    seconds_by_rule: dict[str, float]

    def sum_rule_seconds(self, *prefixes: str) -> float:
        """Return the total time of the rules whose names start with one of `prefixes`."""
        times = [value for rule, value in self.seconds_by_rule.items() if rule.startswith(prefixes)]
        if not times:
            raise KeyError(f"No rule in {list(self.seconds_by_rule)} starts with {prefixes}.")
        return sum(times)

    def format_cost(self) -> str:
        """Return the wall time and the peak memory as a table cell."""
        return f"{format_duration(self.seconds)}, {self.peak_gb:.1f} GB"


def time_call(function: Callable[[], object], repeat_count: int = 3) -> float:
    """Return the median wall time of `function`, in seconds."""
    durations = []
    for _ in range(repeat_count):
        start = time.perf_counter()
        function()
        durations.append(time.perf_counter() - start)
    return statistics.median(durations)


def format_duration(seconds: float) -> str:
    """Return `seconds` in s or ms, with at least three significant digits."""
    value, unit = (seconds, "s") if seconds >= 1 else (1e3 * seconds, "ms")
    return f"{value:,.0f} {unit}" if value >= 100 else f"{value:.3g} {unit}"


def measure_process(command: Sequence[str], **popen_options: Any) -> ProcessResult:
    """Run `command` with its output in `LOG_FILE`. Raise CalledProcessError if it fails."""
    start, peak_kilobytes = time.perf_counter(), 0
    with LOG_FILE.open("w") as log:
        process = psutil.Popen(command, stdout=log, stderr=log, **popen_options)
        while True:
            try:
                process.wait(_POLL_INTERVAL_SECONDS)
                break
            except psutil.TimeoutExpired:
                peak_kilobytes = max(peak_kilobytes, _read_peak_kilobytes(process))
        seconds = time.perf_counter() - start
    output = LOG_FILE.read_text()
    if process.returncode:
        raise subprocess.CalledProcessError(process.returncode, command, output)
    return ProcessResult(seconds, peak_kilobytes * 1024 / 1e9, output)


def _read_peak_kilobytes(process: psutil.Process) -> int:
    try:
        processes = [process, *process.children(recursive=True)]
        statuses = "".join(Path(f"/proc/{each.pid}/status").read_text() for each in processes)
    except (OSError, psutil.Error):
        return 0  # a process exited while its status was read
    return max(map(int, re.findall(r"VmHWM:\s+(\d+)", statuses)), default=0)


def make_snakemake_command(config: Config, *targets: str, cores: int = 2) -> list[str]:
    """Write `config` to <name>.yaml, and return the command that builds `targets` for it."""
    file = Path(f"{config['name']}.yaml")
    file.write_text(yaml.safe_dump(config, sort_keys=False))
    options = ["-s", str(ROOT / "Snakefile"), "--cores", str(cores), "--configfile", str(file)]
    return [sys.executable, "-m", "snakemake", *targets, *options]


def measure_cold_run(
    config: Config, *targets: str, cores: int = 2, **popen_options: Any
) -> WorkflowResult:
    """Delete the study's results, and measure the workflow that builds `targets`."""
    output_directory = Path("results", config["name"])
    shutil.rmtree(output_directory, ignore_errors=True)
    result = measure_process(make_snakemake_command(config, *targets, cores=cores), **popen_options)
    seconds_by_rule: dict[str, float] = defaultdict(float)
    for file in (output_directory / "benchmarks").iterdir():
        seconds_by_rule[file.name.partition(".")[0]] += pd.read_csv(file, sep="\t").s.item()
    return WorkflowResult(result.seconds, result.peak_gb, dict(seconds_by_rule))


def format_table(headers: Sequence[str], rows: Sequence[Sequence[object]]) -> str:
    """Return a Markdown table whose cells are not padded."""
    padded = tabulate(rows, headers, "github", disable_numparse=True)
    return re.sub(r" {2,}", " ", re.sub(r"-{4,}", "---", padded))


def publish_table(name: str, content: str) -> None:
    """Print `content`, and write it between `<!-- name -->` and `<!-- end -->` in each page."""
    print(f"\n{name}\n{content}", flush=True)
    block = re.compile(rf"(<!-- {name} -->\n).*?(<!-- end -->)", re.DOTALL)
    for page in (ROOT / "README.md", *(ROOT / "docs").glob("*.md")):
        page.write_text(
            block.sub(lambda match: f"{match[1]}{content}\n{match[2]}", page.read_text())
        )
