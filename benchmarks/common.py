"""Timing, subprocess and table utilities that the benchmarks share."""

import contextlib
import ctypes
import json
import multiprocessing
import os
import platform
import statistics
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import NamedTuple

import psutil

from seqmnist.utils.resource_limits import count_usable_cpus

THREAD_COUNT = count_usable_cpus()
SEQMNIST_COMMAND = [sys.executable, "-m", "seqmnist"]

# Parameters of glibc's mallopt.
_M_TRIM_THRESHOLD = -1
_M_MMAP_MAX = -4
_M_ARENA_MAX = -8


class Shape(NamedTuple):
    """The dimensions of an MNIST classifier. `steps` is 28 for rows, or 784 for pixels."""

    steps: int
    layers: int
    hidden: int
    batch: int
    cell: str = "lstm"

    @property
    def input_size(self):
        return 784 // self.steps

    def __str__(self):
        return f"{self.steps} x {self.layers} x {self.hidden}, {self.batch}"


class CommandResult(NamedTuple):
    seconds: float
    megabytes: float  # peak resident memory
    stdout: str

    @property
    def json(self):
        return json.loads(self.stdout)


class Recipe(NamedTuple):
    flags: str  # of `seqmnist train`
    data_path: str | None  # relative to SEQMNIST_CORPORA; None for built-in data
    seed_count: int


def get_corpora_directory():
    """Return the directory of public datasets, or None if SEQMNIST_CORPORA is not set."""
    directory = os.environ.get("SEQMNIST_CORPORA")
    return Path(directory) if directory else None


def measure_median_seconds(function, min_total_seconds=1.0):
    """Time `function` for at least 3 calls and `min_total_seconds`, after 2 warm-up calls."""
    for _ in range(2):
        function()
    durations = []
    while len(durations) < 3 or sum(durations) < min_total_seconds:
        durations.append(time_call(function))
    return statistics.median(durations)


def time_call(function, *args, **kwargs):
    """Return the wall-clock seconds of one call."""
    start_time = time.perf_counter()
    function(*args, **kwargs)
    return time.perf_counter() - start_time


def disable_malloc_trim(one_arena=False):
    """Make glibc keep freed memory, since remapping large blocks can double a peer's step time.

    seqmnist's own setting keeps blocks of up to 256 MB, which is too little for PyTorch at 784
    steps. A library that allocates in its own threads, as JAX does, also needs `one_arena`.
    """
    if platform.libc_ver()[0] != "glibc":
        return
    mallopt = ctypes.CDLL(None).mallopt
    mallopt(_M_TRIM_THRESHOLD, -1)
    mallopt(_M_MMAP_MAX, 0)
    if one_arena:
        mallopt(_M_ARENA_MAX, 1)


def make_isolated_process():
    """Return a pool of one new process, to isolate a library's threads and allocator.

    The parent must build no model, or the peers would inherit seqmnist's TensorFlow settings.
    """
    return ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), disable_malloc_trim)


@contextlib.contextmanager
def enter_temporary_directory():
    with tempfile.TemporaryDirectory() as directory, contextlib.chdir(directory):
        yield


def run_command(command, cwd=None):
    """Run `command` and return a CommandResult. Raises RuntimeError on a nonzero exit code."""
    with tempfile.TemporaryFile("w+") as stdout, tempfile.TemporaryFile("w+") as stderr:
        start_time = time.perf_counter()
        process = psutil.Popen(list(map(str, command)), stdout=stdout, stderr=stderr, cwd=cwd)
        peak_bytes = 0
        while True:
            try:
                process.wait(0.01)
                break
            except psutil.TimeoutExpired, subprocess.TimeoutExpired:
                peak_bytes = max(peak_bytes, _read_peak_resident_bytes(process))
        seconds = time.perf_counter() - start_time
        stdout.seek(0)
        stderr.seek(0)
        if process.returncode:
            raise RuntimeError(f"{command} exited with {process.returncode}:\n{stderr.read()}")
        return CommandResult(seconds, peak_bytes / 1e6, stdout.read())


def _read_peak_resident_bytes(process):
    """Return Linux's high-water mark or, on other systems, the current resident size."""
    status_path = Path(f"/proc/{process.pid}/status")
    lines = status_path.read_text().splitlines() if status_path.exists() else []
    high_water_marks = [1024 * int(line.split()[1]) for line in lines if "VmHWM" in line]
    return max([*high_water_marks, process.memory_info().rss])


def format_mean_and_std(values, decimals=2):
    """Return `mean ± standard deviation`, or only the mean of a single value."""
    mean = f"{statistics.fmean(values):.{decimals}f}"
    return f"{mean} ± {statistics.stdev(values):.{decimals}f}" if len(values) > 1 else mean


def print_header(*names):
    """Print the header of a Markdown table."""
    print()
    print_row(*names)
    print_row(*["---"] * len(names))


def print_row(*fields):
    """Print one row of a Markdown table."""
    print("|", " | ".join(map(str, fields)), "|", flush=True)
