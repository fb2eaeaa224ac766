"""Emit a matrix transpose. NumPy's and PyTorch's move one element at a time."""

from typing import NamedTuple

from seqmnist.backends.cpu.codegen.ir_builder import (
    Address,
    IntField,
    PointerField,
    get_target,
    load_arguments,
    loop,
)
from seqmnist.backends.cpu.codegen.packing import transpose_square
from seqmnist.backends.cpu.codegen.vector import load_vector, store_vector
from seqmnist.backends.cpu.program import FLOAT32_BYTES

_BLOCK_ROWS = 32  # so that each cache line of the result is written at once


class TransposeArguments(NamedTuple):
    """Both matrices are contiguous. `rows` and `columns`, the source's, are at least the lanes."""

    source: PointerField
    destination: PointerField
    rows: IntField
    columns: IntField


def emit_transpose(arguments: Address) -> None:
    """The last square of each axis overlaps the one before it, so no access needs a mask."""
    lanes = get_target().lanes
    source, destination, rows, columns = load_arguments(TransposeArguments, arguments)
    for block_start in loop(0, rows, _BLOCK_ROWS):
        for next_column in loop(0, columns, lanes):
            column = next_column.minimum(columns - lanes)
            for next_row in loop(block_start, rows.minimum(block_start + _BLOCK_ROWS), lanes):
                row = next_row.minimum(rows - lanes)
                square = [
                    load_vector(source + ((row + lane) * columns + column) * FLOAT32_BYTES)
                    for lane in range(lanes)
                ]
                for lane, vector in enumerate(transpose_square(square)):
                    offset = ((column + lane) * rows + row) * FLOAT32_BYTES
                    store_vector(destination + offset, vector)
