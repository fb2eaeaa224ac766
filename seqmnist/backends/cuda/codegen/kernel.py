"""Generates a whole kernel, and chooses how many programs and warps run each sequence."""

import math
from typing import NamedTuple

from seqmnist.backends.cuda.codegen import matmul
from seqmnist.backends.cuda.codegen.builder import KernelBuilder, round_up_to_power_of_2
from seqmnist.backends.cuda.codegen.loops import emit_loop, emit_rowwise, indent_lines
from seqmnist.backends.cuda.codegen.views import Layouts
from seqmnist.backends.cuda.scheduler import Buffer, KernelGraph, PassSchedule, Role
from seqmnist.compiler.ir import Value

SCALAR_PARAMETERS = ["step_count", "time_major", "reverse"]
MAX_TILE_SIZE = 32768  # elements; larger tiles and more statements take minutes to compile
MAX_STATEMENTS = 2000
_MIN_LOOP_TILE_SIZE = 128  # a smaller tile is not split
_MIN_ROWWISE_TILE_SIZE = 2048
_ELEMENTS_PER_WARP = 256


class KernelSource(NamedTuple):
    """The function `kernel(*buffers, scratch, mailbox, bounds, *SCALAR_PARAMETERS)`."""

    text: str
    buffers: list[Buffer]
    outputs: list[Buffer]  # those of `buffers` that it writes
    is_loop: bool  # whether the first grid axis is the sequence, and not the row
    part_count: int  # the size of the second grid axis
    warp_count: int
    scratch_size: int  # floats for each program
    mailbox_size: int  # zeroed 64-bit words for each sequence; if any, programs wait for each other


def generate_tasks(
    schedule: PassSchedule | None, max_cooperating_parts: int
) -> list[KernelSource | Value]:
    """Return the tasks of `schedule`, with the source in place of each kernel's graph."""
    return [
        generate_kernel(task, max_cooperating_parts) if isinstance(task, KernelGraph) else task
        for task in (schedule.tasks if schedule else [])
    ]


def generate_kernel(graph: KernelGraph, max_cooperating_parts: int) -> KernelSource:
    """Raises NotImplementedError, with the reason, if `graph` is too large for a kernel."""
    computed = [
        value
        for value in graph.list_values()
        if value not in graph.inputs and not value.is_batch_invariant
    ]
    next_values = {state: carry.next for state, carry in graph.carries.items()}
    layouts = Layouts(computed, next_values | graph.replayed)
    matrices = [
        matrix
        for value in computed
        if value.operation == "fused_matmul"
        for matrix in value.arguments[2::2]
    ]

    def emit_body(part_count: int) -> tuple[KernelBuilder, list[str]]:
        builder = KernelBuilder(layouts, part_count)
        emit = emit_loop if graph.is_loop else emit_rowwise
        return builder, emit(builder, graph, is_split=part_count > 1 and not matrices)

    if matrices:
        size = sum(math.prod(matrix.shape) for matrix in matrices)
        part_count = 1
        if size > matmul.ON_CHIP_SIZE:
            part_count = round_up_to_power_of_2(math.ceil(size / matmul.RESIDENT_SIZE))
        builder, body = emit_body(min(part_count, max_cooperating_parts))
    else:
        builder, body = emit_body(1)
        min_tile_size = _MIN_LOOP_TILE_SIZE if graph.is_loop else _MIN_ROWWISE_TILE_SIZE
        while max(builder.tile_sizes, default=1) > min_tile_size:
            candidate = emit_body(2 * builder.part_count)
            if sum(candidate[0].tile_sizes) > 0.7 * sum(builder.tile_sizes):
                break  # the parts would repeat each other's work
            builder, body = candidate

    tile_size = max(builder.tile_sizes, default=1)
    if tile_size > MAX_TILE_SIZE:
        raise NotImplementedError(
            f"a value has {tile_size:,} elements in a thread block; the limit is {MAX_TILE_SIZE:,}"
        )
    if len(body) > MAX_STATEMENTS:
        raise NotImplementedError(
            f"a kernel has {len(body):,} statements; the limit is {MAX_STATEMENTS:,}"
        )
    outputs = [
        *map(Buffer, graph.outputs),
        *(Buffer(state, Role.FINAL) for state in graph.carries),
        *(Buffer(state, Role.CHECKPOINT) for state in graph.checkpointed),
    ]
    min_warp_count = matmul.WARP_COUNT if matrices else 1
    return KernelSource(
        _format_function(builder, body, graph.is_loop),
        list(builder.parameters),
        outputs,
        graph.is_loop,
        builder.part_count,
        min(max(tile_size // _ELEMENTS_PER_WARP, min_warp_count), matmul.MAX_WARP_COUNT),
        builder.scratch_size,
        builder.mailbox_size,
    )


def _format_function(builder: KernelBuilder, body: list[str], is_loop: bool) -> str:
    parameters = [*builder.parameters.values(), "scratch", "mailbox", "bounds", *SCALAR_PARAMETERS]
    header = [
        "program = tl.program_id(0).to(tl.int64)",
        "part = tl.program_id(1)",
        f"scratch += (program * {builder.part_count} + part) * {builder.scratch_size}",
        f"mailbox += program * {builder.mailbox_size}",
    ]
    if is_loop:
        location = f"locate_sequence(bounds, {', '.join(SCALAR_PARAMETERS)})"
        header.append(f"first_row, row_stride, length, earlier_steps = {location}")
    statements = indent_lines([*header, *builder.preamble, *body])
    return "\n".join([f"def kernel({', '.join(parameters)}):", *statements, ""])
