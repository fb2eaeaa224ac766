"""Emit the loop over time: a `Program`, run over a range of steps for one shard of the batch."""

import itertools
from collections.abc import Iterable
from typing import Any, NamedTuple

from seqmnist.backends.cpu.codegen.dtypes import OperandType
from seqmnist.backends.cpu.codegen.gemm import GemmArguments
from seqmnist.backends.cpu.codegen.ir_builder import (
    Address,
    Int,
    IntField,
    PointerField,
    Variable,
    as_int,
    call_job,
    get_target,
    load_arguments,
    loop,
    store_arguments,
    when,
)
from seqmnist.backends.cpu.codegen.vector_loop import RowContext, emit_vector_loop
from seqmnist.backends.cpu.codegen.work_stealing import split_work
from seqmnist.backends.cpu.program import (
    BLOCK,
    CHECKPOINT,
    FLOAT32_BYTES,
    HISTORY,
    INVARIANT,
    NEXT_HISTORY,
    RING,
    SCRATCH,
    TAPE,
    Matmul,
    Program,
    Segment,
    Stage,
    VectorLoop,
)

MIN_SHARD_ROWS = 3  # a GEMM with fewer rows is bound by loading the weights, and is no faster
_MIN_SPLIT_COST = 8_000_000  # multiply-adds that must remain for a shard to be split
_L1_BYTES = 32 * 1024
_TILE_BYTES = 256 * 1024  # of the block space, which stays in the L2 cache between segments


class PassArguments(NamedTuple):
    """What all shards of a pass share. An address and a row stride for each I/O buffer follow."""

    gemm: PointerField  # the function
    matrices: PointerField  # the address of each packed matrix
    invariants: PointerField
    scratch: PointerField
    tape: PointerField  # 0 if there is no backward pass
    checkpoints: PointerField  # [blocks, B] rows
    history: PointerField  # [B, block_steps] rows, of which a job reuses its first few
    block: PointerField  # likewise
    batch_size: IntField  # B
    step_count: IntField  # T
    active_counts: PointerField  # these four arrays are described in BatchPartition
    tape_starts: PointerField
    order: PointerField
    start_rows: PointerField
    direction: IntField  # the I/O rows from one step to the next; negative in reverse
    seed: PointerField  # one word, so that a bound queue can run with another seed
    layer_index: IntField


class ShardArguments(NamedTuple):
    function: PointerField
    pass_arguments: PointerField
    ring: PointerField  # the address that row 0 of the tape would have in the ring
    shard_index: IntField
    first_sequence: IntField  # an index into the sorted batch
    first_scratch_row: IntField
    start_step: IntField
    stop_step: IntField
    start_row: IntField  # the rows of the shard that this job runs
    stop_row: IntField


class _Job(NamedTuple):
    """A range of rows and steps of a shard, with the memory that it uses."""

    program: Program
    dtype: OperandType
    shared: PassArguments
    shard: ShardArguments
    history: Address
    block: Address

    def restrict_bounds(self, **bounds: Int) -> _Job:
        return self._replace(shard=self.shard._replace(**bounds))

    def count_rows(self, step: Int) -> Int:
        """Return the number of the job's sequences that are active at `step`."""
        table_row = self.shard.shard_index * self.shared.step_count
        active_count = self.shared.active_counts[table_row + step]
        return (active_count.minimum(self.shard.stop_row) - self.shard.start_row).maximum(0)

    def loop_over_rows(self, max_count: int) -> Iterable[_Job]:
        """Emit a loop over parts of the job, which have at most `max_count` rows each."""
        row_count = self.count_rows(self.shard.start_step)
        part_count = row_count.ceil_divide(max_count)
        for index in loop(part_count):
            yield self.restrict_bounds(
                start_row=self.shard.start_row + index * row_count // part_count,
                stop_row=self.shard.start_row + (index + 1) * row_count // part_count,
            )

    def loop_over_steps(self) -> Iterable[Int]:
        """Emit a loop over the steps of one block, in the order of the pass."""
        start = self.shard.start_step
        stop = self.shard.stop_step
        for index in loop(stop - start) if self.program.block_steps > 1 else [0]:
            yield stop - 1 - index if self.program.is_backward else start + index


def emit_scan(arguments: Address, program: Program, dtype: OperandType) -> None:
    shard = load_arguments(ShardArguments, arguments)
    shared = load_arguments(PassArguments, shard.pass_arguments)
    block_steps = program.block_steps
    first_row = (shard.first_sequence + shard.start_row) * shared.step_count.minimum(block_steps)
    history = shared.history + first_row * program.row_strides[CHECKPOINT]
    block_memory = shared.block + first_row * program.row_strides[BLOCK]
    job = _Job(program, dtype, shared, shard, history, block_memory)
    stop_row = Variable(shard.stop_row)  # decreases when rows are split off to another thread

    runs_prologue = shard.start_step.equals(0)
    runs_epilogue = shard.stop_step.equals(shared.step_count)
    if program.is_backward:
        runs_prologue, runs_epilogue = runs_epilogue, runs_prologue
    with when(runs_prologue):
        _StepEmitter(job, None).emit_stages(program.prologue)
    start_block = shard.start_step // block_steps
    stop_block = shard.stop_step.ceil_divide(block_steps)
    for iteration in loop(stop_block - start_block):
        index = stop_block - 1 - iteration if program.is_backward else start_block + iteration
        start_step = (index * block_steps).maximum(shard.start_step)
        stop_step = ((index + 1) * block_steps).minimum(shard.stop_step)
        remaining = shard._replace(stop_row=stop_row.get())
        block = job.restrict_bounds(
            start_step=start_step, stop_step=stop_step, stop_row=stop_row.get()
        )
        _emit_block(block)
        if program.is_backward:
            remaining = remaining._replace(stop_step=start_step)
        else:
            remaining = remaining._replace(start_step=stop_step)
        row_count = block.count_rows(start_step)
        remaining_cost = row_count * (remaining.stop_step - remaining.start_step) * program.cost
        should_split = (row_count > 2 * MIN_SHARD_ROWS - 1) & (remaining_cost > _MIN_SPLIT_COST)
        second_half = remaining._replace(start_row=remaining.start_row + row_count // 2)
        with split_work(arguments, second_half, should_split):
            stop_row.set(second_half.start_row)
    with when(runs_epilogue):
        _StepEmitter(job.restrict_bounds(stop_row=stop_row.get()), None).emit_stages(
            program.epilogue
        )


def _emit_block(job: _Job) -> None:
    """Emit all segments for the steps of one block, a tile of sequences at a time."""
    program = job.program
    if len(program.segments) == 1:
        _emit_segment(job, job, program.segments[0])
        return
    tile_rows = _TILE_BYTES // (program.block_steps * program.row_strides[BLOCK])
    for tile in job.loop_over_rows(max(tile_rows, MIN_SHARD_ROWS)):
        block_row_count = Variable(as_int(0))
        for step in tile.loop_over_steps():
            block_row_count.set(block_row_count.get() + tile.count_rows(step))
        for segment in program.segments:
            stages: list[Any] = segment.stages
            if isinstance(stages[0], Matmul):
                emitter = _StepEmitter(tile, tile.shard.start_step)
                emitter.emit_matmuls(stages, block_row_count.get())
            else:
                for group in tile.loop_over_rows(_count_cached_rows(stages)):
                    _emit_segment(group, tile, segment)


def _emit_segment(group: _Job, tile: _Job, segment: Segment) -> None:
    """Run the rows of `group` through the block. The block space has the active rows of `tile`."""
    program = group.program
    start_step = group.shard.start_step
    if segment.checkpoint:
        _StepEmitter(group, start_step).emit_stages(segment.checkpoint)
    if segment.replay:
        for step in loop(start_step - start_step % program.block_steps, group.shard.stop_step - 1):
            _StepEmitter(group, step, is_replay=True).emit_stages(segment.replay)
    block_row = Variable(group.shard.start_row - tile.shard.start_row)
    for step in group.loop_over_steps():
        block = group.block + block_row.get() * program.row_strides[BLOCK]
        _StepEmitter(group._replace(block=block), step).emit_stages(segment.stages)
        block_row.set(block_row.get() + tile.count_rows(step))


def _count_cached_rows(loops: list[VectorLoop]) -> int:
    """Return the number of rows for which all slots of `loops` fit the L1 cache."""
    slot_widths = {
        instruction.slot: vector_loop.width
        for vector_loop in loops
        for instruction in vector_loop.instructions
    }
    return max(1, _L1_BYTES // (FLOAT32_BYTES * sum(slot_widths.values())))


class _StepEmitter:
    """Emits stages for the active rows of one `step`; if it is None, for all rows of the job."""

    def __init__(self, job: _Job, step: Int | None, is_replay: bool = False) -> None:
        self.job = job
        self.program = program = job.program
        self.shared = shared = job.shared
        self.shard = shard = job.shard
        self.is_per_sequence = step is None
        self.step = as_int(0) if step is None else step
        self.step_increment = -1 if program.is_backward and not is_replay else 1
        table_row = shard.shard_index * shared.step_count
        self.row_count = job.count_rows(self.step)
        self.first_sequence = shard.first_sequence + shard.start_row
        self.first_tape_row = shared.tape_starts[table_row + self.step] + shard.start_row
        next_step = (self.step + self.step_increment).maximum(0).minimum(shared.step_count - 1)
        self.next_tape_row = shared.tape_starts[table_row + next_step] + shard.start_row

    def emit_stages(self, stages: list[Stage]) -> None:
        with when(self.row_count > 0):
            groups: Any = itertools.groupby(stages, type)
            for stage_type, group in groups:
                if stage_type is Matmul:
                    self.emit_matmuls(list(group), self.row_count)
                else:
                    self._emit_loops(list(group))

    def emit_matmuls(self, matmuls: list[Matmul], row_count: Int) -> None:
        """Each GEMM also prefetches part of the next step's tape rows, according to its cost."""
        all_matmuls = [stage for stage in self.program.body if isinstance(stage, Matmul)]
        costs = (matmul.depth * matmul.width for matmul in all_matmuls)
        cost_bounds = list(itertools.accumulate(costs, initial=0))
        space = matmuls[0].result.space
        scratch = self.locate_row(space, as_int(0))
        scratch_stride = self.program.row_strides[space]
        tape_stride = self.program.row_strides[TAPE]
        next_rows = self.shared.tape + self.next_tape_row * tape_stride
        next_bytes = (self.row_count * tape_stride).where(self.shared.tape.as_int() > 0, 0)
        for matmul in matmuls:
            index = all_matmuls.index(matmul)
            prefetch_start = next_bytes * cost_bounds[index] // cost_bounds[-1]
            prefetch_stop = next_bytes * cost_bounds[index + 1] // cost_bounds[-1]
            arguments = GemmArguments(
                function=self.shared.gemm,
                rows=row_count,
                depth=matmul.depth // self.job.dtype.elements_per_word,
                vectors=get_target().count_vectors(matmul.width),
                a=scratch + matmul.operand.offset,
                a_row_stride=scratch_stride,
                a_depth_stride=FLOAT32_BYTES,
                b=self.shared.matrices[matmul.matrix_index].as_address(),
                initial=self.shared.invariants + matmul.bias.offset,
                initial_stride=0,
                c=scratch + matmul.result.offset,
                c_stride=scratch_stride,
                reverse_panels=self.step % 2,
                prefetch=(next_rows + prefetch_start).where(next_bytes > 0, scratch),
                prefetch_bytes=prefetch_stop - prefetch_start,
            )
            if matmul.group_lengths:
                source = matmul.unquantized_operand
                arguments = arguments._replace(
                    group_lengths=store_arguments(matmul.group_lengths),
                    unquantized_a=scratch + source.offset if source else 0,
                )
            call_job(arguments)

    def _emit_loops(self, loops: list[VectorLoop]) -> None:
        """Run all `loops` on a block of rows that fits the L1 cache, before the next block."""
        block_rows = _count_cached_rows(loops)
        for start_row in loop(0, self.row_count, block_rows):
            for vector_loop in loops:
                for row in loop(start_row, (start_row + block_rows).minimum(self.row_count)):
                    self._emit_row(vector_loop, row)

    def locate_row(self, space: str, row: Int) -> Address:
        """Return the address in memory space `space` of the active row with index `row`."""
        if space == INVARIANT:
            return self.shared.invariants
        if space == SCRATCH:
            scratch_row = self.shard.first_scratch_row + self.shard.start_row + row
            return self.shared.scratch + scratch_row * self.program.row_strides[space]
        if space == BLOCK:
            return self.job.block + row * self.program.row_strides[space]
        if space in (TAPE, RING):
            base = self.shared.tape if space == TAPE else self.shard.ring
            return base + (self.first_tape_row + row) * self.program.row_strides[space]
        if space in (CHECKPOINT, HISTORY, NEXT_HISTORY):
            return self._locate_carries(space, row)
        base, row_stride = self.load_io_buffer(space)
        return base + self.compute_io_row(row) * row_stride

    def _locate_carries(self, space: str, row: Int) -> Address:
        """At the first step of a block, the history is the checkpoint itself."""
        shared = self.shared
        block_steps = self.program.block_steps
        stride = self.program.row_strides[CHECKPOINT]
        checkpoint_row = self.step // block_steps * shared.batch_size + self.first_sequence + row
        checkpoint = shared.checkpoints + checkpoint_row * stride
        if space == CHECKPOINT:
            return checkpoint
        index = self.step % block_steps + int(space == NEXT_HISTORY)
        history = self.job.history + (row * shared.step_count.minimum(block_steps) + index) * stride
        return history.where(index > 0, checkpoint)

    def load_io_buffer(self, name: str) -> tuple[Address, Int]:
        """Return the address and the row stride of an I/O buffer."""
        index = len(PassArguments._fields) + 2 * self.program.io_buffers.index(name)
        return self.shard.pass_arguments[index].as_address(), self.shard.pass_arguments[index + 1]

    def compute_io_row(self, row: Int) -> Int:
        """Return the index in the I/O buffers of the active row with index `row`."""
        start_rows = self.shared.order if self.is_per_sequence else self.shared.start_rows
        return start_rows[self.first_sequence + row] + self.shared.direction * self.step

    def _emit_row(self, vector_loop: VectorLoop, row: Int) -> None:
        shared = self.shared
        slots = [instruction.slot for instruction in vector_loop.instructions]
        spaces = sorted({slot.space for slot in slots if slot})
        prefetch_offsets = {
            space: self.load_io_buffer(space)[1] * shared.direction * self.step_increment
            for space in spaces
            if space in self.program.io_buffers and not self.is_per_sequence
        }
        if len(self.program.segments) > 1:  # no GEMM runs between two steps
            row_offset = self.next_tape_row - self.first_tape_row
            for space in (TAPE, RING):
                prefetch_offsets[space] = row_offset * self.program.row_strides[space]
        context = RowContext(
            addresses={space: self.locate_row(space, row) for space in spaces},
            prefetch_offsets=prefetch_offsets,
            io_row=self.compute_io_row(row),
            sequence_index=shared.order[self.first_sequence + row],
            random_key=shared.seed[0] + shared.layer_index * 0x7FEB352D,
            direction=shared.direction,
        )
        emit_vector_loop(vector_loop, context, self.job.dtype)
