"""The cores and memory that this process may use, within a container's or a job's limits."""

import math
import os
from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from pathlib import Path

_CGROUP_MEMBERSHIP_FILE, _CGROUP_ROOT = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")


def _iter_cgroup_directories(controller: str) -> Iterator[Path]:
    """Yield the directories of this process's cgroup and its ancestors, whose limits all apply."""
    if not _CGROUP_MEMBERSHIP_FILE.exists():
        return
    for line in _CGROUP_MEMBERSHIP_FILE.read_text().splitlines():
        _, controllers, cgroup_path = line.split(":", 2)
        if not controllers or controller in controllers.split(","):  # cgroup v2, or v1
            cgroup = Path(cgroup_path.lstrip("/"))
            yield from (_CGROUP_ROOT / controllers / path for path in (cgroup, *cgroup.parents))


def _read_limits(directory: Path, *file_names: str) -> list[int]:
    """Return the integers in these files, or [] if one is missing or means "unlimited"."""
    with suppress(OSError, ValueError):
        texts = ((directory / name).read_text() for name in file_names)
        limits = [int(field) for text in texts for field in text.split()]
        return limits if min(limits) > 0 else []
    return []


@cache
def _get_cpu_quota() -> float:
    quotas = (
        _read_limits(directory, "cpu.max")
        or _read_limits(directory, "cpu.cfs_quota_us", "cpu.cfs_period_us")
        for directory in _iter_cgroup_directories("cpu")
    )
    return min((quota / period for quota, period in filter(None, quotas)), default=math.inf)


def get_usable_core_count() -> int:
    """Return the number of cores that the CPU affinity and the cgroup's quota allow."""
    count = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return math.ceil(min(count or 1, _get_cpu_quota()))


def get_usable_memory_bytes() -> int:
    """Return the physical memory, or the cgroup's limit if that is lower."""
    import psutil  # only the environments that run a model have it

    limits = [psutil.virtual_memory().total]
    for directory in _iter_cgroup_directories("memory"):
        limits += _read_limits(directory, "memory.max")
        limits += _read_limits(directory, "memory.limit_in_bytes")
    return min(limits)
