"""The correctness tests and the benchmark of the CUDA back end. It needs a GPU and JAX.

python -m benchmarks.gpu [tests] [custom] [builtin] [--tf32]

tests: the kernels, and the torch engine. custom: a training step of four cells that cuDNN lacks,
against JAX and PyTorch. builtin: LSTM and GRU against cuDNN. The model is that of `baselines.py`.
"""

import argparse
import contextlib
import functools
import itertools
import os
import statistics
import subprocess
import sys
import warnings

from benchmarks import baselines
from benchmarks.common import (
    THREAD_COUNT,
    Shape,
    make_isolated_process,
    measure_median_seconds,
    print_header,
    print_row,
)

SHAPES = [Shape(28, 2, 256, 32), Shape(784, 1, 128, 64)]
CUSTOM_CELLS = ["ln-lstm", "mingru", "lem", "a Keras cell"]
JAX_UNROLL_FACTORS = [4, 28]
TEST_PATHS = ["tests/backends/cuda/check_kernels.py", "tests/integrations/torch/check_engine.py"]
MEASURED_SECONDS = 0.2

_prepared_steps = []  # of this worker process


def build_layer(torch, shape, library):
    """Return a module, and its function from [T, B, I] to the last output [B, H]."""
    import seqmnist.torch
    from examples.own_cell import LeakyGated

    if library == "pytorch":
        return baselines.build_torch_stack(torch, shape)
    sizes = shape.input_size, shape.hidden, shape.layers
    dropout = baselines.DROPOUT if shape.layers > 1 else 0
    cell = LeakyGated if shape.cell == "a Keras cell" else shape.cell
    layer = seqmnist.torch.RNN(cell, *sizes, dropout=dropout, sequence_length=shape.steps)
    return layer, lambda x: layer(x)[0][-1]


def prepare_torch_step(shape, library, tf32):
    """Return a training step as a CUDA graph, and one that is launched from Python."""
    import torch

    warnings.filterwarnings("ignore", "TensorFloat32")
    warnings.filterwarnings("error", "This cell runs on")
    torch.backends.cuda.matmul.allow_tf32 = tf32
    torch.backends.cudnn.allow_tf32 = tf32
    torch.backends.cudnn.enabled = library != "triton"
    with torch.device("cuda"):
        layer, forward = build_layer(torch, shape, library)
        head = torch.nn.Sequential(
            torch.nn.Dropout(baselines.DROPOUT), torch.nn.Linear(shape.hidden, 10)
        )
        x = torch.randn(shape.steps, shape.batch, shape.input_size)
        labels = torch.randint(10, (shape.batch,))
    parameters = list(torch.nn.ModuleList([layer, head]).cuda().parameters())
    optimizer = torch.optim.Adam(parameters, fused=True, capturable=True)

    def train_step():
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(head(forward(x)), labels).backward()
        torch.nn.utils.clip_grad_norm_(parameters, 1.0, foreach=True)
        optimizer.step()

    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):  # a capture must not follow the default stream
        train_step()
        train_step()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        train_step()

    def run_step(uses_graph):
        """Referencing `train_step` keeps alive the tensors that the graph reads."""
        (graph.replay if uses_graph else train_step)()
        torch.cuda.synchronize()

    is_python_loop = library == "pytorch" and shape.cell in CUSTOM_CELLS  # far slower than a graph
    modes = [True] if is_python_loop else [True, False]
    return [functools.partial(run_step, uses_graph) for uses_graph in modes]


def prepare_jax_step(shape, unroll, tf32):
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
    import jax

    jax.config.update("jax_default_matmul_precision", "tensorfloat32" if tf32 else "float32")
    train_step = baselines.build_jax(shape, 1, unroll=unroll).train_step
    train_step()
    return [train_step]


def store_steps(prepare, *arguments):
    os.environ["TORCHINDUCTOR_COMPILE_THREADS"] = "1"
    _prepared_steps[:] = prepare(*arguments)


def measure_stored_steps():
    return [measure_median_seconds(step, MEASURED_SECONDS) for step in _prepared_steps]


def measure_rows(rows):
    """Yield the seconds of each row's steps. A row is a list of (prepare function, *arguments).

    Compilation takes far longer than timing, so every CPU compiles one step in its own process.
    The steps are then timed one at a time, while the other processes are idle.
    """
    row_size = len(rows[0])
    with contextlib.ExitStack() as stack:
        processes = [
            stack.enter_context(make_isolated_process()) for _ in range(max(THREAD_COUNT, row_size))
        ]
        for group in itertools.batched(rows, len(processes) // row_size, strict=False):
            jobs = list(zip(processes, itertools.chain(*group), strict=False))
            for future in [process.submit(store_steps, *job) for process, job in jobs]:
                future.result()
            timings = [process.submit(measure_stored_steps).result() for process, _ in jobs]
            for row in itertools.batched(timings, row_size, strict=True):
                yield list(itertools.chain(*row))


def print_timing_row(shape, seconds, speedup):
    print_row(shape.cell, shape, *(f"{1000 * entry:.2f}" for entry in seconds), f"{speedup:.2f}x")


def run_tests(tf32):
    """The tests always use float32."""
    command = [sys.executable, "-m", "pytest", "-q", "-n", str(THREAD_COUNT), *TEST_PATHS]
    environment = os.environ | {"SEQMNIST_TEST_DEVICE": "cuda", "OMP_NUM_THREADS": "1"}
    subprocess.run(command, env=environment, check=True)


def benchmark_custom_cells(tf32):
    columns = ["seqmnist, ms", "without a CUDA graph", "PyTorch, ms", "JAX, ms"]
    print_header("Cell", "T x layers x H, B", *columns, "Speedup")
    shapes = [shape._replace(cell=cell) for shape in SHAPES for cell in CUSTOM_CELLS]
    rows = [
        [(prepare_torch_step, shape, library, tf32) for library in ("seqmnist", "pytorch")]
        + [(prepare_jax_step, shape, factor, tf32) for factor in JAX_UNROLL_FACTORS]
        for shape in shapes
    ]
    speedups = []
    for shape, (ours, eager, pytorch, *jax) in zip(shapes, measure_rows(rows), strict=True):
        speedups.append(min(pytorch, *jax) / ours)
        print_timing_row(shape, [ours, eager, pytorch, min(jax)], speedups[-1])
    print(f"\nSpeedup: geometric mean {statistics.geometric_mean(speedups):.2f}x")


def benchmark_builtin_cells(tf32):
    libraries = {"seqmnist": "RNN", "triton": "cuDNN disabled", "pytorch": "torch.nn"}
    columns = [f"{name}{unit}" for name in libraries.values() for unit in (", ms", ", no graph")]
    print_header("Cell", "T x layers x H, B", *columns, "Speedup")
    shapes = [shape._replace(cell=cell) for shape in SHAPES for cell in ("lstm", "gru")]
    rows = [[(prepare_torch_step, shape, name, tf32) for name in libraries] for shape in shapes]
    for shape, seconds in zip(shapes, measure_rows(rows), strict=True):
        print_timing_row(shape, seconds, seconds[-2] / seconds[0])


PARTS = {"tests": run_tests, "custom": benchmark_custom_cells, "builtin": benchmark_builtin_cells}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", choices=list(PARTS), help="default: all")
    parser.add_argument("--tf32", action="store_true", help="allow TF32 in every library")
    arguments = parser.parse_args()
    for part in arguments.parts or PARTS:
        PARTS[part](arguments.tf32)


if __name__ == "__main__":
    main()
