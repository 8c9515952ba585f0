"""The threads, memory and time that each job requests. The estimates are generous."""

import math
from collections.abc import Sequence
from pathlib import Path

from cavcore.config.base import FrozenModel
from cavcore.config.inputs import Run, Setup
from cavcore.pipeline.budget import StudySize
from cavcore.workflow.inspection import InspectedSet

_MAX_THREAD_COUNT = 16
_SHORT_JOB_SECONDS, _SMALL_LAYER_BYTES = 1, 3e8
_DEFAULT_SHARD_EXAMPLES, _DEFAULT_SHARD_ROWS = 4000, 1_000_000
_SECONDS_PER_ROW, _SECONDS_PER_EXAMPLE = 1e-4, 0.3
_SECONDS_PER_PRODUCT, _SECONDS_PER_VALUE, _SECONDS_PER_FITTED_ROW = 2e-11, 1e-8, 5e-6
# Bytes of memory for each byte of a file: a table is held as Python strings while it is read.
_MEMORY_FACTORS = {".gz": 150, ".csv": 20, ".tsv": 20, ".txt": 10, ".parquet": 50, ".npz": 4}
_MEMORY_FACTORS |= {".jsonl": 10, ".ndjson": 10, ".xlsx": 100}


class ResourceEstimate(FrozenModel):
    """What a job needs at its first attempt. Memory and time double with each further one."""

    core_seconds: float
    megabytes: float
    core_fraction: float = 1.0  # of one machine, where several such jobs can run at once

    @property
    def cluster_threads(self) -> int:
        """Enough to finish in about a minute."""
        return max(1, min(_MAX_THREAD_COUNT, math.ceil(self.core_seconds / 60)))

    def get_local_threads(self, core_count: int) -> int:
        """Return the threads on one machine. Start-up is serial, so a short job gets one."""
        is_short = self.core_seconds <= _SHORT_JOB_SECONDS
        return 1 if is_short else max(1, round(core_count * self.core_fraction))

    def get_minutes(self, threads: int, attempt: int) -> int:
        """Return the time limit."""
        return math.ceil((10 + 3 * self.core_seconds / 60 / threads) * 2 ** (attempt - 1))

    def get_megabytes(self, attempt: int, extra_megabytes: float = 0) -> int:
        """Return the memory limit."""
        return math.ceil((self.megabytes + extra_megabytes) * 2 ** (attempt - 1))


DOWNLOAD_RESOURCES = ResourceEstimate(core_seconds=1000, megabytes=500)
PAGE_RESOURCES = ResourceEstimate(core_seconds=10, megabytes=1000)


def compute_job_fraction(inspected: InspectedSet, example_count: int, run: Run) -> float:
    """Return how many extraction jobs `example_count` examples of a set fill."""
    default = _DEFAULT_SHARD_ROWS if inspected.is_table else _DEFAULT_SHARD_EXAMPLES
    return example_count / (run.shard_examples or default)


def estimate_forward_seconds(inspected: InspectedSet, example_count: int) -> float:
    """Return the core seconds that the model takes on `example_count` examples of a set."""
    return example_count * (_SECONDS_PER_ROW if inspected.is_table else _SECONDS_PER_EXAMPLE)


def estimate_model_job(
    setup: Setup, core_seconds: float, extra_bytes: float = 0
) -> ResourceEstimate:
    """Estimate a job that opens the study's sets and loads its model."""
    sets = [*setup.sets, *filter(None, [setup.training_set])]
    files = filter(Path.is_file, {Path(named.examples.path or "") for named in sets})
    input_bytes = sum(f.stat().st_size * _MEMORY_FACTORS.get(f.suffix.lower(), 0) for f in files)
    megabytes = 3800 + (input_bytes + extra_bytes) / 1e6
    return ResourceEstimate(core_seconds=core_seconds, megabytes=megabytes)


def estimate_training(setup: Setup) -> ResourceEstimate:
    """Estimate a training job. Texts take minutes for each hundred megabytes, rows far less."""
    table = Path(setup.model.table.path or "") if setup.model.table else Path()
    return estimate_model_job(setup, table.stat().st_size / 2e4 if table.is_file() else 3600)


def estimate_check(setups: Sequence[Setup], file_count: int) -> ResourceEstimate:
    """Estimate the check, which loads each model in turn and decodes every new image once."""
    seconds = len(setups) * (30 + file_count / 100)
    return max((estimate_model_job(setup, seconds) for setup in setups), key=lambda e: e.megabytes)


def estimate_drawing(layer_count: int) -> ResourceEstimate:
    """Estimate a job that draws the figures of `layer_count` layers."""
    return ResourceEstimate(core_seconds=30 * layer_count, megabytes=1500)


def estimate_tabulation(size: StudySize, layer_count: int) -> ResourceEstimate:
    """Estimate a job that holds the tables of one analysis."""
    return ResourceEstimate(
        core_seconds=10 + size.concept_count * size.class_count * layer_count / 500,
        megabytes=1000 + size.estimate_table_memory(layer_count) / 1e6,
    )


def estimate_reduction(size: StudySize, width: int) -> ResourceEstimate:
    """Estimate a job that reduces a layer of `width` values."""
    value_count = size.row_count * width
    product_count = size.activation_count * value_count if size.uses_gram(width) else 0
    return ResourceEstimate(
        core_seconds=product_count * _SECONDS_PER_PRODUCT + value_count * _SECONDS_PER_VALUE,
        megabytes=2000 + size.estimate_reduced_memory(width) / 1e6,
    )


def estimate_fitting(
    size: StudySize, width: int, fitted_row_count: float, job_count: int
) -> ResourceEstimate:
    """Estimate one of the `job_count` fit jobs that an analysis has at all layers."""
    memory = size.estimate_reduced_memory(width)
    return ResourceEstimate(
        core_seconds=fitted_row_count * _SECONDS_PER_FITTED_ROW,
        megabytes=1500 + memory / 1e6,
        core_fraction=1 / job_count if memory < _SMALL_LAYER_BYTES else 1,
    )
