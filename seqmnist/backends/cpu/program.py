"""The lowered form of a scan: a list of matmuls and vector loops over slots in memory."""

import bisect
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

from seqmnist.compiler.primitives import GroupAttributes

CACHE_LINE_BYTES = 64  # also the size of the widest vector
FLOAT32_BYTES = 4
BFLOAT16_BYTES = 2

# Memory spaces. Any other space name is an I/O buffer of the scan graph, such as "x" or "y".
SCRATCH = "scratch"  # one row per sequence, reused at every step; it holds the carries
BLOCK = "block"  # one row per step of a block: the temporaries that pass between segments
TAPE = "tape"  # one row per step of each sequence: the activations saved for the backward pass
RING = "ring"  # like the tape, for one chunk of steps: backward values that weight gradients read
INVARIANT = "invariant"  # a single row: biases, gains and constants
# These three have one layout, which holds the checkpointed carries.
CHECKPOINT = "checkpoint"  # one row per sequence, for each block of steps
HISTORY = "history"  # the replayed carries before the current step
NEXT_HISTORY = "next_history"  # the replayed carries after it
INTERNAL_SPACES = {SCRATCH, BLOCK, TAPE, RING, INVARIANT, CHECKPOINT, HISTORY, NEXT_HISTORY}


class Slot(NamedTuple):
    """A byte offset in each row of a memory space."""

    space: str
    offset: int
    itemsize: int = FLOAT32_BYTES

    def shift(self, columns: int) -> Slot:
        return self._replace(offset=self.offset + columns * self.itemsize)


class Allocation(NamedTuple):
    slot: Slot
    width: int


class SlotAllocator:
    """A bump allocator for the row layout of one memory space."""

    def __init__(self, space: str) -> None:
        self.space = space
        self.used_bytes = 0
        self._allocations: list[Allocation] = []

    def allocate(self, width: int, itemsize: int = FLOAT32_BYTES) -> Slot:
        """Return a new slot. Unless `width` is 1, it occupies whole cache lines."""
        alignment = FLOAT32_BYTES if width == 1 else CACHE_LINE_BYTES
        slot = Slot(self.space, round_up(self.used_bytes, alignment), itemsize)
        self.used_bytes = slot.offset + round_up(width * itemsize, alignment)
        self._allocations.append(Allocation(slot, width))
        return slot

    def find_allocation(self, slot: Slot) -> Allocation:
        """Return the allocation that contains the offset of `slot`."""
        index = bisect.bisect(self._allocations, slot.offset, key=lambda item: item.slot.offset)
        return self._allocations[index - 1]

    @property
    def row_stride(self) -> int:
        return pad_stride(self.used_bytes)


class Instruction(NamedTuple):
    """One instruction of a loop body. `arguments` are the indices of earlier instructions.

    `operation` is an elementwise primitive, or one of:

    - load, store: one vector at `slot`;
    - splat: load the scalar at `slot` into every lane;
    - sum, max: reduce over the whole row, and store the scalar at `slot`;
    - expand: load the smaller row at `slot`, repeated according to `group`;
    - reduce: sum according to `group`, into the smaller row at `slot`;
    - uniform: random samples from `stream`.
    """

    operation: str
    arguments: tuple[int, ...] = ()
    slot: Slot | None = None
    stream: int = 0
    per_sequence: bool = False
    group: GroupAttributes | None = None


class VectorLoop(NamedTuple):
    """Runs `instructions` on each vector of `width` columns, in each row."""

    width: int
    instructions: list[Instruction]


class Matmul(NamedTuple):
    """result = bias + operand @ matrices[matrix_index], for all rows at once."""

    matrix_index: int
    operand: Slot
    depth: int  # the columns of `operand`
    bias: Slot
    result: Slot
    width: int  # the columns of `result`
    # For int16 only.
    group_lengths: tuple[int, ...] = ()
    unquantized_operand: Slot | None = None  # if set, it is first quantized into `operand`


Stage = VectorLoop | Matmul


class Segment(NamedTuple):
    """A part of a step. It runs through all steps of a block before the next segment starts."""

    stages: list[Stage]
    checkpoint: list[Stage]  # forward: saves its checkpointed carries before the block
    replay: list[Stage]  # backward: recomputes one step of the checkpointed carries that it reads


class Program(NamedTuple):
    """One pass. `segments` access per-step I/O buffers, and the other stages per-sequence ones."""

    prologue: list[Stage]  # initializes the carries
    segments: list[Segment]  # run once per step
    epilogue: list[Stage]  # writes the final outputs
    block_steps: int  # blocks start at multiples of this
    row_strides: dict[str, int]  # in bytes, by memory space
    io_buffers: list[str]
    is_backward: bool  # whether it runs from the last step to the first

    @property
    def body(self) -> list[Stage]:
        return [stage for segment in self.segments for stage in segment.stages]

    @property
    def has_checkpoints(self) -> bool:
        return any(segment.checkpoint or segment.replay for segment in self.segments)

    @property
    def cost(self) -> int:
        """The approximate cost of one row of one step, in GEMM multiply-adds."""
        return sum(
            8 * stage.width * len(stage.instructions)
            if isinstance(stage, VectorLoop)
            else stage.width * stage.depth
            for stage in self.body
        )


def list_slots(stages: Iterable[Stage]) -> list[Slot]:
    """Return the slots that `stages` load or store."""
    return [
        field
        for stage in stages
        for holder in (stage.instructions if isinstance(stage, VectorLoop) else [stage])
        for field in holder
        if isinstance(field, Slot)
    ]


def replace_slots(stage: Stage, replace_slot: Callable[[Slot], Slot]) -> Stage:
    """Return `stage` with `replace_slot` applied to each of its slots."""

    def replace_fields(holder: Any) -> Any:
        return holder._make(
            replace_slot(field) if isinstance(field, Slot) else field for field in holder
        )

    if isinstance(stage, VectorLoop):
        return stage._replace(instructions=list(map(replace_fields, stage.instructions)))
    matmul: Matmul = replace_fields(stage)
    return matmul


def list_io_buffers(stages: list[Stage]) -> list[str]:
    """Return the sorted names of the I/O buffers that `stages` access."""
    return sorted({slot.space for slot in list_slots(stages)} - INTERNAL_SPACES)


def list_axis_strides(group: GroupAttributes) -> set[int]:
    """Return the column strides at which a loop nest over `group` needs a loop."""
    return {1, group.inner, group.length * group.inner}


def round_up(size: int, multiple: int) -> int:
    return -(-size // multiple) * multiple


def pad_stride(row_bytes: int) -> int:
    """Round up to an odd number of cache lines, so that rows map to different cache sets."""
    return round_up(row_bytes, CACHE_LINE_BYTES) | CACHE_LINE_BYTES
