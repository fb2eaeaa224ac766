"""Emits a recurrent matmul: one sequence's row times weight matrices, in float32."""

import math
from collections.abc import Sequence

from seqmnist.backends.cuda.codegen.builder import KernelBuilder, round_up_to_power_of_2
from seqmnist.backends.cuda.scheduler import Buffer
from seqmnist.compiler.ir import Value

WARP_COUNT = 8  # at least, for a kernel with a matmul
MAX_WARP_COUNT = 16
RESIDENT_SIZE = 32768  # matrix elements in the registers of one program: half of the register file
ON_CHIP_SIZE = 2 * RESIDENT_SIZE  # with those that stay in the L1 cache
TILE_SIZE = 4096  # matrix elements in one load
UNROLL_FACTOR = 4  # loads of streamed tiles that are in flight together
_MAX_TILE_COLUMNS = 512
_MIN_PART_COLUMNS = 16


def emit_matmul(
    builder: KernelBuilder, operands: list[str], matrices: Sequence[Value], result: str
) -> list[str]:
    """Return statements that write the sum of `operands[i] @ matrices[i]` to `result`.

    `operands` and `result` are pointers. If a sequence has several programs, each computes some of
    the columns, and receives the others through the mailbox.
    """
    width = matrices[0].width
    part_width = math.ceil(width / builder.part_count / _MIN_PART_COLUMNS) * _MIN_PART_COLUMNS
    # Every program must send, or the others could overwrite a message that it has yet to read.
    is_shared = builder.part_count > 1 and part_width * (builder.part_count - 1) < width
    part_width = part_width if is_shared else width
    mailbox = f"mailbox + {builder.mailbox_size} + time % 2 * {width}"
    lines = []
    start = 0
    while start < part_width:
        tile_width = _select_tile_width(part_width - start)
        columns = f"{start} + tl.arange(0, {tile_width})"
        mask = "None"
        if is_shared:
            if start + tile_width > part_width or part_width * builder.part_count > width:
                limit = f"tl.minimum({part_width}, {width} - part * {part_width})"
                mask = builder.define_invariant(f"{columns} < {limit}")
            columns = f"part * {part_width} + {columns}"
        elif start + tile_width > width:
            mask = builder.define_invariant(f"{columns} < {width}")
        columns = builder.define_invariant(columns)
        total = builder.make_name()
        lines += _emit_products(builder, operands, matrices, total, columns, mask, tile_width)
        if is_shared:
            lines.append(f"send_values({mailbox} + {columns}, tl.sum({total}, 0), {mask}, tag)")
        else:
            lines.append(f"tl.store({result} + {columns}, tl.sum({total}, 0), {mask})")
        start += tile_width
    if is_shared:
        builder.mailbox_size += 2 * width
        # Threads that polled the same word could disagree on when to stop.
        padded_width = max(round_up_to_power_of_2(width), 32 * MAX_WARP_COUNT)
        lines.append(f"receive_values({mailbox}, {result}, tag, {width}, {padded_width})")
    return [*lines, "tl.debug_barrier()"]


def _select_tile_width(column_count: int) -> int:
    """Return a power of 2. Two tiles replace a wide one with at least a quarter of padding."""
    width = min(round_up_to_power_of_2(column_count), _MAX_TILE_COLUMNS)
    return width // 2 if width > 64 and column_count <= 0.75 * width else width


def _emit_products(
    builder: KernelBuilder,
    operands: list[str],
    matrices: Sequence[Value],
    total: str,
    columns: str,
    mask: str,
    tile_width: int,
) -> list[str]:
    """Accumulate the products for `columns` in the tile `total`, whose rows remain to be summed.

    Tiles of a matrix are resident while registers remain, and the others are streamed.
    """
    max_depth = max(matrix.shape[0] for matrix in matrices)
    tile_depth = min(TILE_SIZE // tile_width, round_up_to_power_of_2(max_depth))
    tile_size = tile_depth * tile_width
    lines = [f"{total} = tl.zeros([{tile_depth}, {tile_width}], tl.float32)"]
    for operand, matrix in zip(operands, matrices, strict=True):
        depth, width = matrix.shape
        pointers = f"{builder.get_parameter(Buffer(matrix))} + {columns}"
        tile = f"load_tile({pointers}, {mask}, {{}}, {tile_depth}, {depth}, {width})"
        update = f"{total} += load_column({operand}, {{}}, {tile_depth}, {depth}) * {{}}"
        start = 0
        while start < depth and builder.resident_size + tile_size <= RESIDENT_SIZE:
            lines.append(update.format(start, builder.define_invariant(tile.format(start))))
            builder.resident_size += tile_size
            start += tile_depth
        if start < depth:
            bounds = f"{start}, {depth}, {tile_depth}"
            lines.append(f"for start in tl.range({bounds}, loop_unroll_factor={UNROLL_FACTOR}):")
            lines.append("    " + update.format("start", tile.format("start")))
    return lines
