"""Emit one `VectorLoop` for one row: a flat loop, or a loop nest if it expands or reduces."""

import functools
import itertools
import math
import operator
from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import NamedTuple

from seqmnist.backends.cpu.codegen.dtypes import OperandType
from seqmnist.backends.cpu.codegen.ir_builder import (
    Address,
    Int,
    Variable,
    allocate_on_stack,
    as_int,
    get_target,
    loop,
    widen_vectors,
)
from seqmnist.backends.cpu.codegen.vector import (
    FLOAT,
    Vector,
    as_vector,
    get_vector_type,
    load_splat,
    load_vector,
    loop_over_vectors,
    make_lane_mask,
    select,
    shuffle_lanes,
    store_vector,
)
from seqmnist.backends.cpu.codegen.vector_math import VECTOR_OPERATIONS, generate_uniform
from seqmnist.backends.cpu.program import FLOAT32_BYTES, Instruction, VectorLoop, list_axis_strides
from seqmnist.compiler.primitives import GroupAttributes
from seqmnist.compiler.scan_graph import INPUT_DROPOUT_STREAM

_BLOCK_VECTORS = 8  # of a nest's last axis, unrolled to give a sum independent accumulators
_STRIP_ROWS = 64  # of its second-to-last axis, whose partial sums are kept on the stack
_ACTIVATIONS = ("tanh", "sigmoid", "exp", "softplus")
_MAX_INTERLEAVED_INSTRUCTIONS = 64  # bounds the compile time


class RowContext(NamedTuple):
    addresses: dict[str, Address]  # of the row, in each memory space that the loop accesses
    prefetch_offsets: dict[str, Int]  # from there to the next step's row, in each I/O buffer
    io_row: Int
    sequence_index: Int
    random_key: Int
    direction: Int


class _Reduction(NamedTuple):
    identity: float
    combine: Callable[[Vector, Vector], Vector]


_ROW_REDUCTIONS = {
    "sum": _Reduction(0.0, operator.add),
    "max": _Reduction(-math.inf, lambda a, b: select(a > b, a, b)),
}


class _Position(NamedTuple):
    """One vector of the row."""

    indices: dict[int, Int]  # the index along each axis, by that axis's stride in columns
    lane_count: int | None  # None if all lanes are valid

    def shift_rows(self, origin: _Position, row_stride: int, row: Int | int) -> _Position:
        """Return this position along the last axis, `row` rows after `origin`."""
        indices = origin.indices | {row_stride: origin.indices[row_stride] + row}
        return self._replace(indices=self.indices | indices)

    def compute_column(self, group: GroupAttributes | None = None) -> Int:
        """Return the column in the row; with `group`, in the smaller row of that group."""
        column = as_int(0)
        for stride, index in self.indices.items():
            column += index * (_get_group_stride(group, stride) if group else stride)
        return column


def _get_group_stride(group: GroupAttributes, stride: int) -> int:
    """Map an axis's stride in the full row to that in the smaller row, where it may be 0."""
    if stride < group.inner:
        return stride
    return 0 if stride < group.length * group.inner else stride // group.length


class _Axis(NamedTuple):
    stride: int  # in columns
    size: int


def _loop_over_ranges(size: int, max_count: int) -> Iterator[tuple[Int, int]]:
    """Yield (start, count) to emit a loop over ranges of `max_count`, and then the remainder."""
    aligned_size = size // max_count * max_count
    if aligned_size:
        for start in loop(0, aligned_size, max_count) if size >= 2 * max_count else [as_int(0)]:
            yield start, max_count
    if aligned_size < size:
        yield as_int(aligned_size), size - aligned_size


def _loop_over_blocks(size: int) -> Iterator[list[_Position]]:
    """Emit a loop over the last axis, and yield the positions of each block of vectors."""
    lanes = get_target().lanes
    for start, width in _loop_over_ranges(size, _BLOCK_VECTORS * lanes):
        yield [
            _Position({1: start + offset}, width - offset if width - offset < lanes else None)
            for offset in range(0, width, lanes)
        ]


def emit_vector_loop(vector_loop: VectorLoop, context: RowContext, dtype: OperandType) -> None:
    _LoopEmitter(vector_loop, context, dtype).emit_loop()


class _LoopEmitter:
    def __init__(self, vector_loop: VectorLoop, context: RowContext, dtype: OperandType) -> None:
        self.width = vector_loop.width
        self.instructions = vector_loop.instructions
        self.context = context
        self.dtype = dtype
        self.row_accumulators = {
            instruction: Variable(as_vector(_ROW_REDUCTIONS[instruction.operation].identity))
            for instruction in self.instructions
            if instruction.operation in _ROW_REDUCTIONS
        }
        self.accumulated: set[Instruction] = set()  # reductions that add to their result in memory
        self.reductions = {
            instruction: instruction.group
            for instruction in self.instructions
            if instruction.operation == "reduce" and instruction.group
        }

    def emit_loop(self) -> None:
        groups = [instruction.group for instruction in self.instructions if instruction.group]
        if groups:
            bounds = sorted({self.width}.union(*map(list_axis_strides, groups)))
            axes = [_Axis(stride, bound // stride) for stride, bound in itertools.pairwise(bounds)]
            axes += [_Axis(1, 1), _Axis(2 * self.width, 1)][len(axes) :]
            self._zero_accumulated_results(axes)
            self._emit_nest(axes, {})
        else:
            self._emit_flat_loop()
        for instruction, accumulator in self.row_accumulators.items():
            result = accumulator.get().reduce_lanes(_ROW_REDUCTIONS[instruction.operation].combine)
            store_vector(self._locate_slot(instruction, as_int(0)), result, 1)

    def _emit_flat_loop(self) -> None:
        """Interleave several vectors if the body is a chain of activations, as an LSTM's is.

        The CPU cannot overlap such long iterations by itself. A row reduction is excluded, because
        its order of summation depends on the lane count.
        """
        activation_count = sum(entry.operation in _ACTIVATIONS for entry in self.instructions)
        is_short = len(self.instructions) <= _MAX_INTERLEAVED_INSTRUCTIONS
        interleaved_width = 0
        if activation_count > 1 and is_short and not self.row_accumulators:
            with widen_vectors(get_target().interleave_count):
                interleaved_width = self.width - self.width % get_target().lanes
                self._emit_columns(0, interleaved_width)
        self._emit_columns(interleaved_width, self.width)

    def _emit_columns(self, start: int, stop: int) -> None:
        lanes = get_target().lanes
        for offset, count in _loop_over_ranges(stop - start, lanes):
            self._emit_vectors([_Position({1: offset + start}, count % lanes or None)])

    def _zero_accumulated_results(self, axes: list[_Axis]) -> None:
        """A reduction over an axis outside one strip visits its result more than once."""
        outer_axes = axes[2:] if axes[1].size <= _STRIP_ROWS else axes[1:]
        for instruction, group in self.reductions.items():
            if not all(_get_group_stride(group, axis.stride) for axis in outer_axes):
                self.accumulated.add(instruction)
                for column, count in loop_over_vectors(as_int(group.outer * group.inner)):
                    store_vector(self._locate_slot(instruction, column), as_vector(0.0), count)

    def _emit_nest(self, axes: list[_Axis], outer_indices: dict[int, Int]) -> None:
        """Emit loops over `axes`, which are ordered from the last axis to the first."""
        if len(axes) > 2:
            for index in loop(axes[-1].size):
                self._emit_nest(axes[:-1], outer_indices | {axes[-1].stride: index})
            return
        columns, rows = axes
        for start_row, row_count in _loop_over_ranges(rows.size, _STRIP_ROWS):
            origin = _Position(outer_indices | {rows.stride: start_row}, None)
            self._emit_strip(origin, rows._replace(size=row_count), columns.size)

    def _emit_strip(self, origin: _Position, rows: _Axis, width: int) -> None:
        """Emit a matrix of `rows` by `width` columns, with the loop over the rows innermost.

        A sum over the rows, such as `q @ S`, therefore stays in registers. A sum over the columns
        keeps one vector for each row, and the lanes of several rows are then added at once.
        """
        target = get_target()
        column_sums = []
        totals = {}
        row_sums = {}
        for instruction, group in self.reductions.items():
            keeps_rows = rows.size > 1 and _get_group_stride(group, rows.stride)
            if not _get_group_stride(group, 1) and keeps_rows:
                row_sums[instruction] = allocate_on_stack(get_vector_type(FLOAT), rows.size)
            elif not _get_group_stride(group, 1):
                totals[instruction] = Variable(as_vector(0.0))
            elif not keeps_rows:
                column_sums.append(instruction)
        is_single_block = width <= _BLOCK_VECTORS * target.lanes
        for buffer in () if is_single_block else row_sums.values():
            for row in loop(rows.size):
                store_vector(buffer + row * target.vector_bytes, as_vector(0.0))

        for block in _loop_over_blocks(width):
            accumulators = {key: [Variable(as_vector(0.0)) for _ in block] for key in column_sums}
            for row in loop(rows.size):
                positions = [position.shift_rows(origin, rows.stride, row) for position in block]
                for instruction, terms in self._emit_vectors(positions).items():
                    if instruction in accumulators:
                        for accumulator, term in zip(accumulators[instruction], terms, strict=True):
                            accumulator.set(accumulator.get() + term)
                    elif instruction in totals:
                        totals[instruction].set(
                            totals[instruction].get() + _add_terms(terms, block)
                        )
                    elif instruction in row_sums:
                        address = row_sums[instruction] + row * target.vector_bytes
                        previous = None if is_single_block else load_vector(address)
                        store_vector(address, _add_terms(terms, block, previous))
                    else:
                        for position, term in zip(positions, terms, strict=True):
                            self._store_sum(instruction, position, term)
            for instruction, variables in accumulators.items():
                for position, variable in zip(block, variables, strict=True):
                    self._store_sum(
                        instruction, position.shift_rows(origin, rows.stride, 0), variable.get()
                    )

        for instruction, total in totals.items():
            result = total.get().reduce_lanes(operator.add)
            self._store_sum(instruction, origin._replace(lane_count=1), result)
        for instruction, buffer in row_sums.items():
            for start, count in _loop_over_ranges(rows.size, target.lanes):
                vectors = [
                    load_vector(buffer + (start + min(lane, count - 1)) * target.vector_bytes)
                    for lane in range(target.lanes)
                ]
                position = _Position({}, count if count < target.lanes else None)
                self._store_sum(
                    instruction,
                    position.shift_rows(origin, rows.stride, start),
                    _sum_each_vector(vectors),
                )

    def _store_sum(self, instruction: Instruction, position: _Position, result: Vector) -> None:
        address = self._locate_slot(instruction, position.compute_column(instruction.group))
        if instruction in self.accumulated:
            result += load_vector(address, position.lane_count)
        store_vector(address, result, position.lane_count)

    def _locate_slot(self, instruction: Instruction, column: Int) -> Address:
        """Return the address of `column`. In an I/O buffer, also prefetch it for the next step."""
        slot = instruction.slot
        assert slot is not None
        address = self.context.addresses[slot.space] + column * slot.itemsize + slot.offset
        if slot.space in self.context.prefetch_offsets:
            (address + self.context.prefetch_offsets[slot.space]).prefetch()
        return address

    def _emit_vectors(self, positions: list[_Position]) -> dict[Instruction, list[Vector]]:
        """Emit the loop body for `positions`, which differ only along the last axis.

        Return the operands of each "reduce", for the caller to accumulate.
        """
        reduced_terms = defaultdict(list)
        splats: dict[Instruction, Vector] = {}
        for position in positions:
            column = position.compute_column()
            lane_count = position.lane_count
            results: dict[int, Vector] = {}
            for index, instruction in enumerate(self.instructions):
                operands = [results[argument] for argument in instruction.arguments]
                match instruction.operation:
                    case "load":
                        address = self._locate_slot(instruction, column)
                        results[index] = load_vector(address, lane_count)
                    case "splat":
                        results[index] = load_splat(self._locate_slot(instruction, as_int(0)))
                    case "expand":
                        results[index] = self._emit_expand(instruction, position, splats)
                    case "uniform":
                        results[index] = self._emit_uniform(instruction, column)
                    case "store":
                        is_float32 = instruction.slot and instruction.slot.itemsize == FLOAT32_BYTES
                        store = store_vector if is_float32 else self.dtype.store
                        store(self._locate_slot(instruction, column), operands[0], lane_count)
                    case "reduce":
                        reduced_terms[instruction].append(operands[0])
                    case "sum" | "max":
                        identity, combine = _ROW_REDUCTIONS[instruction.operation]
                        operand = _mask_lanes(operands[0], lane_count, identity)
                        accumulator = self.row_accumulators[instruction]
                        accumulator.set(combine(accumulator.get(), operand))
                    case operation:
                        results[index] = VECTOR_OPERATIONS[operation](*operands)
        return reduced_terms

    def _emit_expand(
        self, instruction: Instruction, position: _Position, splats: dict[Instruction, Vector]
    ) -> Vector:
        """A value that is constant along the last axis is loaded once, and kept in `splats`."""
        if instruction in splats:
            return splats[instruction]
        group = instruction.group
        assert group is not None
        address = self._locate_slot(instruction, position.compute_column(group))
        if _get_group_stride(group, 1):
            return load_vector(address, position.lane_count)
        return splats.setdefault(instruction, load_splat(address))

    def _emit_uniform(self, instruction: Instruction, column: Int) -> Vector:
        """The samples depend on the seed, layer, stream, direction and position, not the thread."""
        context = self.context
        key = context.random_key + instruction.stream * 0x632BE5AB
        if instruction.stream != INPUT_DROPOUT_STREAM:
            key += context.direction * 0x2C1B3C6D
        row = context.sequence_index if instruction.per_sequence else context.io_row
        return generate_uniform(key, row * self.width + column)


def _add_terms(terms: list[Vector], block: list[_Position], start: Vector | None = None) -> Vector:
    """Return the lanewise sum of `start` and `terms`, of which only the last may be partial."""
    terms = [*terms[:-1], _mask_lanes(terms[-1], block[-1].lane_count, 0.0)]
    return functools.reduce(operator.add, terms if start is None else [start, *terms])


def _sum_each_vector(vectors: list[Vector]) -> Vector:
    """Return a vector whose lane i is the sum of `vectors[i]`. There is one vector per lane."""
    lanes = len(vectors)
    while distance := len(vectors) // 2:
        selected = [lane + lanes * bool(lane & distance) for lane in range(lanes)]
        exchanged = [index ^ distance for index in selected]
        vectors = [
            Vector(shuffle_lanes(first.value, second.value, selected))
            + Vector(shuffle_lanes(first.value, second.value, exchanged))
            for first, second in zip(vectors[:distance], vectors[distance:], strict=True)
        ]
    return vectors[0]


def _mask_lanes(vector: Vector, lane_count: int | None, fill_value: float) -> Vector:
    return select(make_lane_mask(lane_count), vector, fill_value) if lane_count else vector
