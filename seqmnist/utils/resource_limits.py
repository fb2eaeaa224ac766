"""The CPU and memory limits of this process, from its affinity mask and its cgroups."""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path, PurePosixPath

CGROUP_ROOT = Path("/sys/fs/cgroup")
CGROUP_MEMBERSHIP_FILE = Path("/proc/self/cgroup")


def count_usable_cpus() -> int:
    """Return the number of CPUs that the affinity mask and the cgroup quotas allow."""
    cpu_count = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    limits = [cpu_count or 1]
    for cgroup in _iterate_cgroup_directories("cpu"):
        match _read_cpu_quota(cgroup):
            case [quota, period] if quota > 0 and period > 0:
                limits.append(max(1, round(quota / period)))
    return min(limits)


def get_memory_limits() -> list[int]:
    """Return the memory limit, in bytes, of each enclosing cgroup that has one."""
    return [
        limit
        for cgroup in _iterate_cgroup_directories("memory")
        for file_name in ("memory.max", "memory.limit_in_bytes")
        for limit in _read_integers(cgroup / file_name)
    ]


def _read_cpu_quota(cgroup: Path) -> list[int]:
    """Return [quota, period] in microseconds, from the cgroup v2 file or else the v1 files."""
    if quota_and_period := _read_integers(cgroup / "cpu.max"):
        return quota_and_period
    quota = _read_integers(cgroup / "cpu.cfs_quota_us")
    period = _read_integers(cgroup / "cpu.cfs_period_us")
    return quota + period


def _iterate_cgroup_directories(controller: str) -> Iterator[Path]:
    """Yield the directories of this process's cgroup and its ancestors, for cgroup v1 and v2."""
    yield CGROUP_ROOT
    with contextlib.suppress(OSError, ValueError):
        for line in CGROUP_MEMBERSHIP_FILE.read_text().splitlines():
            _, controllers, path = line.split(":", 2)
            if controllers and controller not in controllers.split(","):
                continue
            cgroup = PurePosixPath(path.lstrip("/"))
            mount_names = {controllers, controller} if controllers else {""}  # v2 has one mount
            for mount_name in mount_names:
                for ancestor in (cgroup, *cgroup.parents):
                    yield CGROUP_ROOT / mount_name / ancestor


def _read_integers(path: Path) -> list[int]:
    """Return the integers in a file, or [] if it is missing or contains "max"."""
    try:
        return list(map(int, path.read_text().split()))
    except OSError, ValueError:
        return []
