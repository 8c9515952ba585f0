"""The core count and the memory within a cgroup's limits."""

import os

import psutil
import pytest

from cavcore.utils import system

MEMORY_LIMIT = 1_000_000


@pytest.mark.parametrize(
    ("membership", "files", "is_limited"),
    [
        ("0::/", {"memory.max": MEMORY_LIMIT, "cpu.max": "50000 100000"}, True),
        (
            "0::/job/step",
            {
                "job/memory.max": MEMORY_LIMIT,
                "job/step/memory.max": "max",
                "job/cpu.max": "100 100",
            },
            True,
        ),
        (
            "5:memory:/job\n3:cpu,cpuacct:/docker/not_mounted",
            {
                "memory/job/memory.limit_in_bytes": MEMORY_LIMIT,
                "memory/memory.limit_in_bytes": 9223372036854771712,
                "cpu,cpuacct/cpu.cfs_quota_us": 100000,
                "cpu,cpuacct/cpu.cfs_period_us": 100000,
            },
            True,
        ),
        ("0::/", {"memory.max": "max", "cpu.max": "max 100000"}, False),
    ],
    ids=["v2", "v2 parent", "v1", "unlimited"],
)
def test_cgroup_limits_apply(tmp_path, monkeypatch, membership, files, is_limited):
    for name, content in (files | {"membership": membership}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{content}\n")
    monkeypatch.setattr(system, "_CGROUP_MEMBERSHIP_FILE", tmp_path / "membership")
    monkeypatch.setattr(system, "_CGROUP_ROOT", tmp_path)
    monkeypatch.setattr(system, "_get_cpu_quota", system._get_cpu_quota.__wrapped__)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(64))
    expected = (1, MEMORY_LIMIT) if is_limited else (64, psutil.virtual_memory().total)
    assert (system.get_usable_core_count(), system.get_usable_memory_bytes()) == expected
