"""Compiles the built-in cells for GPUs, without one. SEQMNIST_ALL_TARGETS=1 runs every case."""

import itertools
import os

import pytest
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from seqmnist.backends.cuda.codegen.kernel import KernelSource, generate_tasks
from seqmnist.backends.cuda.jit import get_compile_options, load_kernel
from seqmnist.backends.cuda.scheduler import schedule_layer
from seqmnist.cells import BUILTIN_CELLS, get_builtin_cell
from seqmnist.compiler.scan_graph import GradientSpec, ScanOptions, build_layer_graphs

SHARED_MEMORY_BYTES = {80: 163 * 1024, 90: 227 * 1024}  # for one thread block, by architecture
CASES = [
    (name, 512, architecture, part_count)
    for name, architecture, part_count in zip(
        BUILTIN_CELLS, itertools.cycle([80, 90]), itertools.cycle([1, 1, 8]), strict=False
    )
]
if os.environ.get("SEQMNIST_ALL_TARGETS"):
    CASES = list(itertools.product(BUILTIN_CELLS, [50, 128, 512], SHARED_MEMORY_BYTES, [1, 8]))


@pytest.mark.parametrize(("name", "hidden_size", "architecture", "part_count"), CASES)
def test_builtin_cell_fits_in_shared_memory(name, hidden_size, architecture, part_count):
    step = get_builtin_cell(name)().trace(hidden_size, hidden_size, 100).specialize_mode(True)
    graphs = build_layer_graphs(step, ScanOptions(), GradientSpec(inputs=True, states=True))
    _, forward, backward, _ = schedule_layer(graphs)
    tasks = generate_tasks(forward, part_count) + generate_tasks(backward, part_count)
    for source in (task for task in tasks if isinstance(task, KernelSource)):
        function = load_kernel(source.text)
        pointer_types = ["*fp32"] * (len(source.buffers) + 1) + ["*i64"] * 2
        signature = dict(zip(function.arg_names, pointer_types + ["i32"] * 3, strict=True))
        alignments = {(index,): [["tt.divisibility", 16]] for index in range(len(pointer_types))}
        # Shared memory is allocated before ptxas runs, and its optimizer only costs time.
        options = get_compile_options(source) | {"ptx_options": "--opt-level=0"}
        compiled = triton.compile(
            ASTSource(function, signature, attrs=alignments),
            GPUTarget("cuda", architecture, 32),
            options,
        )
        assert compiled.metadata.shared <= SHARED_MEMORY_BYTES[architecture]
