"""Times every command and Python function on a typical input, and on one ten times as large.

    python -m benchmarks.scale [TASK | others]... [--cell=CELL]

Training is 20 steps of a small model, so that costs that grow with the data dominate. Commands
are timed from start to exit. The functions are called in sequence in one new process.
"""

import argparse
import contextlib
import dataclasses
import shutil
from pathlib import Path

import numpy as np

import seqmnist
from benchmarks.common import (
    SEQMNIST_COMMAND,
    enter_temporary_directory,
    get_corpora_directory,
    make_isolated_process,
    print_header,
    print_row,
    run_command,
    time_call,
)
from benchmarks.synthetic_data import DATASET_WRITERS
from seqmnist.storage.run import Run
from tests.helpers import REPOSITORY_ROOT, format_cli_flags

MODEL_OPTIONS = {"hidden": 32, "steps": 20}


def run_seqmnist(*arguments):
    return run_command([*SEQMNIST_COMMAND, *arguments])


def time_task_functions(dataset, options):
    """Return each function's formatted seconds, then the time of a stream's step if it has one."""
    durations = [time_call(seqmnist.train, progress=False, **options), time_call(seqmnist.load)]
    model = seqmnist.load()
    durations += [
        time_call(model.evaluate),
        time_call(model.predict, [dataset.prediction_path]),
        time_call(model.encode, [dataset.prediction_path]),
        time_call(model.probe),
    ]
    fields = [f"{seconds:.2f}" for seconds in durations]
    if model.config.bidirectional or dataset.stream_input is None:
        return [*fields, ""]
    stream = model.stream()
    seconds = time_call(lambda: [stream.step(dataset.stream_input) for _ in range(1000)])
    return [*fields, f"{1e3 * seconds:.0f} µs"]


def time_task(name, scale, cell):
    """Return a table row for the commands, and one for the functions."""
    dataset = DATASET_WRITERS[name](scale)
    options = dataset.train_options | MODEL_OPTIONS | {"cell": cell}
    results = [
        run_seqmnist("train", *format_cli_flags(options)),
        run_seqmnist("eval"),
        run_seqmnist("predict", dataset.prediction_path),
        run_seqmnist("inspect", "--checkpoint"),
        run_seqmnist("probe", "--html", "probe.html"),
        run_seqmnist("export", "--output", "model.onnx"),
    ]
    with make_isolated_process() as process:
        function_fields = process.submit(time_task_functions, dataset, options).result()
    command_fields = [f"{result.seconds:.1f}" for result in results]
    command_fields.append(f"{max(result.megabytes for result in results):,.0f}")
    labels = [name, dataset.description]
    return labels + command_fields, labels + function_fields


def replicate_run(count):
    """Copy the run `one/a` into `many/` `count` times, as groups of five seeds."""
    source_run = Run(Path("one/a"))
    config = source_run.read_config()
    info = source_run.read_info()
    for index in range(count):
        replica_config = dataclasses.replace(config, seed=index % 5, clip=float(index // 5))
        replica = Run.create(Path("many"), str(index), replica_config, info)
        shutil.copy(source_run.path / "metrics.csv", replica.path)


def time_other_commands(scale, cell):
    """Return the seconds of the task-independent operations, keyed by (name, typical size)."""
    model_options = MODEL_OPTIONS | {"cell": cell}
    train = ["train", *format_cli_flags(model_options)]
    sweep = ["sweep", *format_cli_flags(model_options)]
    run_seqmnist(*train, "--runs-dir", "one", "--name", "a")
    replicate_run(100 * scale)
    run_seqmnist(*train, *format_cli_flags(DATASET_WRITERS["lm"](1).train_options), "--name", "lm")
    run_seqmnist(*train, "--data=parity:40", "--name=parity")
    wide_options = model_options | {"hidden": round(256 * scale**0.5), "steps": 1}
    run_seqmnist("train", *format_cli_flags(wide_options), "--name", "wide")
    commands = {
        ("compare", "100 runs"): ["compare", "many"],
        ("compare --pivot", "100 runs"): ["compare", "many", "--pivot", "clip"],
        ("compare --plot", "100 runs"): ["compare", "many", "--plot", "curves.png"],
        ("compare --html", "100 runs"): ["compare", "many", "--html", "page.html"],
        ("sweep", "4 runs"): [*sweep, "--grid", "dropout=0,0.1", "--seeds", 2 * scale],
        ("sweep --tune", "4 trials"): [*sweep, "--tune", "lr=1e-3..0.1", "--trials", 4 * scale],
        ("train --data adding:T", "T = 100"): [*train, f"--data=adding:{100 * scale}"],
        ("train --data parity:T", "T = 100"): [*train, f"--data=parity:{100 * scale}"],
        ("train --data mqar:T", "T = 128"): [*train, f"--data=mqar:{128 * scale}"],
        ("train --engine torch", "T = 100"): [
            *train,
            f"--data=adding:{100 * scale}",
            "--engine=torch",
        ],
        ("train --cell deltanet", "T = 100"): [
            *train,
            f"--data=adding:{100 * scale}",
            "--cell=deltanet",
        ],
        ("eval --test-lengths", "T = 500"): [
            "eval",
            "runs/parity",
            f"--test-lengths={500 * scale}",
        ],
        ("generate", "1,000 words"): [
            "generate",
            "--checkpoint=runs/lm",
            f"--length={1000 * scale}",
        ],
        ("export to Keras", "2×256"): ["export", "--checkpoint=runs/wide", "--output=m.keras"],
    }
    if get_corpora_directory() and scale == 1:
        commands["import", "model-150"] = ["import", get_corpora_directory() / "tf1/model-150"]
    seconds = {key: run_seqmnist(*arguments).seconds for key, arguments in commands.items()}
    with make_isolated_process() as process:
        return seconds | process.submit(time_other_functions, scale, model_options).result()


def time_other_functions(scale, model_options):
    x = np.random.default_rng(0).standard_normal((2000 * scale, 50, 6))
    array_options = {"task": "frames", "per_sequence": True, "data": (x, x[:, 0, 0] > 0)}
    options = model_options | {"progress": False}
    language_model = seqmnist.load("runs/lm")
    return {
        ("seqmnist.train on arrays", "2,000 × 50 × 6"): time_call(
            seqmnist.train, **array_options, **options
        ),
        ("seqmnist.compare", "100 runs"): time_call(seqmnist.compare, "many"),
        ("seqmnist.sweep", "4 runs"): time_call(
            seqmnist.sweep, grid={"dropout": [0, 0.1]}, seeds=2 * scale, name="python", **options
        ),
        ("model.generate", "1,000 words"): time_call(language_model.generate, length=1000 * scale),
    }


@contextlib.contextmanager
def enter_workspace():
    """Enter a temporary directory with a copy of `examples/`, so that --cell can import it."""
    with enter_temporary_directory():
        shutil.copytree(REPOSITORY_ROOT / "examples", "examples")
        yield


def benchmark_tasks(names, cell):
    commands = ["train", "eval", "predict", "inspect", "probe", "export"]
    print_header("seconds", "data", *commands, "peak MB")
    function_rows = []
    for name in names:
        for scale in (1, 10):
            with enter_workspace():
                command_row, function_row = time_task(name, scale, cell)
            print_row(*command_row)
            function_rows.append(function_row)
    print_header(
        "seconds", "data", "train", "load", "evaluate", "predict", "encode", "probe", "a step"
    )
    for function_row in function_rows:
        print_row(*function_row)


def benchmark_other_commands(cell):
    with enter_workspace():
        typical = time_other_commands(1, cell)
    with enter_workspace():
        large = time_other_commands(10, cell)
    print_header("seconds", "typical size", "typical", "ten times")
    for key, seconds in typical.items():
        print_row(*key, f"{seconds:.1f}", f"{large[key]:.1f}" if key in large else "")


def main():
    all_parts = [*DATASET_WRITERS, "others"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", choices=all_parts)
    parser.add_argument("--cell", default="lstm")
    arguments = parser.parse_intermixed_args()
    parts = arguments.parts or all_parts
    if task_names := [part for part in parts if part in DATASET_WRITERS]:
        benchmark_tasks(task_names, arguments.cell)
    if "others" in parts:
        benchmark_other_commands(arguments.cell)


if __name__ == "__main__":
    main()
