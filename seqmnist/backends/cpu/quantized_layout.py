"""Lay out the matmuls of a lowered pass for int16, in the groups of `codegen.quantization`.

Each operand of a fused matmul, such as x and h, starts a group. It therefore has its own scales,
and its precision does not depend on the magnitude of the others.
"""

import copy
import itertools

from seqmnist.backends.cpu.codegen.quantization import (
    MAX_GROUP_LENGTH,
    STRIP_COLUMNS,
    count_group_words,
    count_row_bytes,
)
from seqmnist.backends.cpu.lowering import LoweredPass
from seqmnist.backends.cpu.packed_weights import split_evenly
from seqmnist.backends.cpu.program import Matmul, Stage, pad_stride
from seqmnist.backends.cpu.scheduler import PackedMatrix


def quantize_matmuls(lowered: LoweredPass) -> LoweredPass:
    """Return `lowered` with grouped matrices, and with rows extended by a quantized operand.

    Of consecutive matmuls that share an operand, only the first quantizes it.
    """
    program = lowered.program
    invariants = copy.copy(lowered.invariants)
    invariants.matrices = list(map(_split_into_groups, invariants.matrices))
    row_strides = dict(program.row_strides)

    def rewrite_stage(previous: Stage | None, stage: Stage) -> Stage:
        if not isinstance(stage, Matmul):
            return stage
        matrix = invariants.matrices[stage.matrix_index]
        space = stage.operand.space
        slot = stage.operand._replace(offset=program.row_strides[space])
        row_bytes = slot.offset + count_row_bytes(matrix.depth // 2)
        row_strides[space] = max(row_strides[space], pad_stride(row_bytes))
        is_quantized = isinstance(previous, Matmul) and previous.operand == stage.operand
        return stage._replace(
            operand=slot,
            depth=matrix.depth,
            group_lengths=tuple(block.shape[0] for _, block in matrix.blocks),
            unquantized_operand=None if is_quantized else stage.operand,
        )

    segments = []
    for segment in program.segments:
        stages = itertools.starmap(rewrite_stage, itertools.pairwise([None, *segment.stages]))
        segments.append(segment._replace(stages=list(stages)))
    program = program._replace(segments=segments, row_strides=row_strides)
    return lowered._replace(program=program, invariants=invariants)


def _split_into_groups(matrix: PackedMatrix) -> PackedMatrix:
    """Return `matrix` with one block for each group. The word of a scale counts as two rows."""
    groups = []
    depth = 0
    for _, block in matrix.blocks:
        row_count = block.shape[0]
        for rows in split_evenly(row_count, STRIP_COLUMNS, -(-row_count // MAX_GROUP_LENGTH)):
            groups.append((depth, block[rows.start : rows.stop, :]))
            depth += 2 * count_group_words(len(rows))
    return PackedMatrix(groups, depth, matrix.width)
