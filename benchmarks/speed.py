"""Speed compared with other libraries (peers). Needs PyTorch, JAX and an idle machine.

python -m benchmarks.speed [PART]... [--avx2] [--peer NAME]... [--shape TxLxHxB]...
python -m benchmarks.speed steps --avx2 --peer PyTorch --shape 28x2x256x32
"""

import argparse
import contextlib
import functools
import os
import platform
import re
import shutil
import statistics
import sys
import tempfile
from pathlib import Path

import numpy as np
import psutil
from PIL import Image

from benchmarks.baseline_cells import CELLS
from benchmarks.baselines import (
    EVALUATION_IMAGE_COUNT,
    measure_evaluation_seconds,
    measure_mean_step_seconds,
    measure_step_seconds,
)
from benchmarks.common import (
    SEQMNIST_COMMAND,
    THREAD_COUNT,
    Shape,
    format_mean_and_std,
    get_corpora_directory,
    make_isolated_process,
    measure_median_seconds,
    print_header,
    print_row,
    run_command,
    time_call,
)

DEFAULT_MODEL_SHAPE = Shape(28, 2, 256, 128)
STEP_SHAPES = [
    Shape(28, 1, 32, 16), Shape(28, 1, 64, 64), Shape(28, 2, 100, 32), Shape(28, 3, 150, 256),
    Shape(28, 2, 256, 32), DEFAULT_MODEL_SHAPE, Shape(28, 3, 512, 16), Shape(784, 1, 32, 128),
    Shape(784, 2, 50, 32), Shape(784, 1, 128, 64), Shape(784, 1, 200, 16), Shape(784, 2, 256, 32),
]  # fmt: skip
CELL_SHAPES = [Shape(28, 1, 64, 64), Shape(28, 2, 256, 32), Shape(784, 1, 128, 64)]
EVALUATION_SHAPES = [
    Shape(28, 1, 64, 1), Shape(28, 2, 256, 1), Shape(784, 1, 50, 1), Shape(784, 1, 128, 1),
]  # fmt: skip
THREAD_SHAPES = [Shape(28, 1, 64, 64), DEFAULT_MODEL_SHAPE, Shape(784, 1, 128, 64)]
THREAD_LOADS = {  # name: (busy cores, concurrent runs)
    "none": (0, 1),
    "one core busy": (1, 1),
    "two runs at once": (0, 2),
    "none again": (0, 1),
}
THREAD_ADAPTATION_SECONDS = 3.5  # not timed; longer than the pool's longest backoff
THREAD_TURN_COUNT = 5
THREAD_TURN_SECONDS = 0.5

BFLOAT16_PEERS = ["PyTorch, bfloat16", "JAX, bfloat16"]
PEERS_BY_PART = {
    "steps": ["PyTorch", "JAX", "Keras", "Keras, XLA", "TF1", *BFLOAT16_PEERS],
    "cells": ["PyTorch", "JAX", "Keras, XLA", "Keras on JAX"],
    "evaluation": ["PyTorch", "JAX", "Keras, XLA", "TF1", "onnxruntime"],
}
SHAPES_BY_PART = {
    "steps": STEP_SHAPES,
    "cells": CELL_SHAPES,
    "evaluation": EVALUATION_SHAPES,
    "threads": THREAD_SHAPES,
}

TASKS = [  # task, path under SEQMNIST_CORPORA, epochs to time
    ("text", "text/trec", 1), ("text", "text/thucnews", 0.5), ("tag", "tag", 1),
    ("segment", "segment", 1), ("frames", "frames/ocr", 1), ("lm", "lm", 0.15),
]  # fmt: skip

# Libraries read these on import, so they take effect only in child processes.
AVX2_ENVIRONMENT = {
    "SEQMNIST_CPU_FEATURES": "+avx,+avx2,+fma",
    "ATEN_CPU_CAPABILITY": "avx2",
    "ONEDNN_MAX_CPU_ISA": "AVX2",
    "MKL_ENABLE_INSTRUCTIONS": "AVX2",
    "XLA_FLAGS": "--xla_cpu_max_isa=AVX2",
}


def format_milliseconds(seconds):
    if seconds < 0.01:
        return f"{1000 * seconds:.2f}"
    return f"{1000 * seconds:.1f}" if seconds < 0.1 else f"{1000 * seconds:.0f}"


def time_implementations(measure, shapes, variants, peer_groups):
    """Yield each shape with the seconds that `measure` reports for each implementation.

    All implementations are measured once. seqmnist's `variants` and the fastest peer of each of
    `peer_groups` are then measured twice more, and report the median.
    """
    names = [*variants, *(name for group in peer_groups for name in group)]
    with contextlib.ExitStack() as stack:
        processes = {name: stack.enter_context(make_isolated_process()) for name in names}

        def measure_once(name, shape):
            return processes[name].submit(measure, name, shape, THREAD_COUNT).result()

        for shape in shapes:
            samples = {name: [measure_once(name, shape)] for name in names}
            fastest_peers = [min(group, key=samples.get) for group in peer_groups if group]
            for name in sorted([*variants, *fastest_peers]) * 2:
                samples[name].append(measure_once(name, shape))
            yield shape, {name: statistics.median(samples[name]) for name in names}


def compute_speedup(seconds, variant, peers):
    """Return the time of the fastest of `peers` divided by the time of `variant`."""
    return min(seconds[name] for name in peers) / seconds[variant]


def print_speedup_summary(label, speedups):
    mean = statistics.geometric_mean(speedups)
    print(f"{label}: geometric mean {mean:.2f}, minimum {min(speedups):.2f}")


def count_matmul_flops(shape):
    """Count a training step's three matmuls per weight, except the unused input gradient."""
    cell = CELLS[shape.cell]
    input_rows = 3 * shape.hidden * (shape.layers - 1) + 2 * shape.input_size
    input_multiply_adds = cell.gate_count * shape.hidden * input_rows
    recurrent_multiply_adds = 3 * shape.layers * sum(cell.matrix_gate_counts) * shape.hidden**2
    return 2 * shape.steps * shape.batch * (input_multiply_adds + recurrent_multiply_adds)


def measure_peak_flops():
    from benchmarks import peak

    with make_isolated_process() as process:
        return process.submit(peak.measure_peak_flops, THREAD_COUNT).result()


def format_peak_fraction(shape, step_seconds):
    """Return a float32 step's matmul FLOP/s as a percentage of the peak, measured now."""
    return f"{count_matmul_flops(shape) / step_seconds / measure_peak_flops():.0%}"


def benchmark_steps(shapes, peers):
    """Time an LSTM's training step."""
    variants = ["ours", "ours, default"]
    float32_peers = [name for name in peers if name not in BFLOAT16_PEERS]
    bfloat16_peers = [name for name in peers if name in BFLOAT16_PEERS]
    comparisons = {}
    if float32_peers:
        comparisons["float32"] = ("ours", float32_peers)
        comparisons["default / float32"] = ("ours, default", float32_peers)
    comparisons["default / any"] = ("ours, default", peers)
    print_header(
        "ms a step", *variants, *float32_peers, *bfloat16_peers, *comparisons, "of the peak"
    )
    speedups = {label: [] for label in comparisons}
    peer_groups = [float32_peers, bfloat16_peers]
    for shape, seconds in time_implementations(measure_step_seconds, shapes, variants, peer_groups):
        for label, (variant, compared_peers) in comparisons.items():
            speedups[label].append(compute_speedup(seconds, variant, compared_peers))
        print_row(
            shape,
            *map(format_milliseconds, seconds.values()),
            *(f"{values[-1]:.2f}" for values in speedups.values()),
            format_peak_fraction(shape, seconds["ours"]),
        )
    for label, values in speedups.items():
        print_speedup_summary(label, values)


def benchmark_cells(shapes, peers):
    """Time a float32 training step of each cell in `CELLS`."""
    shapes = [shape._replace(cell=cell) for cell in CELLS for shape in shapes]
    print_header("cell", "ms a step", "ours", *peers, "speedup", "of the peak")
    speedups = []
    for shape, seconds in time_implementations(measure_step_seconds, shapes, ["ours"], [peers]):
        speedups.append(compute_speedup(seconds, "ours", peers))
        print_row(
            shape.cell,
            shape,
            *map(format_milliseconds, seconds.values()),
            f"{speedups[-1]:.2f}",
            format_peak_fraction(shape, seconds["ours"]),
        )
    print_speedup_summary("float32", speedups)


def benchmark_evaluation(shapes, peers):
    """Time inference. Each library uses its own batch size.

    The limit is the speedup of a program that only did the matmuls, at the measured float32 peak.
    """
    variants = ["ours", "ours, every row"]
    title = f"ms for {EVALUATION_IMAGE_COUNT:,} images"
    speedups = {"speedup": [], "speedup, every row": [], "limit": []}
    print_header(title, *variants, *peers, *speedups)
    results = time_implementations(measure_evaluation_seconds, shapes, variants, [peers])
    for shape, seconds in results:
        input_rows = shape.input_size + (2 * shape.layers - 1) * shape.hidden
        flops = 2 * EVALUATION_IMAGE_COUNT * shape.steps * input_rows * 4 * shape.hidden
        with_limit = seconds | {"limit": flops / measure_peak_flops()}
        for values, variant in zip(speedups.values(), [*variants, "limit"], strict=True):
            values.append(compute_speedup(with_limit, variant, peers))
        print_row(
            f"{shape.steps} x {shape.layers} x {shape.hidden}",
            *map(format_milliseconds, seconds.values()),
            *(f"{values[-1]:.2f}" for values in speedups.values()),
        )
    for label, values in speedups.items():
        print_speedup_summary(label, values)


@contextlib.contextmanager
def occupy_cpus(cpus):
    """Pin a busy-looping process to each of `cpus` for the duration of the context."""
    processes = [psutil.Popen([sys.executable, "-c", "while True: pass"]) for _ in cpus]
    try:
        for process, cpu in zip(processes, cpus, strict=True):
            process.cpu_affinity([cpu])
        yield
    finally:
        for process in processes:
            process.kill()


def benchmark_threads(shapes):
    """Compare the default thread count with 1 thread, under each load of `THREAD_LOADS`.

    The two take turns. Each load continues from the state in which the previous one left the pool.
    """
    print_header("ms a step", "load", "1 thread", "default", "default / 1 thread")
    cpus = sorted(os.sched_getaffinity(0))
    with contextlib.ExitStack() as stack:
        processes = {
            thread_count: [stack.enter_context(make_isolated_process()) for _ in range(2)]
            for thread_count in (1, 0)
        }

        def measure(shape, thread_count, run_count, duration):
            futures = [
                process.submit(measure_mean_step_seconds, shape, thread_count, duration)
                for process in processes[thread_count][:run_count]
            ]
            return statistics.fmean(future.result() for future in futures)

        for shape in shapes:
            for thread_count in processes:
                measure(shape, thread_count, run_count=2, duration=0)  # builds the models
            for name, (busy_count, run_count) in THREAD_LOADS.items():
                with occupy_cpus(cpus[:busy_count]):
                    measure(shape, 0, run_count, THREAD_ADAPTATION_SECONDS)
                    turns = [
                        [
                            measure(shape, count, run_count, THREAD_TURN_SECONDS)
                            for count in processes
                        ]
                        for _ in range(THREAD_TURN_COUNT)
                    ]
                serial, default = np.mean(turns, axis=0)
                milliseconds = map(format_milliseconds, (serial, default))
                print_row(shape, name, *milliseconds, f"{default / serial:.2f}")


def train_with_seqmnist(options, precision):
    from seqmnist.config.presets import collect_settings
    from seqmnist.training.loop import TrainingLoop
    from seqmnist.training.plan import make_plan

    loop = TrainingLoop(make_plan(collect_settings(options | {"precision": precision})))
    for _ in range(loop.total_steps):
        loop.run_step()


def train_with_pytorch(options, sparse):
    from benchmarks.torch_tasks import train_model
    from seqmnist.config.presets import collect_settings
    from seqmnist.training.plan import make_plan

    plan = make_plan(collect_settings(options))
    train_model(plan, sparse=sparse and bool(plan.preprocessor.vocabularies))


def measure_training_seconds(train, options, variant):
    """Time reading, batching, model building and training. A warm-up run absorbs the imports."""
    train({"steps": 2, "hidden": 8}, variant)
    return time_call(train, options, variant)


def benchmark_tasks():
    """Report medians of 3 runs. PyTorch uses the faster of dense and sparse embedding updates."""
    corpora = get_corpora_directory()
    if not corpora:
        print("\ntasks: set SEQMNIST_CORPORA to the directory of public datasets")
        return
    print_header(
        "seconds", "epochs", "ours", "ours, default", "PyTorch", "speedup", "speedup by default"
    )
    with make_isolated_process() as our_process, make_isolated_process() as torch_process:

        def measure_ours(options, precision):
            arguments = (train_with_seqmnist, options, precision)
            return our_process.submit(measure_training_seconds, *arguments).result()

        def measure_pytorch(options, sparse):
            arguments = (train_with_pytorch, options, sparse)
            return torch_process.submit(measure_training_seconds, *arguments).result()

        for task, data_path, epochs in TASKS:
            options = {"task": task, "data": corpora / data_path, "epochs": epochs}
            sparse_modes = [False] if task in ("lm", "frames") else [False, True]
            seconds_by_mode = {sparse: measure_pytorch(options, sparse) for sparse in sparse_modes}
            sparse = min(seconds_by_mode, key=seconds_by_mode.get)
            repeats = [
                [
                    measure_ours(options, "float32"),
                    measure_ours(options, "auto"),
                    measure_pytorch(options, sparse) if index else seconds_by_mode[sparse],
                ]
                for index in range(3)
            ]
            float32, default, pytorch = np.median(repeats, axis=0)
            values = (float32, default, pytorch, pytorch / float32, pytorch / default)
            print_row(data_path, epochs, *(f"{value:.2f}" for value in values))


def measure_text_step(data_path):
    """Return the vocabulary size, and the seconds of one training step."""
    from seqmnist.config.presets import collect_settings
    from seqmnist.training.loop import TrainingLoop
    from seqmnist.training.plan import make_plan

    options = {"task": "text", "data": data_path, "ngrams": False, "spelling": False}
    loop = TrainingLoop(make_plan(collect_settings(options)))
    return len(loop.plan.preprocessor.vocabularies["token"]), measure_median_seconds(loop.run_step)


def benchmark_vocabulary():
    """Words are sampled uniformly, which is the worst case for sparse embedding updates."""
    print_header("words in the vocabulary", "ms a step, on 32 texts of 30 words")
    with tempfile.TemporaryDirectory() as directory, make_isolated_process() as process:
        for size in (500, 50_000):
            texts = np.random.default_rng(0).integers(size, size=(20_000, 30))
            lines = [
                f"{index % 2},{' '.join(f'w{word}' for word in text)}\n"
                for index, text in enumerate(texts)
            ]
            data_path = Path(directory, f"{size}.csv")
            data_path.write_text("label,text\n" + "".join(lines))
            word_count, seconds = process.submit(measure_text_step, data_path).result()
            print_row(f"{word_count:,}", f"{1000 * seconds:.2f}")


def benchmark_startup():
    """Report medians of 5 runs. `{}` in a command is the run's index, to force a cache miss."""
    print_header("command", "seconds", "peak MB")
    with tempfile.TemporaryDirectory() as directory:
        pixels = np.zeros((56, 56), np.uint8)
        pixels[10:46, 25:31] = 255
        Image.fromarray(pixels).save(Path(directory, "one.png"))
        shutil.copy(Path(__file__).parent.parent / "examples/own_cell.py", directory)
        run_command([*SEQMNIST_COMMAND, "train", "--steps", 200], directory)
        one_step = [*SEQMNIST_COMMAND, "train", "--steps", 1, "--runs-dir", "others"]
        custom_cell = ["--cell", "own_cell:LeakyGated", "--cell-option", "leak=0.5"]
        commands = {
            "import tensorflow": [sys.executable, "-c", "import tensorflow"],
            "--help": [*SEQMNIST_COMMAND, "--help"],
            "predict, one image": [*SEQMNIST_COMMAND, "predict", "one.png"],
            "eval, 10,000 images": [*SEQMNIST_COMMAND, "eval"],
            "train, 1 step, scoring 15,000 images": one_step,
            "the same, on an empty cache": ["env", "SEQMNIST_CACHE=cache{}", *one_step],
            "the same, with an uncached cell": [*one_step, *custom_cell, "--hidden", "25{}"],
        }
        for name, command in commands.items():
            results = [
                run_command([str(argument).format(index) for argument in command], directory)
                for index in range(5)
            ]
            seconds = statistics.median(result.seconds for result in results)
            megabytes = statistics.median(result.megabytes for result in results)
            print_row(name, f"{seconds:.2f}", f"{megabytes:.0f}")


def benchmark_quick_preset():
    """Time complete programs that train an MNIST classifier."""
    print_header("whole command", "seeds", "test accuracy, %", "seconds")
    baseline = [sys.executable, "-m", "benchmarks.baseline_scripts"]
    with tempfile.TemporaryDirectory() as directory:
        quick = [*SEQMNIST_COMMAND, "train", "--preset", "quick", "--json", "--runs-dir", directory]
        for name, command, seed_count in (
            ("seqmnist train --preset quick", [*quick, "--seed"], 5),
            ("PyTorch with the same recipe", [*baseline, "pytorch"], 2),
            ("the classic script, 2,000 steps", [*baseline, "classic"], 1),
        ):
            results = [run_command([*command, 100 + index]) for index in range(seed_count)]
            accuracies = [100 * result.json["test"]["accuracy"] for result in results]
            seconds = statistics.fmean(result.seconds for result in results)
            print_row(name, seed_count, format_mean_and_std(accuracies), f"{seconds:.1f}")


def benchmark_sweep():
    """Time one sweep of 20 runs, and the same runs as separate commands."""
    model = ["--layers", 1, "--steps", 100]
    sweep = [*SEQMNIST_COMMAND, "sweep", *model, "--grid", "hidden=16,24,32,48", "--seeds", 5]
    train = [*SEQMNIST_COMMAND, "train", *model]
    with tempfile.TemporaryDirectory() as directory:
        sweep_seconds = run_command(sweep, directory).seconds
        separate_seconds = sum(
            run_command([*train, "--hidden", hidden, "--seed", seed], directory).seconds
            for hidden in (16, 24, 32, 48)
            for seed in range(5)
        )
    print(f"\n20 trials: sweep {sweep_seconds:.1f} s, 20 commands {separate_seconds:.1f} s")


PARTS = {
    "steps": benchmark_steps,
    "cells": benchmark_cells,
    "evaluation": benchmark_evaluation,
    "threads": benchmark_threads,
    "tasks": benchmark_tasks,
    "vocabulary": benchmark_vocabulary,
    "startup": benchmark_startup,
    "quick": benchmark_quick_preset,
    "sweep": benchmark_sweep,
}


def parse_shape(text):
    if not re.fullmatch(r"(28|784)(x[1-9]\d*){3}", text):
        raise argparse.ArgumentTypeError(
            f"expected steps (28 or 784), layers, hidden and batch, as in 28x2x256x32; got {text!r}"
        )
    return Shape(*map(int, text.split("x")))


def main():
    parser = argparse.ArgumentParser(
        "python -m benchmarks.speed",
        description=__doc__,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("parts", nargs="*", choices=PARTS, help="default: all")
    parser.add_argument("--avx2", action="store_true", help="limit all libraries to AVX2")
    parser.add_argument(
        "--peer",
        action="append",
        metavar="NAME",
        help=f"a column heading of the parts {', '.join(PEERS_BY_PART)}; default: all",
    )
    parser.add_argument(
        "--shape",
        action="append",
        type=parse_shape,
        metavar="TxLxHxB",
        help=f"steps, layers, hidden and batch, for the parts {', '.join(SHAPES_BY_PART)}",
    )
    arguments = parser.parse_args()
    if arguments.avx2:
        if platform.machine().lower() not in ("x86_64", "amd64"):
            parser.error(f"--avx2 needs an x86-64 CPU, not {platform.machine()}")
        os.environ.update(AVX2_ENVIRONMENT)

    benchmarks = []
    for part in arguments.parts or PARTS:
        options = {}
        if part in SHAPES_BY_PART:
            options["shapes"] = arguments.shape or SHAPES_BY_PART[part]
        if part in PEERS_BY_PART:
            available = PEERS_BY_PART[part]
            requested = arguments.peer or available
            if unknown := [name for name in requested if name not in available]:
                parser.error(f"{part} has no peer {unknown[0]!r}; choose from {available}")
            options["peers"] = [name for name in available if name in requested]
        benchmarks.append(functools.partial(PARTS[part], **options))
    for benchmark in benchmarks:
        benchmark()


if __name__ == "__main__":
    main()
