"""Compute the loop invariants of a pass from the weights, and pack its matrices."""

import itertools
from collections.abc import Iterator, Mapping

import numpy as np

from seqmnist.backends.cpu.codegen.packing import PackArguments, emit_pack, emit_pack_transposed
from seqmnist.backends.cpu.options import CpuOptions
from seqmnist.backends.cpu.program import FLOAT32_BYTES
from seqmnist.backends.cpu.runtime.buffers import allocate_aligned, get_address
from seqmnist.backends.cpu.runtime.thread_pool import make_job_table
from seqmnist.backends.cpu.scheduler import LoopInvariants
from seqmnist.compiler.interpreter import NUMPY_OPERATIONS, evaluate_graph
from seqmnist.compiler.ir import Value, topological_sort

WeightArrays = Mapping[Value, np.ndarray]  # contiguous float32, with the shapes of the keys

_FLOATS_PER_JOB = 1 << 15
_SOURCE_INDEX = PackArguments._fields.index("source")


class PackedWeights:
    """The invariant row and the packed matrices of one pass.

    Packing reads the weights in place, including their slices and transposes.
    """

    def __init__(self, invariants: LoopInvariants, options: CpuOptions) -> None:
        self._options = options
        self._row = allocate_aligned(invariants.allocator.used_bytes // FLOAT32_BYTES, zeros=True)
        self.row_address = get_address(self._row)
        self._computed: list[tuple[Value, np.ndarray]] = [  # each value, and its destination
            (value, self._row[None, slot.offset // FLOAT32_BYTES :][:, : value.width])
            for value, slot in invariants.row_slots.items()
        ]
        self._source_arrays: dict[Value, np.ndarray] = {}
        self._weight_jobs: dict[Value, slice] = {}  # the rows of the job table that read each
        self._panels: list[np.ndarray] = []
        self._jobs = make_job_table(self._plan_packing(invariants))
        self._matrix_addresses = np.array(list(map(get_address, self._panels)) or [0], np.int64)
        self.matrices_address = get_address(self._matrix_addresses)

        constants = [entry for entry in self._computed if not _depends_on_weights(entry[0])]
        self._computed = [entry for entry in self._computed if _depends_on_weights(entry[0])]
        evaluate_into(constants, {})

    def update_invariants(self, weights: WeightArrays) -> None:
        """Compute the invariant row, and the matrices that are functions of `weights`."""
        evaluate_into(self._computed, weights)

    def create_pack_jobs(self, weights: WeightArrays) -> np.ndarray:
        """Return the jobs that pack the matrices. They must run after `update_invariants`."""
        jobs = self._jobs.copy()
        for weight, rows in self._weight_jobs.items():
            jobs[rows, _SOURCE_INDEX] += get_address(weights[weight])
        return jobs

    def _plan_packing(self, invariants: LoopInvariants) -> list[PackArguments]:
        """Allocate the panels. The source of a job that reads a weight is an offset into it."""
        target = self._options.target
        elements_per_word = self._options.dtype.elements_per_word
        jobs_by_source: dict[Value, list[PackArguments]] = {}
        for blocks, depth, width in invariants.matrices:
            word_count = depth // elements_per_word
            panel_count = -(-width // target.panel_columns)
            panels = allocate_aligned(panel_count, word_count, target.panel_columns)
            self._panels.append(panels)
            for start_row, block in blocks:
                source, view = self._resolve_view(block)
                destination = get_address(panels[:, start_row // elements_per_word :])
                panel_stride = word_count * target.panel_row_bytes
                block_jobs = self._split_block(view, destination, panel_stride)
                jobs_by_source.setdefault(source, []).extend(block_jobs)
        jobs: list[PackArguments] = []
        for source, source_jobs in jobs_by_source.items():
            base = 0
            if source.operation == "weight":
                base = get_address(self._source_arrays.pop(source))
                self._weight_jobs[source] = slice(len(jobs), len(jobs) + len(source_jobs))
            jobs += [job._replace(source=job.source - base) for job in source_jobs]
        return jobs

    def _resolve_view(self, value: Value) -> tuple[Value, np.ndarray]:
        """Return the value that `value` is a slice or transpose of, and the matching array view."""
        if value.operation in ("slice", "transpose"):
            source, view = self._resolve_view(value.arguments[0])
            return source, NUMPY_OPERATIONS[value.operation](view, *value.attributes)
        if value not in self._source_arrays:  # for a weight, it only provides offsets and strides
            self._source_arrays[value] = allocate_aligned(*value.shape)
            if value.operation != "weight":
                self._computed.append((value, self._source_arrays[value]))
        return value, self._source_arrays[value]

    def _split_block(
        self, block: np.ndarray, destination: int, panel_stride: int
    ) -> Iterator[PackArguments]:
        """Yield jobs that each read contiguous memory: rows, or the columns of a transpose.

        The scale of an int16 column depends on all of its rows, so those jobs take whole columns.
        """
        target = self._options.target
        row_count, column_count = block.shape
        job_count = block.size // _FLOATS_PER_JOB
        is_row_major = block.strides[1] == FLOAT32_BYTES
        function = self._options.compile_kernel(emit_pack if is_row_major else emit_pack_transposed)
        if is_row_major and not self._options.dtype.is_quantized:
            for rows in split_evenly(row_count, 2, job_count):
                part = block[rows.start : rows.stop]
                word_index = rows.start // self._options.dtype.elements_per_word
                start = destination + word_index * target.panel_row_bytes
                yield PackArguments(
                    function,
                    get_address(part),
                    block.strides[0],
                    len(rows),
                    column_count,
                    start,
                    panel_stride,
                )
        else:
            for columns in split_evenly(column_count, target.panel_columns, job_count):
                part = block[:, columns.start : columns.stop]
                start = destination + columns.start // target.panel_columns * panel_stride
                yield PackArguments(
                    function,
                    get_address(part),
                    block.strides[0 if is_row_major else 1],
                    row_count,
                    len(columns),
                    start,
                    panel_stride,
                )


def _depends_on_weights(value: Value) -> bool:
    return any(dependency.operation == "weight" for dependency in topological_sort([value]))


def evaluate_into(assignments: list[tuple[Value, np.ndarray]], bindings: WeightArrays) -> None:
    """Evaluate the value of each (value, destination) pair with NumPy, and copy it there."""
    computed = [value for value, _ in assignments if value not in bindings]
    if computed:
        with np.errstate(all="ignore"):  # divergence is reported through the loss
            results = evaluate_graph(computed, bindings, NUMPY_OPERATIONS)
        bindings = {**bindings, **dict(zip(computed, results, strict=True))}
    for value, destination in assignments:
        destination[...] = bindings[value]


def split_evenly(size: int, alignment: int, part_count: int) -> list[range]:
    """Split `range(size)` into at most `part_count` ranges, at multiples of `alignment`."""
    unit_count = -(-size // alignment)
    part_count = max(1, min(part_count, unit_count))
    bounds = (
        min(size, index * unit_count // part_count * alignment) for index in range(part_count + 1)
    )
    return list(itertools.starmap(range, itertools.pairwise(bounds)))
