"""Pack matrices into the panel layout that the GEMM reads.

Weights are packed once per call, where a BLAS library would pack them at every time step. Columns
beyond the last, and the second half of an incomplete last word, are filled with zeros. For int16,
each packed block is one group of `quantization`.
"""

import functools
import itertools
from typing import NamedTuple

from seqmnist.backends.cpu.codegen.dtypes import Float32, OperandType
from seqmnist.backends.cpu.codegen.ir_builder import (
    I8,
    Address,
    Int,
    IntField,
    IntLike,
    PointerField,
    allocate_on_stack,
    get_target,
    load_arguments,
    loop,
    when,
)
from seqmnist.backends.cpu.codegen.quantization import (
    MAX_GROUP_LENGTH,
    count_group_words,
    count_row_bytes,
    emit_quantize_columns,
    emit_quantize_row,
)
from seqmnist.backends.cpu.codegen.vector import (
    Vector,
    load_vector,
    loop_over_vectors,
    shuffle_lanes,
    store_vector,
)
from seqmnist.backends.cpu.program import CACHE_LINE_BYTES, FLOAT32_BYTES

_PREFETCH_DISTANCE = 16  # in rows


class PackArguments(NamedTuple):
    """A block of a float32 matrix. Its first column starts a panel."""

    function: PointerField
    source: PointerField
    source_stride: IntField  # bytes between rows; between columns if it is stored transposed
    rows: IntField
    columns: IntField
    destination: PointerField
    panel_stride: IntField


def _locate_column(panels: Address, panel_stride: IntLike, column: Int) -> Address:
    panel_columns = get_target().panel_columns
    panel_offset = column // panel_columns * panel_stride
    return panels + (panel_offset + column % panel_columns * FLOAT32_BYTES)


def emit_pack(arguments: Address, dtype: OperandType) -> None:
    """Pack a row-major block."""
    block = load_arguments(PackArguments, arguments)
    if dtype.is_quantized:
        emit_quantize_columns(
            lambda row: block.source + row * block.source_stride,
            block.rows,
            block.columns,
            functools.partial(_locate_column, block.destination, block.panel_stride),
            get_target().panel_row_bytes,
        )
        return
    group_size = dtype.elements_per_word
    for k in loop(0, block.rows, group_size):
        destination = block.destination + k // group_size * get_target().panel_row_bytes
        rows = [block.source + (k + index) * block.source_stride for index in range(group_size)]
        later_widths = [
            block.columns.where(k + index < block.rows, 0) for index in range(1, group_size)
        ]
        for column, count in loop_over_vectors(block.columns):
            counts = [count, *(width - column for width in later_widths)]
            vectors = [
                load_vector(row + column * FLOAT32_BYTES, row_count)
                for row, row_count in zip(rows, counts, strict=True)
            ]
            address = _locate_column(destination, block.panel_stride, column)
            store_vector(address, dtype.interleave_rows(vectors))


def emit_pack_transposed(arguments: Address, dtype: OperandType) -> None:
    """Pack a column-major block. int16 is quantized first, a vector of columns at a time."""
    block = load_arguments(PackArguments, arguments)
    if not dtype.is_quantized:
        _emit_transpose(block, dtype)
        return
    lanes = get_target().lanes
    stride = count_row_bytes(count_group_words(MAX_GROUP_LENGTH))
    buffer = allocate_on_stack(I8, lanes * stride)
    for column in loop(0, block.columns, lanes):
        words = block._replace(
            source=buffer,
            source_stride=stride,
            rows=count_group_words(block.rows),
            columns=(block.columns - column).minimum(lanes),
            destination=_locate_column(block.destination, block.panel_stride, column),
        )
        for lane in loop(words.columns):
            source = block.source + (column + lane) * block.source_stride
            emit_quantize_row(source, block.rows, buffer + lane * stride)
        _emit_transpose(words, Float32())


def _emit_transpose(block: PackArguments, dtype: OperandType) -> None:
    """Transpose squares of lanes x lanes words in registers."""
    target = get_target()
    lanes = target.lanes
    for column in loop(0, block.columns, lanes):
        for k in loop(0, block.rows, lanes * dtype.elements_per_word):
            square = []
            for lane in range(lanes):
                source = block.source + ((column + lane) * block.source_stride + k * FLOAT32_BYTES)
                remaining = (block.rows - k).where(column + lane < block.columns, 0)
                vectors = [
                    load_vector(source + index * target.vector_bytes, remaining - index * lanes)
                    for index in range(dtype.elements_per_word)
                ]
                square.append(dtype.pack_row(vectors))
            destination = _locate_column(block.destination, block.panel_stride, column)
            destination += k // dtype.elements_per_word * target.panel_row_bytes
            for index, row in enumerate(transpose_square(square)):
                with when(k + index * dtype.elements_per_word < block.rows):
                    store_vector(destination + index * target.panel_row_bytes, row)


def transpose_square(rows: list[Vector]) -> list[Vector]:
    """Transpose one vector per lane, with log2(lanes) rounds of perfect shuffles."""
    lanes = len(rows)
    half = lanes // 2
    interleaved = [lane + offset for lane in range(lanes) for offset in (0, lanes)]
    for _ in range(lanes.bit_length() - 1):
        rows = [
            Vector(shuffle_lanes(rows[index].value, rows[index + half].value, indices))
            for index in range(half)
            for indices in (interleaved[:lanes], interleaved[lanes:])
        ]
    return rows


class GatheredRows(NamedTuple):
    """Columns of selected rows of the tape or the ring, as the operand type stores them."""

    base: Address  # the first column, in row 0
    row_stride: Int
    row_indices: Address
    row_count: Int
    columns: Int
    zeros: Address  # completes the last word if `row_count` is odd


def emit_pack_gathered(
    source: GatheredRows,
    destination: Address,
    depth_stride: IntLike,
    panel_stride: IntLike,
    dtype: OperandType,
) -> None:
    """Pack whole panels. Columns beyond `source.columns` get arbitrary values, which are unused."""
    if dtype.is_quantized:
        emit_quantize_columns(
            lambda row: source.base + source.row_indices[row] * source.row_stride,
            source.row_count,
            source.columns,
            functools.partial(_locate_column, destination, panel_stride),
            depth_stride,
        )
        return
    target = get_target()
    group_size = dtype.elements_per_word

    def locate_row(k: Int) -> Address:
        row_index = source.row_indices[k.minimum(source.row_count - 1)]
        row = source.base + row_index * source.row_stride
        return row.where(k < source.row_count, source.zeros)

    panel_bytes = target.panel_columns * dtype.itemsize  # of one source row
    for k in loop(0, source.row_count, group_size):
        rows = [locate_row(k + index) for index in range(group_size)]
        upcoming_rows = [locate_row(k + index + _PREFETCH_DISTANCE) for index in range(group_size)]
        packed_row = destination + k // group_size * depth_stride
        for panel in loop(source.columns.ceil_divide(target.panel_columns)):
            line_offsets = range(0, panel_bytes, CACHE_LINE_BYTES)
            for row, offset in itertools.product(upcoming_rows, line_offsets):
                (row + panel * panel_bytes + offset).prefetch()
            for index in range(target.tile_vectors):
                source_offset = panel * panel_bytes + index * target.lanes * dtype.itemsize
                words = dtype.load_interleaved([row + source_offset for row in rows])
                store_vector(packed_row + panel * panel_stride + index * target.vector_bytes, words)
