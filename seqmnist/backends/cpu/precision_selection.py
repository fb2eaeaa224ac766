"""Resolve `--precision auto`."""

import contextlib
import functools
import hashlib
import math
import statistics
import time
from collections.abc import Sequence

import numpy as np

from seqmnist.backends.cpu.codegen.gemm import GemmArguments, emit_gemm
from seqmnist.backends.cpu.options import CpuOptions
from seqmnist.backends.cpu.program import FLOAT32_BYTES
from seqmnist.backends.cpu.runtime.buffers import allocate_aligned, get_address
from seqmnist.backends.cpu.runtime.command_queue import CommandQueue
from seqmnist.backends.cpu.runtime.thread_pool import make_job_table
from seqmnist.backends.cpu.target import Target, get_host_target
from seqmnist.compiler.ir import find_dependents, topological_sort
from seqmnist.compiler.step import Step
from seqmnist.errors import SeqmnistError
from seqmnist.utils.atomic_write import replace_file
from seqmnist.utils.cache import get_cache_directory

# Of the GEMM alone. bfloat16 gives either about 2, or at most 1; int16 gives 1.4 on a Zen 3.
_MIN_SPEEDUPS = {"bfloat16": 1.4, "int16": 1.2}
_MIN_INT16_MULTIPLY_ADDS = 10_000  # per row of the average layer; an LSTM of width 50 has more
_TIMING_COUNT = 50
_SATURATING_OPERATIONS = ("tanh", "sigmoid")


def choose_precision(requested: str, steps: Sequence[Step]) -> str:
    """Resolve the `requested` precision for a model whose layers have these `steps`."""
    if requested != "auto":
        return requested
    target = get_host_target()
    # Arm's BFDOT rounds its sums differently, and no Arm CPU has been timed.
    if not target.is_x86 or any(map(accumulates_rounding_error, steps)):
        return "float32"
    candidates = ["bfloat16"] if target.has_feature("avx512bf16") else []
    is_wide = statistics.mean(map(_count_multiply_adds, steps)) >= _MIN_INT16_MULTIPLY_ADDS
    has_matrix_state = any(value.operation == "expand" for step in steps for value in step.values)
    if is_wide and not has_matrix_state:  # int16's accuracy is measured only for vector states
        candidates.append("int16")
    return next((name for name in candidates if is_faster_than_float32(name, target)), "float32")


def _count_multiply_adds(step: Step) -> int:
    """Return the multiply-adds of the matmuls of `step`, for one row."""
    return sum(
        math.prod(value.arguments[1].shape)
        for value in topological_sort(step.results)
        if value.operation == "matmul" and not value.is_batch_invariant
    )


def accumulates_rounding_error(step: Step) -> bool:
    """Return whether a state reaches the next state through a matmul and no saturating function.

    Such a linear memory, like the LMU's, would be rounded again at every step.
    """
    next_states = step.results[1:]
    state_dependent = find_dependents(step.state_inputs.values(), topological_sort(next_states))
    linear = topological_sort(next_states, lambda value: value.operation in _SATURATING_OPERATIONS)
    return any(value.operation == "matmul" and value in state_dependent for value in linear)


@functools.cache
def is_faster_than_float32(precision: str, target: Target) -> bool:
    """Time both GEMMs, because some CPUs run the instructions of `precision` slowly.

    The result is cached for each CPU model, so that system load cannot change a run's bits.
    """
    names = "float32", precision
    digest = hashlib.sha256(repr(target).encode()).hexdigest()[:16]
    path = get_cache_directory() / "kernel" / f"{precision}-{digest}.txt"
    with contextlib.suppress(OSError, ValueError):
        if (cached := path.read_text()) in names:
            return cached == precision
    seconds = dict.fromkeys(names, math.inf)
    for name in names * _TIMING_COUNT:
        seconds[name] = min(seconds[name], _time_gemm(CpuOptions(1, name, target)))
    is_faster = seconds["float32"] > _MIN_SPEEDUPS[precision] * seconds[precision]
    with contextlib.suppress(SeqmnistError):
        replace_file(path, (precision if is_faster else "float32").encode(), shared=True)
    return is_faster


def _time_gemm(options: CpuOptions) -> float:
    """Return the seconds that a fixed number of multiply-adds take, in the L1 and L2 caches."""
    rows = 8 * options.target.tile_rows
    depth = 128
    width = options.target.panel_columns
    a = allocate_aligned(rows, depth, zeros=True)
    b = allocate_aligned(depth, width, zeros=True)
    c = allocate_aligned(rows, width, zeros=True)
    group_lengths = np.array([2 * (depth - 1)], np.int64)
    job = GemmArguments(
        function=options.compile_kernel(emit_gemm),
        rows=rows,
        depth=depth,
        vectors=options.target.tile_vectors,
        a=get_address(a),
        a_row_stride=a.strides[0],
        a_depth_stride=FLOAT32_BYTES,
        b=get_address(b),
        initial=get_address(b),
        initial_stride=0,
        c=get_address(c),
        c_stride=c.strides[0],
        reverse_panels=0,
        prefetch=get_address(a),
        prefetch_bytes=0,
        group_lengths=get_address(group_lengths),
    )
    launch = CommandQueue().enqueue_phase(make_job_table([job] * 16)).build_launcher()
    start_time = time.perf_counter()
    launch()
    return (time.perf_counter() - start_time) / options.dtype.elements_per_word
