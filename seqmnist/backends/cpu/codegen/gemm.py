"""The GEMM: C = initial + A @ B, computed one register tile of C at a time.

B is packed as [panels, depth, panel_columns]. A has arbitrary strides, so it may be transposed.
Each element is summed in the order of the depth index for any tile size. A row's result therefore
does not depend on the other rows of its tile, on the batch size or on the thread count.
"""

import itertools
from collections.abc import Iterator
from typing import NamedTuple

from seqmnist.backends.cpu.codegen.dtypes import OperandType
from seqmnist.backends.cpu.codegen.ir_builder import (
    Address,
    Int,
    IntField,
    PointerField,
    Variable,
    as_int,
    get_target,
    load_arguments,
    loop,
    switch,
    when,
    while_loop,
)
from seqmnist.backends.cpu.codegen.quantization import count_group_words, emit_quantize_row
from seqmnist.backends.cpu.codegen.vector import as_vector, load_splat, load_vector, store_vector
from seqmnist.backends.cpu.program import CACHE_LINE_BYTES, FLOAT32_BYTES

_MAX_BLOCK_DEPTH = 1024  # in words; a deeper panel would not stay in the L2 cache


class GemmArguments(NamedTuple):
    """Strides are in bytes."""

    function: PointerField
    rows: IntField
    depth: IntField  # in words
    vectors: IntField  # the width of C
    a: PointerField
    a_row_stride: IntField
    a_depth_stride: IntField
    b: PointerField
    initial: PointerField  # a bias, with stride 0; or C itself
    initial_stride: IntField
    c: PointerField
    c_stride: IntField
    reverse_panels: IntField  # 1 starts with the last panel, which may still be in the cache
    prefetch: PointerField  # memory that the caller needs next; it is prefetched meanwhile
    prefetch_bytes: IntField
    # For int16 only. Each group along the depth starts with a word that holds its scale.
    group_lengths: PointerField = 0  # in elements
    unquantized_a: PointerField = 0  # unless 0, float32 rows that are first quantized into A


def emit_gemm(arguments: Address, dtype: OperandType) -> None:
    """Emit the GEMM for a row-major A. It ignores `a_depth_stride`, which is one word."""
    gemm = load_arguments(GemmArguments, arguments)
    if dtype.is_quantized:
        with when(gemm.unquantized_a.as_int() > 0):
            _emit_quantize_a(gemm)
    emit_inline_gemm(gemm._replace(a_depth_stride=FLOAT32_BYTES), dtype)


def _emit_quantize_a(gemm: GemmArguments) -> None:
    source = Variable(gemm.unquantized_a)
    for start, length in _loop_over_groups(gemm):
        for row in loop(gemm.rows):
            offset = row * gemm.a_row_stride
            destination = gemm.a + (offset + start * FLOAT32_BYTES)
            emit_quantize_row(source.get() + offset, length, destination)
        source.set(source.get() + length * FLOAT32_BYTES)


def _loop_over_groups(gemm: GemmArguments) -> Iterator[tuple[Int, Int]]:
    """Emit a loop that yields each group's first word index and its length in elements."""
    index = Variable(as_int(0))
    start = Variable(as_int(0))
    with while_loop(lambda: start.get() < gemm.depth):
        length = gemm.group_lengths[index.get()]
        yield start.get(), length
        index.set(index.get() + 1)
        start.set(start.get() + count_group_words(length))


def _loop_over_blocks(gemm: GemmArguments, dtype: OperandType) -> Iterator[tuple[Int, Int, Int]]:
    """Emit loops that yield (panel iteration, first word index, word count) for each block of B."""
    panel_count = gemm.vectors.ceil_divide(get_target().tile_vectors)
    if dtype.is_quantized:  # groups may be short, so C must stay in the L1 cache between them
        for iteration in loop(panel_count):
            for start, length in _loop_over_groups(gemm):
                yield iteration, start, count_group_words(length)
    else:
        for start in loop(0, gemm.depth, _MAX_BLOCK_DEPTH):
            for iteration in loop(panel_count):
                yield iteration, start, (gemm.depth - start).minimum(_MAX_BLOCK_DEPTH)


def emit_inline_gemm(gemm: GemmArguments, dtype: OperandType) -> None:
    """Emit the GEMM in the current function. A stride that is a Python int needs no register."""
    target = get_target()
    panel_count = gemm.vectors.ceil_divide(target.tile_vectors)
    tile_count = gemm.rows.ceil_divide(target.tile_rows)
    min_height = gemm.rows // tile_count  # the heights of the tiles differ by at most 1
    taller_count = gemm.rows % tile_count
    iteration_count = panel_count * tile_count * gemm.depth.ceil_divide(_get_unroll(dtype))
    prefetch_stride = gemm.prefetch_bytes.ceil_divide(iteration_count).minimum(CACHE_LINE_BYTES)
    prefetch = Variable(gemm.prefetch)
    for iteration, depth_start, depth in _loop_over_blocks(gemm, dtype):
        initial = gemm.initial.where(depth_start < 1, gemm.c)
        initial_stride = gemm.initial_stride.where(depth_start < 1, gemm.c_stride)
        panel = (panel_count - 1 - iteration).where(gemm.reverse_panels > 0, iteration)
        column_offset = panel * target.panel_row_bytes
        for tile_index in loop(tile_count):
            row = tile_index * min_height + tile_index.minimum(taller_count)
            height = (min_height + 1).where(tile_index < taller_count, min_height)
            vectors = (gemm.vectors - panel * target.tile_vectors).minimum(target.tile_vectors)
            tile = gemm._replace(
                depth=depth,
                a=gemm.a + (row * gemm.a_row_stride + depth_start * gemm.a_depth_stride),
                b=gemm.b + (panel * gemm.depth + depth_start) * target.panel_row_bytes,
                initial=initial + (row * initial_stride + column_offset),
                initial_stride=initial_stride,
                c=gemm.c + (row * gemm.c_stride + column_offset),
            )
            size_index = (height - 1) * target.tile_vectors + vectors - 1
            for case in switch(size_index, range(target.tile_rows * target.tile_vectors)):
                last_row, last_vector = divmod(case, target.tile_vectors)
                sized_tile = tile._replace(rows=last_row + 1, vectors=last_vector + 1)
                _emit_tile(sized_tile, dtype, prefetch, prefetch_stride)


def _get_unroll(dtype: OperandType) -> int:
    return min(get_target().gemm_unroll, dtype.max_unroll)


def _emit_tile(
    tile: GemmArguments, dtype: OperandType, prefetch: Variable[Address], prefetch_stride: Int
) -> None:
    """Emit the loop over the depth, unrolled over the constant `tile.rows` and `tile.vectors`."""
    target = get_target()
    offsets = [index * target.vector_bytes for index in range(tile.vectors)]
    positions = list(itertools.product(range(tile.rows), offsets))
    accumulators = {position: Variable(as_vector(0.0)) for position in positions}
    for row, offset in positions:
        if offset % CACHE_LINE_BYTES == 0:
            (tile.c + row * tile.c_stride + offset).prefetch(for_write=True)
    a_rows = [tile.a + row * tile.a_row_stride for row in range(tile.rows)]
    # One operand's vectors stay in registers while the other's pass through a single register.
    # Holding the smaller side needs the fewest: rows * vectors + min(rows, vectors) + 1.
    if tile.rows < tile.vectors:
        positions.sort(key=lambda position: position[1])

    def emit_rank_1_update(k: Int, unroll_index: int) -> None:
        a_offset = k * tile.a_depth_stride + unroll_index * tile.a_depth_stride
        b_row = tile.b + k * target.panel_row_bytes + unroll_index * target.panel_row_bytes
        a_vectors = {}
        b_vectors = {}
        for row, offset in positions:
            if offset not in b_vectors:
                b_vectors[offset] = load_vector(b_row + offset)
            if row not in a_vectors:
                a_vectors[row] = load_splat(a_rows[row] + a_offset)
            accumulator = accumulators[row, offset]
            accumulator.set(
                dtype.multiply_add(a_vectors[row], b_vectors[offset], accumulator.get())
            )

    unroll = _get_unroll(dtype)
    start = int(dtype.is_quantized)  # word 0 then holds the scales
    unrolled_depth = (tile.depth - start) // unroll * unroll + start
    for k in loop(start, unrolled_depth, unroll):
        prefetch.get().prefetch()
        prefetch.set(prefetch.get() + prefetch_stride)
        for unroll_index in range(unroll):
            emit_rank_1_update(k, unroll_index)
    if unroll > 1:
        for k in loop(unrolled_depth, tile.depth):
            emit_rank_1_update(k, 0)
    for row, offset in positions:
        product = accumulators[row, offset].get()
        if dtype.is_quantized:
            product = product.bitcast_to_int().convert_to_float()
            product = product * load_vector(tile.b + offset) * load_splat(a_rows[row])
        initial = load_vector(tile.initial + row * tile.initial_stride + offset)
        store_vector(tile.c + row * tile.c_stride + offset, initial + product)
