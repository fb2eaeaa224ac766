"""The CPU and memory limits that set a run's default thread count and its memory check."""

import pytest

from seqmnist.utils import resource_limits
from tests.helpers import write_file


@pytest.mark.parametrize(
    ("membership", "files"),
    [
        ("0::/", {"cpu.max": "100000 100000", "memory.max": "5000"}),
        ("0::/a/b", {"a/cpu.max": "50000 100000", "a/b/cpu.max": "max 1", "a/memory.max": "5000"}),
        (
            "4:memory:/job\n3:cpu,cpuacct:/docker/1f",
            {
                "cpu,cpuacct/cpu.cfs_quota_us": "100000",
                "cpu,cpuacct/cpu.cfs_period_us": "100000",
                "memory/memory.limit_in_bytes": "9223372036854771712",
                "memory/job/memory.limit_in_bytes": "5000",
            },
        ),
    ],
)
def test_cgroup_limits_are_detected(membership, files, monkeypatch, tmp_path):
    membership_path = write_file("membership", membership)
    monkeypatch.setattr(resource_limits, "CGROUP_ROOT", tmp_path / "cgroup")
    monkeypatch.setattr(resource_limits, "CGROUP_MEMBERSHIP_FILE", membership_path)
    monkeypatch.setattr(resource_limits.os, "sched_getaffinity", lambda _: range(64), raising=False)
    assert resource_limits.count_usable_cpus() == 64
    assert resource_limits.get_memory_limits() == []

    for name, content in files.items():
        write_file(f"cgroup/{name}", content)
    assert resource_limits.count_usable_cpus() == 1
    assert min(resource_limits.get_memory_limits()) == 5000
