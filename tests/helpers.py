"""Helper functions shared by tests and benchmarks."""

import functools
import gzip
import os
import struct
import subprocess
import sys
import time
from pathlib import Path

import numpy as np

from seqmnist.config import Config
from seqmnist.storage.checkpoint import Checkpoint
from seqmnist.tasks import make_task

REPOSITORY_ROOT = Path(__file__).parent.parent
CLI_COMMAND = [sys.executable, "-m", "seqmnist"]
EXAMPLE_FILES = {
    "image": "digits.csv",
    "text": "reviews.csv",
    "tag": "tagged.conll",
    "segment": "chinese.txt",
    "frames": "motion.csv",
    "lm": "story.txt",
}
_IDX_UINT8_TYPE_CODE = 8


def make_task_options(task, data_directory):
    """Return the options of a small model for `task`, on its example file in `data_directory`."""
    data_path = data_directory / EXAMPLE_FILES[task]
    options = {"task": task, "data": str(data_path), "hidden": 12, "threads": 1}
    if task not in ("image", "frames"):
        options["embedding"] = 12
    return options


def format_cli_flags(options):
    """Convert {"batch_size": 8} to ["--batch-size", "8"]."""
    arguments = []
    for name, value in options.items():
        arguments += [f"--{name.replace('_', '-')}", str(value)]
    return arguments


def read_records(task, source, split="all", **options):
    """Return the `Records` of `split` in `source`, as `task` reads them with `options`."""
    split_loaders = make_task(Config(task=task, **options)).open_source(str(source))
    return split_loaders[split]()


def write_file(name, content):
    """Write `content`, text or bytes, to the path `name`, creating its parents. Return the path."""
    path = Path(name)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return path


@functools.cache
def load_mnist_test():
    return read_records("image", "mnist", "test")


def encode_idx(array, compress=False):
    """Return `array` as the bytes of a uint8 IDX file, gzipped if `compress` is true."""
    header = struct.pack(f">4B{array.ndim}I", 0, 0, _IDX_UINT8_TYPE_CODE, array.ndim, *array.shape)
    content = header + array.astype(np.uint8).tobytes()
    return gzip.compress(content) if compress else content


def read_weight_bytes(run_directory, name="last"):
    """Return {weight name: bytes} of the checkpoint `name`, "last" or "best"."""
    weights = Checkpoint.load(Path(run_directory) / f"{name}.safetensors").weights
    return {weight_name: weight.tobytes() for weight_name, weight in weights.items()}


def read_metrics_log(run_directory):
    """Return the rows of metrics.csv without the third column, `seconds`, which varies."""
    lines = (Path(run_directory) / "metrics.csv").read_text().splitlines()
    rows = [line.split(",") for line in lines]
    return [row[:2] + row[3:] for row in rows]


def wait_until(condition, timeout=60):
    """Poll `condition()` until it is true. Fail after `timeout` seconds."""
    deadline = time.monotonic() + timeout
    while not condition():
        assert time.monotonic() < deadline, f"the condition is still false after {timeout} s"
        time.sleep(0.005)


def run_pytest_subprocess(paths, tmp_path, **environment):
    """Run the tests in `paths` in a process of their own, and assert that they pass."""
    options = ["-q", "-p", "no:cacheprovider", f"--basetemp={tmp_path / 'pytest'}"]
    result = subprocess.run(
        [sys.executable, "-m", "pytest", *options, *paths],
        cwd=REPOSITORY_ROOT,
        env=os.environ | environment,
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stdout + result.stderr
