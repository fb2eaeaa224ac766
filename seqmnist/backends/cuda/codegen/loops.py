"""Emits the body of a kernel: its loop over time, or its single row."""

import math
from collections.abc import Iterable, Mapping

from seqmnist.backends.cuda.codegen.block import Block
from seqmnist.backends.cuda.codegen.builder import KernelBuilder
from seqmnist.backends.cuda.codegen.views import Axis, View
from seqmnist.backends.cuda.scheduler import Buffer, KernelGraph, Role
from seqmnist.compiler.ir import Value, topological_sort

CHECKPOINT_INTERVAL = 16  # steps


def count_checkpoint_rows(row_count: int, batch_size: int) -> int:
    return row_count // CHECKPOINT_INTERVAL + batch_size


def indent_lines(lines: Iterable[str]) -> list[str]:
    return [f"    {line}" for line in lines]


def emit_rowwise(builder: KernelBuilder, graph: KernelGraph, is_split: bool) -> list[str]:
    """Return the statements of a kernel whose first grid axis is the row."""
    block = Block(builder, graph.inputs)
    for value in graph.outputs:
        block.emit_store(value, builder.format_row(Buffer(value), "program"), is_split)
    return [*_load_inputs(block, "program"), *block.lines]


def emit_loop(builder: KernelBuilder, graph: KernelGraph, is_split: bool) -> list[str]:
    """Return the statements of a kernel whose first grid axis is the sequence."""
    body = Block(builder, graph.inputs, {*graph.carries, *graph.replayed}, "time")
    checkpoint_stores = []
    final_stores = []
    for state in graph.carries:
        for view in builder.layouts.list_views(state):
            view = view.split_first_axis() if is_split else view
            name = body.emit_value(state, view)
            pointer = builder.format_row(Buffer(state, Role.FINAL), "program")
            final_stores.append(builder.format_store(pointer, view, name))
            if state in graph.checkpointed:
                pointer = _format_checkpoint(builder, state, "time")
                checkpoint_stores.append(builder.format_store(pointer, view, name))
    if checkpoint_stores:
        body.lines += [f"if time % {CHECKPOINT_INTERVAL} == 0:", *indent_lines(checkpoint_stores)]
    for value in graph.outputs:
        body.emit_store(value, builder.format_row(Buffer(value), "row"), is_split)
    _emit_updates(body, {state: carry.next for state, carry in graph.carries.items()})

    initial_values = topological_sort(carry.initial for carry in graph.carries.values())
    prologue = Block(builder, {value for value in initial_values if value.operation == "input"})
    for (state, view), name in body.state_names.items():
        if state in graph.carries:
            prologue.lines.append(
                f"{name} = {prologue.emit_value(graph.carries[state].initial, view)}"
            )
    if graph.replayed:
        loop = _emit_replay(graph, body)
    else:
        loop = _format_loop(body, "0", "length", graph.is_backward)
    return [*_load_inputs(prologue, "program"), *prologue.lines, *loop, *final_stores]


def _emit_updates(block: Block, next_values: Mapping[Value, Value]) -> None:
    """Advance each view of a state that `block` reads. A next value may read further views."""
    updates: dict[str, str] = {}
    while pending := [
        (name, next_values[state], view)
        for (state, view), name in block.state_names.items()
        if state in next_values and name not in updates
    ]:
        updates |= {name: block.emit_value(value, view) for name, value, view in pending}
    if updates:
        block.lines.append(f"{', '.join(updates)} = {', '.join(updates.values())}")


def _emit_replay(graph: KernelGraph, body: Block) -> list[str]:
    """Return a loop over intervals. Each replays the forward states, and then runs `body`."""
    builder = body.builder
    replay = Block(builder, graph.inputs, graph.replayed, "time")
    loads = []
    for (state, view), name in body.state_names.items():
        if state in graph.replayed:
            shape = builder.get_tile_shape(view)
            axes = (Axis(size, math.prod(shape[index + 1 :])) for index, size in enumerate(shape))
            tile = View(0, tuple(axes))
            pointer = builder.allocate_scratch(math.prod(shape), "time", CHECKPOINT_INTERVAL)
            replay.lines.append(builder.format_store(pointer, tile, replay.emit_value(state, view)))
            loads.append(f"{name} = {builder.format_load(pointer, tile)}")
    body.lines[:0] = loads
    _emit_updates(replay, graph.replayed)
    interval = [
        f"first = interval * {CHECKPOINT_INTERVAL}",
        f"stop = tl.minimum(first + {CHECKPOINT_INTERVAL}, length)",
        *(
            f"{name} = {builder.format_load(_format_checkpoint(builder, state, 'first'), view)}"
            for (state, view), name in replay.state_names.items()
        ),
        *_format_loop(replay, "first", "stop", is_backward=False),
        "tl.debug_barrier()",
        *_format_loop(body, "first", "stop", is_backward=True),
        "tl.debug_barrier()",
    ]
    last_interval = f"(length - 1) // {CHECKPOINT_INTERVAL}"
    return [f"for interval in range({last_interval}, -1, -1):", *indent_lines(interval)]


def _format_checkpoint(builder: KernelBuilder, state: Value, time: str) -> str:
    row = f"(program + earlier_steps // {CHECKPOINT_INTERVAL} + {time} // {CHECKPOINT_INTERVAL})"
    return builder.format_row(Buffer(state, Role.CHECKPOINT), row)


def _format_loop(block: Block, first: str, stop: str, is_backward: bool) -> list[str]:
    """Run `block` for each step. Its inputs are loaded one step early, to hide their latency."""
    initial_time = f"({stop} - 1)" if is_backward else first
    next_time = (
        f"tl.maximum(time - 1, {first})" if is_backward else f"tl.minimum(time + 1, {stop} - 1)"
    )
    body = [
        "row = first_row + time * row_stride",
        f"next_row = first_row + {next_time} * row_stride",
        f"tag = {'length - time' if is_backward else 'time + 1'}",
        *(f"{name} = next_{name}" for name in block.input_names.values()),
        *_load_inputs(block, "next_row", "next_"),
        *block.lines,
    ]
    bounds = f"{initial_time}, {first} - 1, -1" if is_backward else f"{first}, {stop}"
    return [
        *_load_inputs(block, f"(first_row + {initial_time} * row_stride)", "next_"),
        f"for time in range({bounds}):",
        *indent_lines(body),
    ]


def _load_inputs(block: Block, row: str, prefix: str = "") -> list[str]:
    builder = block.builder
    return [
        f"{prefix}{name} = {builder.format_load(builder.format_row(Buffer(value), row), view)}"
        for (value, view), name in block.input_names.items()
    ]
