"""Emit the job that accumulates left.T @ right over a chunk of tape rows, for one block."""

from typing import NamedTuple

from seqmnist.backends.cpu.codegen.dtypes import OperandType
from seqmnist.backends.cpu.codegen.gemm import GemmArguments, emit_inline_gemm
from seqmnist.backends.cpu.codegen.ir_builder import (
    Address,
    IntField,
    PointerField,
    as_int,
    get_target,
    load_arguments,
    loop,
    store_arguments,
    when,
)
from seqmnist.backends.cpu.codegen.packing import GatheredRows, emit_pack_gathered
from seqmnist.backends.cpu.codegen.vector import load_vector, loop_over_vectors, store_vector
from seqmnist.backends.cpu.codegen.work_stealing import JOB_WORKSPACE
from seqmnist.backends.cpu.program import FLOAT32_BYTES, pad_stride

# A block of this size stays in the L2 cache.
MAX_BLOCK_HEIGHT = 576
MAX_BLOCK_WIDTH = 256
_PACKED_DEPTH = 192  # words of tape rows that are packed at a time
_LEFT_STRIDE = pad_stride(FLOAT32_BYTES * MAX_BLOCK_HEIGHT)
_WORKSPACE_DEPTH = _PACKED_DEPTH + 1  # with the scales of int16
WORKSPACE_FLOATS = _WORKSPACE_DEPTH * (_LEFT_STRIDE // FLOAT32_BYTES + MAX_BLOCK_WIDTH)


class GradientArguments(NamedTuple):
    function: PointerField
    row_indices: PointerField  # the tape rows of the chunk
    row_count: IntField
    is_first_chunk: IntField
    is_last_chunk: IntField
    left: PointerField  # in tape row 0
    right: PointerField
    left_stride: IntField
    right_stride: IntField
    height: IntField
    width: IntField
    accumulator: PointerField
    accumulator_stride: IntField
    addend: PointerField  # the accumulator of the other half of the batch, or zeros
    addend_stride: IntField
    destinations: PointerField  # the final address of each row of the block
    zeros: PointerField


def emit_gradient_gemm(arguments: Address, dtype: OperandType) -> None:
    target = get_target()
    job = load_arguments(GradientArguments, arguments)
    packed_left = arguments[JOB_WORKSPACE].as_address()
    packed_right = packed_left + _WORKSPACE_DEPTH * _LEFT_STRIDE
    iteration_count = job.row_count.ceil_divide(_PACKED_DEPTH * dtype.elements_per_word)
    for iteration in loop(iteration_count):
        start = iteration * job.row_count // iteration_count
        row_count = (iteration + 1) * job.row_count // iteration_count - start
        row_indices = job.row_indices + 8 * start
        depth = row_count.ceil_divide(dtype.elements_per_word) + int(dtype.is_quantized)
        left = GatheredRows(
            job.left, job.left_stride, row_indices, row_count, job.height, job.zeros
        )
        right = left._replace(base=job.right, row_stride=job.right_stride, columns=job.width)
        row_bytes = target.panel_row_bytes
        emit_pack_gathered(left, packed_left, _LEFT_STRIDE, row_bytes, dtype)
        emit_pack_gathered(right, packed_right, row_bytes, depth * row_bytes, dtype)
        starts_from_zero = (job.is_first_chunk > 0) & (iteration < 1)
        gemm = GemmArguments(
            function=None,
            rows=job.height,
            depth=depth,
            vectors=job.width.ceil_divide(target.lanes),
            a=packed_left,
            a_row_stride=FLOAT32_BYTES,
            a_depth_stride=_LEFT_STRIDE,
            b=packed_right,
            initial=job.zeros.where(starts_from_zero, job.accumulator),
            initial_stride=job.accumulator_stride.where(~starts_from_zero, 0),
            c=job.accumulator,
            c_stride=job.accumulator_stride,
            reverse_panels=as_int(0),
            prefetch=packed_left,
            prefetch_bytes=as_int(0),
            group_lengths=store_arguments([row_count]),
        )
        emit_inline_gemm(gemm, dtype)
    with when(job.is_last_chunk > 0):
        for row in loop(job.height):
            accumulator = job.accumulator + row * job.accumulator_stride
            addend = job.addend + row * job.addend_stride
            destination = job.destinations[row].as_address()
            for column, count in loop_over_vectors(job.width):
                offset = column * FLOAT32_BYTES
                total = load_vector(accumulator + offset) + load_vector(addend + offset)
                store_vector(destination + offset, total, count)
