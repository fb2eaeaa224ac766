"""Plan the jobs that accumulate the weight gradients over all rows of the tape.

Threads take different blocks of a result, and each block sums the rows in a fixed order. The
gradients are therefore identical for any thread count.

If the operands are larger than the result, each half of the batch has its own accumulator, and the
two are added at the end. Two threads then read only the rows that they wrote themselves.
"""

import itertools
from collections.abc import Mapping

import numpy as np

from seqmnist.backends.cpu.codegen.gradient_gemm import (
    MAX_BLOCK_HEIGHT,
    MAX_BLOCK_WIDTH,
    GradientArguments,
    emit_gradient_gemm,
)
from seqmnist.backends.cpu.codegen.work_stealing import JOB_WORDS
from seqmnist.backends.cpu.lowering import GradientGemm, LoweredScan
from seqmnist.backends.cpu.options import CpuOptions
from seqmnist.backends.cpu.packed_weights import WeightArrays, evaluate_into, split_evenly
from seqmnist.backends.cpu.program import FLOAT32_BYTES, TAPE, pad_stride, round_up
from seqmnist.backends.cpu.runtime.batch_partition import BatchPartition
from seqmnist.backends.cpu.runtime.buffers import allocate_aligned, get_address
from seqmnist.backends.cpu.runtime.thread_pool import make_job_table
from seqmnist.compiler.ir import Value

_get_field_index = GradientArguments._fields.index
_CHUNK_FIELDS = slice(_get_field_index("row_indices"), _get_field_index("is_last_chunk") + 1)
_OPERAND_FIELDS = slice(_get_field_index("left"), _get_field_index("right") + 1)
_MIN_BLOCK_HEIGHT = 24


class WeightGradients:
    """Writes the weight gradients of `scan` to the arrays in `outputs`, by weight name.

    A GEMM writes directly to the output where the gradient needs no further computation.
    """

    def __init__(
        self, scan: LoweredScan, outputs: Mapping[str, np.ndarray], options: CpuOptions
    ) -> None:
        self._gemms = scan.gradient_gemms
        self._options = options
        self._row_strides = scan.forward.program.row_strides
        self._function = options.compile_kernel(emit_gradient_gemm)
        self._reductions = {value for gemm in self._gemms for value in gemm.reductions}
        self._reduction_arrays: dict[Value, np.ndarray] = {}
        self._computed: list[tuple[Value, np.ndarray]] = []  # each value, and its destination
        for name, gradient in scan.weight_gradients.items():
            self._assign_destination(gradient, outputs[name].reshape(gradient.shape, copy=False))
        for value in self._reductions - self._reduction_arrays.keys():
            self._reduction_arrays[value] = allocate_aligned(*value.shape)
        self._zeros = allocate_aligned(MAX_BLOCK_HEIGHT, zeros=True)
        self._referenced_memory: list[np.ndarray] = []  # keeps the jobs' addresses valid
        self._templates: dict[int, tuple[np.ndarray, np.ndarray]] = {}  # by accumulator count
        self._result_bytes = FLOAT32_BYTES * sum(gemm.height * gemm.width for gemm in self._gemms)
        operand_columns = sum(gemm.height + gemm.width for gemm in self._gemms)
        self._operand_row_bytes = options.dtype.itemsize * operand_columns

    def create_jobs(
        self, partition: BatchPartition, chunk_rings: list[tuple[int, int]], tape_address: int
    ) -> tuple[list[np.ndarray], np.ndarray]:
        """Return a job table for each (chunk index, ring address), and the final reduction jobs."""
        has_large_operands = partition.row_count * self._operand_row_bytes > self._result_bytes
        is_split = has_large_operands and partition.can_split_gradients
        accumulator_count = 2 if is_split else 1
        if accumulator_count not in self._templates:
            self._templates[accumulator_count] = self._create_template(accumulator_count)
        template, is_on_tape = self._templates[accumulator_count]
        row_indices, midpoints = partition.accumulation_order
        row_indices_address = get_address(row_indices)
        has_started = [False] * accumulator_count
        tables: list[np.ndarray] = []
        for chunk_index, ring_address in chunk_rings:
            chunk = partition.chunks[chunk_index]
            bounds = [chunk.start_row, chunk.start_row + chunk.row_count]
            if is_split:
                bounds.insert(1, midpoints[chunk_index])
            is_last = not is_split and len(tables) == len(chunk_rings) - 1
            jobs = template.copy()
            jobs[..., _OPERAND_FIELDS] += np.where(is_on_tape, tape_address, ring_address)
            for half, (start, stop) in enumerate(itertools.pairwise(bounds)):
                rows = row_indices_address + row_indices.itemsize * start
                jobs[half, :, _CHUNK_FIELDS] = rows, stop - start, not has_started[half], is_last
                has_started[half] |= stop > start
            tables.append(jobs.reshape(-1, JOB_WORDS))
        return tables, template[0] if is_split else template[0, :0]

    def finish_gradients(self, bindings: WeightArrays) -> None:
        """After the jobs have run, backpropagate through the functions of the weights."""
        if self._computed:
            evaluate_into(self._computed, {**bindings, **self._reduction_arrays})

    def _assign_destination(self, value: Value, destination: np.ndarray) -> None:
        if value in self._reductions and value not in self._reduction_arrays:
            self._reduction_arrays[value] = destination
        elif value.operation == "concat":
            axis = value.attributes.axis
            bounds = np.cumsum([part.shape[axis] for part in value.arguments])[:-1]
            views = np.split(destination, bounds, axis)
            for part, view in zip(value.arguments, views, strict=True):
                self._assign_destination(part, view)
        else:
            self._computed.append((value, destination))

    def _create_template(self, accumulator_count: int) -> tuple[np.ndarray, np.ndarray]:
        """Return the jobs, and whether each block's (left, right) operands are on the tape.

        The jobs are [accumulators, blocks, JOB_WORDS], with offsets in place of operand addresses.
        Unchanged, those of the first accumulator read no rows and write the final result.
        """
        threads_per_accumulator = -(-self._options.max_threads // accumulator_count)
        block_jobs = []
        is_on_tape = []
        for gemm in self._gemms:
            arrays = [self._reduction_arrays[value] for value in gemm.reductions]
            row_addresses = np.concatenate(
                [get_address(array) + array.strides[0] * np.arange(len(array)) for array in arrays]
            )
            for rows, columns in self._split_into_blocks(gemm, threads_per_accumulator):
                destinations = row_addresses[rows] + FLOAT32_BYTES * columns.start
                block_jobs.append(
                    self._create_block_jobs(gemm, rows, columns, destinations, accumulator_count)
                )
                is_on_tape.append((gemm.left.space == TAPE, gemm.right.space == TAPE))
        table = make_job_table(
            jobs[index] for index in range(accumulator_count) for jobs in block_jobs
        )
        template = table.reshape(accumulator_count, len(block_jobs), JOB_WORDS)
        return template, np.array(is_on_tape).reshape(-1, 2)

    def _create_block_jobs(
        self,
        gemm: GradientGemm,
        rows: range,
        columns: range,
        destinations: np.ndarray,
        accumulator_count: int,
    ) -> list[GradientArguments]:
        """Allocate the accumulators of one block, and return a job for each."""
        stride = pad_stride(FLOAT32_BYTES * len(columns))
        accumulators = allocate_aligned(accumulator_count, len(rows), stride // FLOAT32_BYTES)
        self._referenced_memory += [accumulators, destinations]
        zeros_address = get_address(self._zeros)
        is_split = accumulator_count == 2
        return [
            GradientArguments(
                function=self._function,
                row_indices=0,
                row_count=0,
                is_first_chunk=0,
                is_last_chunk=1,
                left=gemm.left.shift(rows.start).offset,
                right=gemm.right.shift(columns.start).offset,
                left_stride=self._row_strides[gemm.left.space],
                right_stride=self._row_strides[gemm.right.space],
                height=len(rows),
                width=len(columns),
                accumulator=get_address(accumulator),
                accumulator_stride=stride,
                addend=get_address(accumulators[1]) if is_split else zeros_address,
                addend_stride=stride if is_split else 0,
                destinations=get_address(destinations),
                zeros=zeros_address,
            )
            for accumulator in accumulators
        ]

    def _split_into_blocks(
        self, gemm: GradientGemm, thread_count: int
    ) -> list[tuple[range, range]]:
        """Return (rows, columns) blocks: at least one for each thread, if the result is large."""
        target = self._options.target
        column_part_count = round_up(-(-gemm.width // MAX_BLOCK_WIDTH), thread_count)
        column_parts = split_evenly(gemm.width, target.panel_columns, column_part_count)
        row_part_count = max(
            -(-gemm.height // MAX_BLOCK_HEIGHT),
            min(thread_count // len(column_parts), gemm.height // _MIN_BLOCK_HEIGHT),
        )
        row_parts = split_evenly(gemm.height, target.tile_rows, row_part_count)
        return list(itertools.product(row_parts, column_parts))
