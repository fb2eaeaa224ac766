"""Forward and backward passes of a PyTorch model with a `seqmnist.torch` layer, in float32.

python -m benchmarks.torch_layer [builtin] [custom] [overhead]

builtin: against torch.nn.LSTM and GRU. custom: against a Python loop over a step, with and without
torch.compile. overhead: the layer alone, against the same compiled scan called on NumPy arrays.
"""

import argparse
import functools
import statistics

import numpy as np
import torch

import seqmnist.torch
from benchmarks.baseline_cells import CELLS
from benchmarks.baselines import make_torch_ops
from benchmarks.common import (
    THREAD_COUNT,
    disable_malloc_trim,
    measure_median_seconds,
    print_header,
    print_row,
)
from examples.own_cell import LeakyGated
from seqmnist.backends.cpu.backend import CpuScan
from seqmnist.backends.cpu.options import CpuOptions
from seqmnist.backends.cpu.runtime.openmp_pool import find_openmp_runtime
from seqmnist.compiler.scan_graph import GradientSpec
from seqmnist.integrations.torch.nn_cells import TorchGRU, TorchLSTM

SHAPES = [(32, 28, 28, 128), (32, 200, 8, 64), (128, 50, 64, 256), (16, 100, 128, 128)]  # B T I H
CUSTOM_SHAPES = SHAPES[:2]  # torch.compile takes seconds for each cell and shape
BUILTIN_CELLS = {"LSTM": TorchLSTM(bias=True, proj_size=0), "GRU": TorchGRU(bias=True)}
CUSTOM_CELLS = {name: (name, CELLS[name]) for name in ("ln-lstm", "mingru", "lem")}  # ours, peers'
CUSTOM_CELLS["minimal gated"] = LeakyGated, CELLS["a Keras cell"]
CLASS_COUNT = 10
ROUND_COUNT = 3
ROUND_SECONDS = 0.2
OVERHEAD_ROUND_COUNT = 9


class LoopLayer(torch.nn.Module):
    """A Python loop over the step of `cell`, after one input projection for all steps."""

    def __init__(self, cell, input_size, hidden_size, transform_step):
        super().__init__()
        self.projection = torch.nn.Linear(input_size, cell.gate_count * hidden_size)
        shapes = cell.get_weight_shapes(hidden_size)
        self.weights = torch.nn.ParameterList(torch.randn(shape) * 0.05 for shape in shapes)
        self.step = transform_step(functools.partial(cell.step, make_torch_ops(torch)))
        self.state_count = cell.state_count
        self.hidden_size = hidden_size

    def forward(self, x):
        # States that require gradients at the first step too spare torch.compile a second graph.
        shape = x.shape[1], self.hidden_size
        states = tuple(torch.zeros(shape, requires_grad=True) for _ in range(self.state_count))
        weights = tuple(self.weights)
        outputs = []
        for projection in self.projection(x).unbind():
            states = self.step(projection, states, weights)
            outputs.append(states[0])
        return torch.stack(outputs), states


def make_model_pass(layer, shape):
    """Return a function that runs Linear, `layer`, LayerNorm and Linear, with a loss per step."""
    B, T, I, H = shape
    encoder = torch.nn.Linear(I, I)
    head = torch.nn.Sequential(torch.nn.LayerNorm(H), torch.nn.Linear(H, CLASS_COUNT))
    model = torch.nn.ModuleList([encoder, layer, head])
    x = torch.randn(T, B, I)
    labels = torch.randint(CLASS_COUNT, (T * B,))

    def run_pass():
        model.zero_grad()
        logits = head(layer(encoder(x))[0])
        torch.nn.functional.cross_entropy(logits.flatten(0, 1), labels).backward()

    return run_pass


def measure_interleaved(*functions, round_count=ROUND_COUNT, round_seconds=ROUND_SECONDS):
    """Return each function's median seconds. Rounds alternate, so drift affects all alike."""
    rounds = [
        [measure_median_seconds(function, round_seconds) for function in functions]
        for _ in range(round_count)
    ]
    return list(map(statistics.median, zip(*rounds, strict=True)))


def print_timing_row(name, shape, seconds, summary):
    milliseconds = (f"{1000 * entry:.2f}" for entry in seconds)
    print_row(name, ", ".join(map(str, shape)), *milliseconds, summary)


def compare_layers(layers_by_case, peer_names):
    """Print a row for each (name, shape, layers). The first layer is ours."""
    print_header("Cell", "B, T, I, H", "seqmnist, ms", *peer_names, "Speedup")
    speedups = []
    for name, shape, layers in layers_by_case:
        seconds = measure_interleaved(*(make_model_pass(layer, shape) for layer in layers))
        speedups.append(min(seconds[1:]) / seconds[0])
        print_timing_row(name, shape, seconds, f"{speedups[-1]:.2f}x")
    mean = statistics.geometric_mean(speedups)
    print(f"\nSpeedup: geometric mean {mean:.2f}x, minimum {min(speedups):.2f}x")


def benchmark_builtin_layers():
    cases = (
        (name, shape, [getattr(module, name)(*shape[2:]) for module in (seqmnist.torch, torch.nn)])
        for name in BUILTIN_CELLS
        for shape in SHAPES
    )
    compare_layers(cases, ["torch.nn, ms"])


def benchmark_custom_cells():
    def make_layers(name, sizes):
        cell, peer_cell = CUSTOM_CELLS[name]
        torch.compiler.reset()  # otherwise earlier cases count toward the recompilation limit
        compile_step = functools.partial(torch.compile, dynamic=False)
        return [
            seqmnist.torch.RNN(cell, *sizes),
            LoopLayer(peer_cell, *sizes, lambda step: step),
            LoopLayer(peer_cell, *sizes, compile_step),
        ]

    cases = (
        (name, shape, make_layers(name, shape[2:]))
        for name in CUSTOM_CELLS
        for shape in CUSTOM_SHAPES
    )
    compare_layers(cases, ["Python loop, ms", "torch.compile, ms"])


def measure_overhead(name, shape):
    """Return the seconds of both passes through the module, and through the back end alone.

    The back end takes the faster of its own threads and PyTorch's, whose spinning can slow its own.
    """
    B, T, I, H = shape
    layer = getattr(seqmnist.torch, name)(I, H, batch_first=True)
    x = torch.randn(B, T, I, requires_grad=True)
    d_y = torch.randn(B, T, H)
    sources = [x, *layer.parameters()]
    step = BUILTIN_CELLS[name].trace(I, H, T)
    scans = [
        CpuScan(step, None, GradientSpec(inputs=True), CpuOptions(THREAD_COUNT, openmp=runtime))
        for runtime in (None, find_openmp_runtime(torch._C.__file__))
    ]
    weights = {key: getattr(layer, f"{key}_l0").detach().numpy() for key in step.weights}
    arguments = x.detach().flatten(0, 1).numpy(), np.full(B, T), None, weights
    d_y_rows = d_y.flatten(0, 1).numpy()

    def run_back_end(scan):
        scan.backward(scan.forward(*arguments).tape, d_y_rows)

    functions = [
        lambda: torch.autograd.grad(layer(x)[0], sources, d_y),
        *(functools.partial(run_back_end, scan) for scan in scans),
    ]
    # The difference is smaller than a shared machine's drift, so the rounds are as short as can be.
    module_seconds, *scan_seconds = measure_interleaved(
        *functions, round_count=OVERHEAD_ROUND_COUNT, round_seconds=0
    )
    return module_seconds, min(scan_seconds)


def benchmark_overhead():
    print_header("Cell", "B, T, I, H", "seqmnist.torch, ms", "CpuScan, ms", "Overhead")
    for name in BUILTIN_CELLS:
        for shape in SHAPES:
            seconds = measure_overhead(name, shape)
            print_timing_row(name, shape, seconds, f"{seconds[0] / seconds[1] - 1:+.0%}")


PARTS = {
    "builtin": benchmark_builtin_layers,
    "custom": benchmark_custom_cells,
    "overhead": benchmark_overhead,
}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", choices=list(PARTS), help="default: all")
    parts = parser.parse_args().parts or PARTS
    disable_malloc_trim()
    torch.set_flush_denormal(True)  # as the kernel does; set first, so that new threads inherit it
    torch.set_num_threads(THREAD_COUNT)
    for part in parts:
        PARTS[part]()


if __name__ == "__main__":
    main()
