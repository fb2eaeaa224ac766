"""Scheduling, loop fusion and buffer allocation: from a graph to the stages of a `Program`.

Elementwise operations stay in registers. A value is stored only if a later stage reads it with
another access pattern: as a matmul operand, through a slice, or as a per-row scalar. Each value is
stored as early as possible, and stores of equal level and width are fused into one loop.
"""

import functools
import itertools
from collections import defaultdict
from collections.abc import Mapping
from typing import NamedTuple

from seqmnist.backends.cpu.program import (
    FLOAT32_BYTES,
    INVARIANT,
    SCRATCH,
    TAPE,
    Instruction,
    Matmul,
    Slot,
    SlotAllocator,
    Stage,
    VectorLoop,
    list_axis_strides,
    round_up,
)
from seqmnist.compiler.autodiff import BATCH_PLACEHOLDER, make_full
from seqmnist.compiler.ir import BATCH, Value, topological_sort
from seqmnist.compiler.primitives import GroupAttributes
from seqmnist.compiler.rematerialization import find_expanded_values

_IDENTITY_OPERATIONS = ("broadcast", "broadcast_batch", "stop_gradient")  # within a vector loop
_CHEAP_OPERATIONS = ("add", "subtract", "multiply", "negative", "equal", "greater")


class Level(NamedTuple):
    """A position in the schedule: after this many rounds of matmuls, and then of loops."""

    matmul_round: int
    loop_round: int

    def advance_loop(self) -> Level:
        return Level(self.matmul_round, self.loop_round + 1)


_FIRST_LEVEL = Level(0, 0)


class Store(NamedTuple):
    value: Value
    slot: Slot
    operation: str = "store"  # or the reduction that is applied first: "sum", "max" or "reduce"
    group: GroupAttributes | None = None  # of a "reduce"
    min_round: int = 0  # the matmul rounds that must precede it


class LoopKey(NamedTuple):
    """Stores with equal keys are fused."""

    level: Level
    width: int
    isolated_group: GroupAttributes | None = None  # one that fits no other loop nest of this width


class PackedMatrix(NamedTuple):
    """The right operand of a matmul: batch-invariant blocks, stacked vertically."""

    blocks: list[tuple[int, Value]]  # (start row, block)
    depth: int
    width: int


class LoopInvariants:
    """The batch-invariant values that a program reads. They are computed once per call."""

    def __init__(self) -> None:
        self.allocator = SlotAllocator(INVARIANT)
        self.row_slots: dict[Value, Slot] = {}
        self.matrices: list[PackedMatrix] = []

    def get_slot(self, value: Value) -> Slot:
        if value not in self.row_slots:
            self.row_slots[value] = self.allocator.allocate(value.width)
        return self.row_slots[value]


def schedule_stores(
    stores: list[Store],
    input_slots: Mapping[Value, Slot],
    scratch: SlotAllocator,
    invariants: LoopInvariants,
    operand_itemsize: int,
    min_rounds: Mapping[Value, int],
) -> list[Stage]:
    """Return stages that perform `stores`, given the values that are in memory at `input_slots`.

    Temporaries are allocated in `scratch`, and batch-invariant values added to `invariants`.
    `operand_itemsize` is the size in bytes of a matmul operand's elements.
    A value in `min_rounds` is neither computed nor loaded before that many rounds of matmuls.
    """
    scheduler = _Scheduler(input_slots, scratch, invariants, operand_itemsize, min_rounds)
    return scheduler.build_stages(stores)


class _Scheduler:
    def __init__(
        self,
        input_slots: Mapping[Value, Slot],
        scratch: SlotAllocator,
        invariants: LoopInvariants,
        operand_itemsize: int,
        min_rounds: Mapping[Value, int],
    ) -> None:
        self.min_rounds = min_rounds
        self.input_slots = input_slots
        self.scratch = scratch
        self.invariants = invariants
        self.operand_itemsize = operand_itemsize
        self.slots = dict(input_slots)
        # The first level at which each value can be loaded from its slot, and be in a register.
        self.memory_levels = {value: self._get_min_level(value) for value in input_slots}
        self.register_levels: dict[Value, Level] = {}
        self.packed_operands: dict[tuple[Value, ...], tuple[Slot, Level]] = {}
        self.matmuls: dict[Level, list[Matmul]] = defaultdict(list)
        self.stores: dict[LoopKey, list[Store]] = defaultdict(list)
        self.nest_strides: dict[int, set[int]] = defaultdict(set)  # by width
        self.expanded: set[Value] = set()
        # The loop and the instruction index that first computed each value.
        self.definitions: dict[Value, tuple[VectorLoop, int]] = {}

    def build_stages(self, stores: list[Store]) -> list[Stage]:
        results = [store.value for store in stores]
        values = topological_sort(results, self._is_input)
        self.expanded = find_expanded_values(values)
        for value in values:
            self.register_levels[value] = max(self._assign_level(value), self._get_min_level(value))
        for store in stores:
            if store.value in self.expanded and store.slot.space == SCRATCH:
                self._schedule_matrix_update(store)
            else:
                self._schedule_store(store)
        stages: list[Stage] = []
        for level in sorted({*self.matmuls, *(key.level for key in self.stores)}):
            stages += self.matmuls[level]
            for key, fused_stores in self.stores.items():
                if key.level == level:
                    stages.append(self._build_loop(level, key.width, fused_stores))
        return stages

    # Level assignment

    def _is_input(self, value: Value) -> bool:
        return value.is_batch_invariant or value in self.input_slots

    def _get_min_level(self, value: Value) -> Level:
        return Level(self.min_rounds.get(value, 0), 0)

    def _assign_level(self, value: Value) -> Level:
        """Return the first level at which a loop can have `value` in a register."""
        if self._is_input(value) or value.operation in ("input", "uniform", "broadcast_batch"):
            return _FIRST_LEVEL
        operand = value.arguments[0]
        match value.operation:
            case "fused_matmul":
                return self._schedule_matmul(value)
            case "slice":
                level = self._materialize_value(operand)
                slot = self.slots[operand].shift(value.attributes.start)
                return self._assign_slot(value, slot, level)
            case "sum" | "max":
                slot = self.scratch.allocate(1)
                level = self._get_register_level(operand)
                self.stores[LoopKey(level, operand.width)].append(
                    Store(operand, slot, value.operation)
                )
                return self._assign_slot(value, slot, level.advance_loop())
            case "expand":
                return self._schedule_expand(value)
            case "reduce":
                return self._schedule_reduce(value)
            case "concat":
                return _FIRST_LEVEL  # it is materialized only if more than a store reads it
        return max(self._get_operand_level(argument, value.width) for argument in value.arguments)

    def _try_joining_nest(self, group: GroupAttributes) -> bool:
        """Add the loops of `group` to the nest for its width, if their sizes divide each other."""
        width = group.outer * group.length * group.inner
        strides = self.nest_strides[width] | list_axis_strides(group)
        if any(larger % smaller for smaller, larger in itertools.pairwise(sorted(strides))):
            return False
        self.nest_strides[width] = strides
        return True

    def _schedule_expand(self, value: Value) -> Level:
        level = self._materialize_value(value.arguments[0])
        if self._try_joining_nest(value.attributes):
            return level
        slot = self.scratch.allocate(value.width)
        self.stores[LoopKey(level, value.width, value.attributes)].append(Store(value, slot))
        return self._assign_slot(value, slot, level.advance_loop())

    def _schedule_reduce(self, value: Value) -> Level:
        operand = value.arguments[0]
        group = value.attributes
        if self._try_joining_nest(group):
            key = LoopKey(self._get_register_level(operand), operand.width)
        else:
            key = LoopKey(self._materialize_value(operand), operand.width, group)
        slot = self.scratch.allocate(value.width)
        self.stores[key].append(Store(operand, slot, "reduce", group))
        return self._assign_slot(value, slot, key.level.advance_loop())

    def _schedule_matrix_update(self, store: Store) -> None:
        """Store a matrix state in the last loop over it, so that it is updated in place."""
        width = store.value.width
        first_level = max(self.register_levels[store.value], Level(store.min_round, 0))
        levels = [key.level for key in self.stores if key.width == width]
        if self.min_rounds:  # the carry must stay within its round
            levels = [level for level in levels if level.matmul_round == first_level.matmul_round]
        self.stores[LoopKey(max([first_level, *levels]), width)].append(store)

    def _get_operand_level(self, operand: Value, loop_width: int) -> Level:
        """A per-row scalar goes through memory, to be splatted in the wider loop."""
        is_invariant = operand.is_batch_invariant or operand.operation == "broadcast_batch"
        if is_invariant or operand.width == loop_width:
            return self._get_register_level(operand)
        return self._materialize_value(operand)

    def _get_register_level(self, value: Value) -> Level:
        if value.operation == "concat" and not value.is_batch_invariant:
            return self._materialize_value(value)
        return self.register_levels[value]

    def _materialize_value(self, value: Value) -> Level:
        """Ensure that `value` has a slot. Return the first level at which it can be loaded."""
        if value not in self.slots:
            slot = self.scratch.allocate(value.width)
            level = self._schedule_store(Store(value, slot))
            self._assign_slot(value, slot, level.advance_loop())
        return self.memory_levels[value]

    def _assign_slot(self, value: Value, slot: Slot, level: Level) -> Level:
        self.slots[value] = slot
        self.memory_levels[value] = level
        return level

    def _schedule_store(self, store: Store) -> Level:
        """Schedule `store`, part by part for a concat. Return the level of the last part."""
        value = store.value
        slot = store.slot
        if value.operation != "concat" or self._is_input(value):
            level = max(self.register_levels.get(value, _FIRST_LEVEL), Level(store.min_round, 0))
            self.stores[LoopKey(level, value.width)].append(store)
            return level
        levels = []
        for part in value.arguments:
            levels.append(self._schedule_store(store._replace(value=part, slot=slot)))
            slot = slot.shift(part.width)
        return max(levels)

    def _schedule_matmul(self, value: Value) -> Level:
        bias = value.arguments[0]
        operands = value.arguments[1::2]
        blocks = value.arguments[2::2]
        # bfloat16 elements are multiplied in pairs, so an operand of odd width is padded.
        elements_per_word = FLOAT32_BYTES // self.operand_itemsize
        starts = []
        depth = 0
        for operand in operands:
            starts.append(depth)
            depth += round_up(operand.width, elements_per_word)
        if operands not in self.packed_operands:
            self.packed_operands[operands] = self._pack_operands(operands, starts, depth)
        operand_slot, operand_level = self.packed_operands[operands]

        level = Level(operand_level.matmul_round + 1, 0)
        result_slot = self.scratch.allocate(max(value.width, 2))  # a GEMM stores whole vectors
        matrices = self.invariants.matrices
        bias_slot = self.invariants.get_slot(bias)
        self.matmuls[level].append(
            Matmul(len(matrices), operand_slot, depth, bias_slot, result_slot, value.width)
        )
        matrices.append(PackedMatrix(list(zip(starts, blocks, strict=True)), depth, value.width))
        return self._assign_slot(value, result_slot, level)

    def _pack_operands(
        self, operands: tuple[Value, ...], starts: list[int], depth: int
    ) -> tuple[Slot, Level]:
        """Store `operands` side by side at the columns `starts`, with zeros as padding."""
        slot = self.scratch.allocate(max(depth, 2), self.operand_itemsize)
        stores = [
            Store(operand, slot.shift(start))
            for operand, start in zip(operands, starts, strict=True)
        ]
        stores += [
            Store(make_full(0.0, BATCH, 1), store.slot.shift(store.value.width))
            for store in stores
            if store.value.width * self.operand_itemsize % FLOAT32_BYTES
        ]
        return slot, max(map(self._schedule_store, stores))

    # Loop construction

    def _build_loop(self, level: Level, width: int, stores: list[Store]) -> VectorLoop:
        loop = VectorLoop(width, [])
        indices: dict[Value, int] = {}
        should_load = functools.cache(functools.partial(self._should_load, level=level))
        results = [store.value for store in stores]
        for value in topological_sort(results, lambda v: should_load(v) or v.operation == "expand"):
            if value is BATCH_PLACEHOLDER:
                continue
            if should_load(value):
                operation = "splat" if value.width == 1 else "load"
                instruction = Instruction(operation, slot=self._get_load_slot(value))
            elif value.operation in _IDENTITY_OPERATIONS:
                indices[value] = indices[value.arguments[0]]
                continue
            elif value.operation == "expand":
                slot = self.slots[value.arguments[0]]
                instruction = Instruction("expand", slot=slot, group=value.attributes)
            elif value.operation == "uniform":
                stream, _, per_sequence = value.attributes
                instruction = Instruction("uniform", stream=stream, per_sequence=per_sequence)
            else:
                arguments = tuple(indices[argument] for argument in value.arguments)
                instruction = Instruction(value.operation, arguments)
            indices[value] = len(loop.instructions)
            loop.instructions.append(instruction)
        # The stores come last, because a carry is stored to the slot that it was loaded from.
        for value, slot, operation, group, _ in stores:
            loop.instructions.append(Instruction(operation, (indices[value],), slot, group=group))
            is_saved = operation == "store" and slot.space == TAPE
            if is_saved and slot.itemsize == FLOAT32_BYTES and value not in self.slots:
                self._assign_slot(value, slot, level.advance_loop())
        for value, index in indices.items():
            self.definitions.setdefault(value, (loop, index))
        return loop

    def _should_load(self, value: Value, level: Level) -> bool:
        """A value that an earlier loop computed is loaded, unless it is cheap to recompute."""
        if value.is_batch_invariant or (value in self.slots and self.memory_levels[value] <= level):
            return True
        if value not in self.definitions or value.operation in (*_IDENTITY_OPERATIONS, "uniform"):
            return False
        if value in self.expanded:
            return False
        if self.min_rounds.get(value, level.matmul_round) < level.matmul_round:
            return True  # recomputing it could read a carry of the earlier round
        operands_in_memory = all(
            argument.is_batch_invariant or argument in self.slots for argument in value.arguments
        )
        return not (operands_in_memory and value.operation in _CHEAP_OPERATIONS)

    def _get_load_slot(self, value: Value) -> Slot:
        """Return the slot of `value`. If it has none, add a store to the loop that computed it."""
        if value.is_batch_invariant:
            return self.invariants.get_slot(value)
        if value not in self.slots:
            loop, index = self.definitions[value]
            self._assign_slot(value, self.scratch.allocate(value.width), _FIRST_LEVEL)
            loop.instructions.append(Instruction("store", (index,), self.slots[value]))
        return self.slots[value]
