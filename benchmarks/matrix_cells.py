"""The training step of matrix-state cells against PyTorch and JAX; its memory and compile time.

python -m benchmarks.matrix_cells [--cells NAME...] [--shapes T,H,HEADS,B...] [--peers NAME...]

A step is one layer's forward pass and weight gradients, in float32, with I = H. Each library runs
in its own process, and a peer's outputs and gradients must match seqmnist's.
"""

import argparse
import contextlib
import functools
import os
import shutil
import statistics
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import numpy as np

from benchmarks.common import (
    THREAD_COUNT,
    disable_malloc_trim,
    make_isolated_process,
    print_header,
    print_row,
    run_command,
    time_call,
)
from benchmarks.matrix_peers import BLOCKS, make_jax_step, make_pytorch_step
from seqmnist.backends.cpu.backend import CpuScan
from seqmnist.backends.cpu.options import CpuOptions
from seqmnist.cells import get_builtin_cell
from seqmnist.cells.initializers import InitializerContext
from seqmnist.compiler.scan_graph import GradientSpec, ScanOptions


class LayerShape(NamedTuple):
    T: int
    H: int
    heads: int
    B: int


SHAPES = [LayerShape(784, 128, 4, 32), LayerShape(256, 64, 4, 64), LayerShape(128, 256, 4, 16)]
MEMORY_SHAPE = LayerShape(784, 128, 4, 32)
COMPILE_SHAPE = LayerShape(32, 512, 8, 8)
PEERS = {"pytorch": "PyTorch, chunkwise", "jax": "JAX, chunkwise", "scan": "JAX, `lax.scan`"}
MIN_TIMED_SECONDS = 0.6
TOLERANCE = 2e-3  # relative to an array's norm


def make_problem(cell_name, shape):
    """Return the cell's Step, its initial weights, and x and d_y [B, T, H]."""
    T, H, heads, B = shape
    cell = get_builtin_cell(cell_name)(**{"heads": heads} if cell_name in BLOCKS else {})
    rng = np.random.default_rng(0)
    weights = cell.initialize_weights(H, H, T, InitializerContext(rng))
    weights = {name: np.asarray(array, np.float32) for name, array in weights.items()}
    return cell.trace(H, H, T), weights, *rng.standard_normal((2, B, T, H), np.float32)


def make_seqmnist_step(cell_name, shape):
    """Return a function that computes y [B * T, H] and the weight gradients."""
    step, weights, x, d_y = make_problem(cell_name, shape)
    scan = CpuScan(step, ScanOptions(training=True), GradientSpec(), CpuOptions(THREAD_COUNT))
    lengths = np.full(shape.B, shape.T)

    def run_step():
        result = scan.forward(x.reshape(-1, shape.H), lengths, None, weights)
        return result.y, scan.backward(result.tape, d_y.reshape(-1, shape.H)).weights

    return run_step


def measure_min_seconds(run_step, repeats):
    """Time at least `repeats` steps, for at least `MIN_TIMED_SECONDS`, so that threads warm up."""
    durations = []
    while len(durations) < repeats or sum(durations) < MIN_TIMED_SECONDS:
        durations.append(time_call(run_step))
    return min(durations)


def measure_seqmnist(cell_name, shape, repeats):
    """Return the seconds of a step, y [T, B, H] and the weight gradients."""
    run_step = make_seqmnist_step(cell_name, shape)
    y, gradients = run_step()
    y = y.reshape(shape.B, shape.T, shape.H).swapaxes(0, 1)
    return measure_min_seconds(run_step, repeats), y, gradients


def measure_peer(peer, cell_name, shape, options, expected_y, expected_gradients):
    """Return the seconds of a step at the best chunk size, and that size."""
    _, weights, *sequences = make_problem(cell_name, shape)
    x, d_y = (np.ascontiguousarray(array.swapaxes(0, 1)) for array in sequences)
    arguments = (cell_name, shape.heads, weights, x, d_y)
    chunk_sizes = [None] if peer == "scan" else choose_chunk_sizes(shape.T, options.chunk_sizes)
    if peer == "pytorch":
        import torch

        torch.set_num_threads(THREAD_COUNT)
        torch.set_flush_denormal(True)
        steps = [make_pytorch_step(*arguments, chunk_size) for chunk_size in chunk_sizes]
    else:
        with ThreadPoolExecutor(THREAD_COUNT) as executor:  # compile concurrently, before timing
            steps = list(executor.map(functools.partial(make_jax_step, *arguments), chunk_sizes))
    timings = []
    for chunk_size, run_step in zip(chunk_sizes, steps, strict=True):
        y, gradients = run_step()
        label = f"{peer}, {cell_name}, {shape}, chunk size {chunk_size}"
        check_close(f"{label}: y", y, expected_y)
        check_close(
            f"{label}: gradients",
            np.concatenate([np.ravel(gradients[name]) for name in expected_gradients]),
            np.concatenate([np.ravel(array) for array in expected_gradients.values()]),
        )
        timings.append((measure_min_seconds(run_step, options.repeats), chunk_size))
    return min(timings)


def choose_chunk_sizes(T, requested_sizes):
    """Return the divisor of `T` that is nearest to each of `requested_sizes`."""
    divisors = np.flatnonzero(T % np.arange(1, T + 1) == 0) + 1
    return sorted({int(divisors[np.abs(divisors - size).argmin()]) for size in requested_sizes})


def check_close(label, actual, expected):
    error = np.linalg.norm(np.asarray(actual) - expected) / np.linalg.norm(expected)
    if not error <= TOLERANCE:
        raise RuntimeError(f"{label}: relative error {error:.1e}; expected at most {TOLERANCE}")


def print_step_times(options):
    peer_names = [f"{PEERS[peer]}, ms" for peer in options.peers]
    print_header("Cell", "T, H, heads, B", "seqmnist, ms", *peer_names, "Speedup over the fastest")
    speedups = []
    with contextlib.ExitStack() as stack:
        processes = {
            name: stack.enter_context(make_isolated_process())
            for name in ("seqmnist", *options.peers)
        }
        for name in processes.keys() & {"jax", "scan"}:
            processes[name].submit(disable_malloc_trim, one_arena=True).result()
        for cell_name in options.cells:
            for shape in options.shapes:
                arguments = (measure_seqmnist, cell_name, shape, options.repeats)
                seconds, *expected = processes["seqmnist"].submit(*arguments).result()
                timings = [
                    processes[peer]
                    .submit(measure_peer, peer, cell_name, shape, options, *expected)
                    .result()
                    for peer in options.peers
                ]
                fields = [format_timing(*timing) for timing in [(seconds, None), *timings]]
                if timings:
                    speedups.append(min(timing[0] for timing in timings) / seconds)
                    fields.append(f"{speedups[-1]:.2f}x")
                print_row(cell_name, ", ".join(map(str, shape)), *fields)
    if speedups:
        mean = statistics.geometric_mean(speedups)
        print(f"\nSpeedup: geometric mean {mean:.2f}x, minimum {min(speedups):.2f}x")


def format_timing(seconds, chunk_size):
    return f"{1000 * seconds:.1f}" + (f" (chunks of {chunk_size})" if chunk_size else "")


def print_training_seconds(cell_name, shape, step_count):
    """Print the seconds from importing the cell's module to the end of `step_count` steps."""
    start_time = time.perf_counter()
    run_step = make_seqmnist_step(cell_name, LayerShape(*shape))
    for _ in range(step_count):
        run_step()
    print(time.perf_counter() - start_time)


def train_in_subprocess(cell_name, shape, step_count, cache_directory):
    call = f"print_training_seconds({cell_name!r}, {tuple(shape)}, {step_count})"
    os.environ["SEQMNIST_CACHE"] = str(cache_directory)
    code = f"from benchmarks.matrix_cells import print_training_seconds; {call}"
    return run_command([sys.executable, "-c", code])


def print_memory_and_compile_times(options):
    """Each cell starts from a kernel cache that has seen only a GRU."""
    print_header(
        "Cell",
        f"Peak memory of the process at {tuple(options.memory_shape)}, MB",
        f"Source to first step at {tuple(options.compile_shape)}, s",
    )
    with tempfile.TemporaryDirectory() as directory:
        initial_cache = Path(directory, "initial")
        train_in_subprocess("gru", LayerShape(32, 64, 1, 8), 1, initial_cache)
        for cell_name in options.cells:
            cache = shutil.copytree(initial_cache, Path(directory, cell_name))
            seconds = train_in_subprocess(cell_name, options.compile_shape, 1, cache).json
            megabytes = train_in_subprocess(cell_name, options.memory_shape, 3, cache).megabytes
            print_row(cell_name, f"{megabytes:.0f}", f"{seconds:.2f}")


def parse_shape(text):
    return LayerShape(*map(int, text.split(",")))


def main():
    parts = {"speed": print_step_times, "resources": print_memory_and_compile_times}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=parts, default=list(parts))
    parser.add_argument("--cells", nargs="+", choices=BLOCKS, default=list(BLOCKS))
    parser.add_argument("--shapes", nargs="+", type=parse_shape, default=SHAPES)
    parser.add_argument("--peers", nargs="*", choices=PEERS, default=list(PEERS))
    parser.add_argument("--chunk-sizes", nargs="+", type=int, default=[16, 32, 64])
    parser.add_argument("--repeats", type=int, default=2, help="the minimum of timed steps")
    parser.add_argument("--memory-shape", type=parse_shape, default=MEMORY_SHAPE)
    parser.add_argument("--compile-shape", type=parse_shape, default=COMPILE_SHAPE)
    options = parser.parse_args()
    for part in options.parts:
        parts[part](options)


if __name__ == "__main__":
    main()
