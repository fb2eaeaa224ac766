"""The hardware and the package versions that a run was trained with."""

import contextlib
import functools
import importlib.metadata
import platform
from pathlib import Path
from typing import Any

from seqmnist.utils.resource_limits import count_usable_cpus

_RECORDED_PACKAGES = ("seqmnist", "tensorflow", "keras", "torch", "triton", "llvmlite", "numpy")


@functools.cache
def describe_machine() -> dict[str, Any]:
    """Return the `versions` and `hardware` fields of run.json."""
    versions = {"python": platform.python_version()}
    for package in _RECORDED_PACKAGES:
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            versions[package] = importlib.metadata.version(package)
    hardware = {
        "cpu": _read_cpu_model(),
        "cpus": count_usable_cpus(),
        "platform": platform.platform(),
    }
    return {"versions": versions, "hardware": hardware}


def _read_cpu_model() -> str:
    with contextlib.suppress(OSError):
        for line in Path("/proc/cpuinfo").read_text().splitlines():
            if line.startswith("model name"):
                return line.partition(":")[2].strip()
    return platform.processor()
