"""Slow fault-injection checks. Each raises an AssertionError or prints its counts.

python -m benchmarks.faults [kills[=N]] [damage[=N]] [stored[=N]] [limits] [images[=N]]
"""

import functools
import math
import os
import random
import re
import resource
import shutil
import subprocess
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

import numpy as np

import seqmnist
from benchmarks.common import (
    SEQMNIST_COMMAND,
    enter_temporary_directory,
    print_header,
    print_row,
    run_command,
)
from benchmarks.limits import write_oversized_inputs
from examples import make_data
from seqmnist.storage.run import Run
from tests import helpers, render
from tests.file_corruption import SAMPLES, read_corrupted_sample
from tests.storage import checkpoint_tampering


def _prepare_configurations():
    """Write the example data. Return options for each task, kind of cell and engine."""
    data = Path("data").absolute()
    make_data.main(data)
    np.savez("few.npz", x=np.random.default_rng(0).normal(size=(40, 30, 1)), y=np.arange(40) % 2)
    configurations = {task: helpers.make_task_options(task, data) for task in helpers.EXAMPLE_FILES}
    return configurations | {
        "numbers": {"task": "frames", "data": data / "tank.csv", "target_column": "level"},
        "forecast": {"task": "forecast", "data": data / "sales.csv", "horizon": 7},
        "adding": {"data": "adding:20"},
        "copying": {"data": "copying:5"},
        "custom cell": configurations["image"] | {"cell": "examples.own_cell:LeakyGated"},
        "matrix state": configurations["image"] | {"cell": "gated-deltanet"},
        "parity": {"data": "parity:20", "cell": "mamba", "test_lengths": 40},
        "bytes": configurations["lm"] | {"tokens": "bytes", "cell": "mlstm"},
        "int16": configurations["image"] | {"precision": "int16"},
        "torch engine": configurations["image"] | {"engine": "torch"},
        "few series": {"task": "frames", "data": "few.npz"},
    }


def check_resume_after_kills(kill_count=120):
    """Kill and resume each run repeatedly. Half of the kills wait for a checkpoint write."""
    rng = random.Random(0)
    counts = Counter()
    configurations = _prepare_configurations()
    for case_count, (label, options) in enumerate(configurations.items(), 1):
        options = options | {"hidden": 12, "threads": 1, "steps": 800}
        expected = seqmnist.train(progress=False, **options)
        target_kill_count = kill_count * case_count // len(configurations)
        while counts["kills"] < target_kill_count:
            run_directory = Path(f"runs/killed{counts['runs']}")
            command = ["train", *helpers.format_cli_flags(options), "--name", run_directory.name]
            while counts["kills"] < target_kill_count and _kill_once(
                command, run_directory, rng, counts
            ):
                command = ["train", "--resume", run_directory]
                if "cell" in options and not Run(run_directory).last_path.exists():
                    command += ["--cell", options["cell"]]
            result = seqmnist.resume(run_directory, progress=False, cell=options.get("cell"))
            assert result["val"] == expected["val"], label
            assert result["test"] == expected["test"], label
            assert helpers.read_metrics_log(run_directory) == helpers.read_metrics_log(
                expected["run"]
            ), label
            for name in ("last", "best"):
                weights = helpers.read_weight_bytes(run_directory, name)
                assert weights == helpers.read_weight_bytes(expected["run"], name), label
            counts["runs"] += 1
    print(f"\n{len(configurations)} configurations: {dict(counts)}")
    print("Every run resumed to the uninterrupted run's weights, log and scores.")


def _kill_once(command, run_directory, rng, counts):
    """Start `command` and kill it after a random delay. Return False if the run finished first."""
    process = subprocess.Popen(
        [*SEQMNIST_COMMAND, *command], stdout=subprocess.DEVNULL, stderr=subprocess.PIPE
    )
    process.stderr.readline()  # the first line is printed after the run directory is created
    time.sleep(rng.uniform(0, 0.3))
    partial_path = run_directory / rng.choice(
        [".last.safetensors.partial", ".best.safetensors.partial"]
    )
    if not partial_path.exists() and rng.random() < 0.5:
        deadline = time.monotonic() + 0.5
        while not partial_path.exists() and time.monotonic() < deadline:
            time.sleep(0.0001)
    process.kill()
    stderr = process.communicate()[1].decode()
    assert process.returncode in (0, -9), stderr
    if Run(run_directory).read_info()["status"] == "done":
        return False
    counts["kills"] += 1
    write_times = [path.stat().st_mtime for path in run_directory.glob(".*.safetensors.partial")]
    counts["during a checkpoint's write"] += any(time.time() - mtime < 0.3 for mtime in write_times)
    return True


def check_corrupted_data_files(file_count=10_000):
    """Corrupt a sample of each format. It must be rejected, or keep its undamaged records."""
    counts = Counter()
    max_seconds = 0
    for name in SAMPLES:
        with enter_temporary_directory():
            for seed in range(math.ceil(file_count / len(SAMPLES))):
                start_time = time.process_time()
                counts[read_corrupted_sample(name, seed)] += 1
                max_seconds = max(max_seconds, time.process_time() - start_time)
    print(
        f"\n{counts.total():,} files, {len(SAMPLES)} formats: {dict(counts)}; "
        f"the slowest took {max_seconds:.2f} CPU seconds"
    )


def check_corrupted_runs(case_count=2000):
    """Corrupt a run's file, or change a number in a checkpoint's step and fix its checksum.

    Each operation on the result must succeed or raise InputError.
    """
    rng = random.Random(0)
    counts = Counter()
    configurations = _prepare_configurations()
    for label in ("custom cell", "matrix state"):
        _corrupt_run(
            configurations[label] | {"steps": 5, "train_size": 20}, case_count // 2, rng, counts
        )
    print(f"\n{dict(sorted(counts.items()))}")


def _corrupt_run(options, case_count, rng, counts):
    valid_path = Path(seqmnist.train(progress=False, **options)["run"])
    files = sorted(path.name for path in valid_path.glob("[!.]*"))
    digit = helpers.load_mnist_test().items[:1]
    operations = [
        lambda: seqmnist.compare("copy").render("text"),
        lambda: seqmnist.load("copy", threads=1).predict(digit),
        lambda: seqmnist.load("copy/last.safetensors"),
        lambda: seqmnist.resume("copy", progress=False).format_lines(),
    ]
    for _ in range(case_count // 2):
        file = shutil.copytree(valid_path, Path("copy"), dirs_exist_ok=True) / rng.choice(files)
        file.write_bytes(_corrupt_bytes(file.read_bytes(), rng))
        rejections = [_raises_input_error(operation) for operation in operations]
        rejected = any(rejections)
        if file.suffix == ".safetensors":
            assert rejected, f"the corrupted checkpoint {file.name} was loaded"
        counts["damaged files", "rejected" if rejected else "harmless"] += 1

        checkpoint_tampering.write_tampered_checkpoint(
            valid_path / "best.safetensors",
            functools.partial(checkpoint_tampering.replace_random_number, rng=rng),
        )
        rejected = _raises_input_error(lambda: seqmnist.load("forged", threads=1).predict(digit))
        counts["changed equations", "rejected" if rejected else "still valid"] += 1


def _corrupt_bytes(content, rng):
    """Return `content` truncated, or with one bit flipped."""
    offset = rng.randrange(len(content))
    flipped = bytes([content[offset] ^ 1 << rng.randrange(8)])
    return content[:offset] + rng.choice([b"", flipped + content[offset + 1 :]])


def _raises_input_error(operation):
    try:
        operation()
    except seqmnist.InputError:
        return True
    return False


def check_resource_limits():
    """Each case must be rejected within a 4 GB address space, before any code is compiled."""
    options = _prepare_configurations()["image"] | {"steps": 1}
    valid_path = Path(seqmnist.train(progress=False, **options)["run"], "best.safetensors")
    commands = {case: ["train", *case.split()] for case in write_oversized_inputs()}
    for index, (name, change) in enumerate(checkpoint_tampering.INVALID_GRAPH_CHANGES.items()):
        forged = checkpoint_tampering.write_tampered_checkpoint(
            valid_path, change, f"forged{index}"
        )
        commands[f"eval, of equations with {name}"] = ["eval", "--checkpoint", forged]
    print_header("case", "CPU seconds", "message")
    failed = [case for case, command in commands.items() if not _rejects_command(case, command)]
    assert not failed, f"expected exit code 2 before compiling or exhausting memory: {failed}"
    print(f"\nAll {len(commands)} were rejected.")


def _rejects_command(case, command):
    def set_resource_limits():
        resource.setrlimit(resource.RLIMIT_AS, (4 << 30, 4 << 30))
        resource.setrlimit(resource.RLIMIT_CPU, (15, 15))

    start_seconds = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])
    with tempfile.TemporaryDirectory() as cache:
        process = subprocess.run(
            [*SEQMNIST_COMMAND, *command],
            capture_output=True,
            text=True,
            env=os.environ | {"SEQMNIST_CACHE": cache},
            preexec_fn=set_resource_limits,
        )
        compiled = any(path.is_file() for path in Path(cache).rglob("*"))
    seconds = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]) - start_seconds
    message = (process.stderr.strip() or f"exit code {process.returncode}").splitlines()[-1]
    print_row(case, f"{seconds:.1f}", message[:200])
    out_of_memory = re.search(
        "(m|re)alloc of size", message
    )  # an allocation failed, so no limit was checked
    return process.returncode == 2 and not compiled and not out_of_memory


def check_rendered_images(count=500):
    """Score a `quick` model on the first `count` test digits, in each rendering style."""
    result = run_command([*SEQMNIST_COMMAND, "train", "--preset", "quick", "--json"])
    model = seqmnist.load(result.json["run"])
    digits = helpers.load_mnist_test().take(np.arange(count))
    print_header("style", f"accuracy on {count}, %")
    for style in ("as in MNIST", *render.STYLES):
        inputs = digits.items
        if style in render.STYLES:
            inputs = [
                render.render_digit(digit, style, Path(), index)
                for index, digit in enumerate(inputs)
            ]
        predicted = [prediction["label"] for prediction in model.predict(inputs)]
        print_row(style, f"{100 * np.mean(np.array(predicted) == digits.labels):.1f}")


PARTS = {
    "kills": check_resume_after_kills,
    "damage": check_corrupted_data_files,
    "stored": check_corrupted_runs,
    "limits": check_resource_limits,
    "images": check_rendered_images,
}

if __name__ == "__main__":
    os.environ["PYTHONPATH"] = str(helpers.REPOSITORY_ROOT)  # for examples.own_cell
    for name, *count in (argument.split("=") for argument in sys.argv[1:] or PARTS):
        with enter_temporary_directory():
            PARTS[name](*map(int, count))
