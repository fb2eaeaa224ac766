"""Lower scan graphs to programs: lay out the tape, and plan the weight-gradient GEMMs."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from seqmnist.backends.cpu.carry_hazards import resolve_carry_hazards
from seqmnist.backends.cpu.loop_distribution import assign_matmul_rounds, distribute_stages
from seqmnist.backends.cpu.program import (
    BLOCK,
    CHECKPOINT,
    HISTORY,
    NEXT_HISTORY,
    RING,
    SCRATCH,
    TAPE,
    Program,
    Segment,
    Slot,
    SlotAllocator,
    Stage,
    list_io_buffers,
    list_slots,
)
from seqmnist.backends.cpu.scheduler import LoopInvariants, Store, schedule_stores
from seqmnist.compiler.autodiff import BATCH_PLACEHOLDER, make_full
from seqmnist.compiler.ir import BATCH, Value, make_input, topological_sort
from seqmnist.compiler.ops import concat
from seqmnist.compiler.rematerialization import (
    select_checkpointed_carries,
    select_saved_activations,
)
from seqmnist.compiler.scan_graph import Carry, ScanGraph, ScanGraphs
from seqmnist.compiler.step import is_batch_reduction

BLOCK_STEPS = 16  # of a cell with a matrix state; also the interval of its checkpoints
GRADIENT_SUMS = "gradient_sums"
_ONES = make_full(1.0, BATCH, 1)  # a sum over the batch is a matmul with a column of ones


class GradientGemm(NamedTuple):
    """left.T @ right, summed over all steps of all sequences."""

    left: Slot
    right: Slot
    width: int  # the columns of `right`
    reductions: list[Value]  # the `outer` and `sum` values that are stacked in the result

    @property
    def height(self) -> int:
        return sum(reduction.shape[0] for reduction in self.reductions)


class LoweredPass(NamedTuple):
    program: Program
    invariants: LoopInvariants
    buffer_widths: dict[str, int]  # of each I/O buffer


class LoweredScan(NamedTuple):
    forward: LoweredPass
    backward: LoweredPass | None
    gradient_gemms: list[GradientGemm]
    carried_sums: list[Value]  # the batch sums of the columns of the I/O buffer GRADIENT_SUMS
    weight_gradients: dict[str, Value]  # computed from the weights and those reductions


def lower_graphs(graphs: ScanGraphs, operand_itemsize: int) -> LoweredScan:
    """Lower `graphs` for matmul operands of `operand_itemsize` bytes per element."""
    forward = graphs.forward
    backward = graphs.backward
    gradients = graphs.weight_gradients
    reductions = list(
        filter(is_batch_reduction, topological_sort(gradients.values(), is_batch_reduction))
    )
    checkpointed = select_checkpointed_carries(forward)
    block_steps = BLOCK_STEPS if checkpointed else 1
    carried_sums = _select_carried_sums(reductions) if checkpointed and backward else []
    tape = SlotAllocator(TAPE)
    ring = SlotAllocator(RING)
    checkpoint = SlotAllocator(CHECKPOINT)
    tape_values = {_ONES, *topological_sort(forward.results)} if backward else set()
    gemm_reductions = [value for value in reductions if value not in carried_sums]
    gemms, operand_stores = _plan_gradient_gemms(
        gemm_reductions, tape_values, tape, ring, operand_itemsize
    )
    ring_stores = [store for store in operand_stores if store.slot.space == RING]
    tape_stores = [store for store in operand_stores if store.slot.space == TAPE]
    shared_spaces = [tape, ring, checkpoint]
    lowering = _PassLowering(forward, shared_spaces, operand_itemsize, block_steps)
    if backward is None:
        return LoweredScan(lowering.lower_pass(ring_stores), None, gemms, [], gradients)

    backward = _add_sum_carries(backward, carried_sums)
    backward_results = [*backward.results, *(store.value for store in ring_stores)]
    saved_slots = {
        value: tape.allocate(value.width)
        for value in select_saved_activations(forward, backward_results, checkpointed)
    }
    tape_stores += [Store(value, slot) for value, slot in saved_slots.items()]
    checkpoint_slots = {state: checkpoint.allocate(state.width) for state in checkpointed}
    replay_stores = {}
    for state, slot in checkpoint_slots.items():
        saved_slots[state] = slot._replace(space=HISTORY)
        replay_stores[state] = Store(forward.carries[state].next, slot._replace(space=NEXT_HISTORY))
    lowered_forward = lowering.lower_pass(tape_stores, checkpoint_slots)
    lowered_backward = _PassLowering(
        backward, shared_spaces, operand_itemsize, block_steps, saved_slots
    ).lower_pass(ring_stores, replay_stores=replay_stores)
    return LoweredScan(lowered_forward, lowered_backward, gemms, carried_sums, gradients)


class _PassLowering:
    """Lowers one `graph`. With `saved_slots`, it is a backward pass that may load those values."""

    def __init__(
        self,
        graph: ScanGraph,
        shared_spaces: list[SlotAllocator],
        operand_itemsize: int,
        block_steps: int,
        saved_slots: Mapping[Value, Slot] | None = None,
    ) -> None:
        self._block_steps = block_steps
        self._graph = graph
        self._operand_itemsize = operand_itemsize
        self._is_backward = saved_slots is not None
        self._saved_slots = saved_slots or {}
        self._scratch = SlotAllocator(SCRATCH)
        self._block = SlotAllocator(BLOCK)
        self._spaces = [*shared_spaces, self._scratch, self._block]
        self._carry_slots = {state: self._scratch.allocate(state.width) for state in graph.carries}
        self._carry_bytes = self._scratch.used_bytes
        self._invariants = LoopInvariants()
        self._buffer_widths: dict[str, int] = {}

    def lower_pass(
        self,
        extra_stores: Sequence[Store],
        checkpoint_slots: Mapping[Value, Slot] = {},
        replay_stores: Mapping[Value, Store] = {},
    ) -> LoweredPass:
        """Each step performs `extra_stores` beside writing the graph's outputs and carries.

        `checkpoint_slots` and `replay_stores` have an entry for each checkpointed carry.
        """
        carries = self._graph.carries
        slots = self._carry_slots
        initial_stores = [Store(carries[state].initial, slot) for state, slot in slots.items()]
        prologue = self._schedule_stores(initial_stores, {})
        segments = [
            Segment(
                resolve_carry_hazards(stages, self._carry_bytes, self._scratch),
                self._schedule_checkpoint(stages, checkpoint_slots),
                self._schedule_replay(stages, replay_stores),
            )
            for stages in self._schedule_body(extra_stores)
        ]
        epilogue = self._schedule_stores(self._make_output_stores(self._graph.final_outputs), slots)
        body = [stage for segment in segments for stage in segment.stages]
        program = Program(
            prologue=prologue,
            segments=segments,
            epilogue=epilogue,
            block_steps=self._block_steps,
            row_strides={allocator.space: allocator.row_stride for allocator in self._spaces},
            io_buffers=list_io_buffers([*prologue, *body, *epilogue]),
            is_backward=self._is_backward,
        )
        return LoweredPass(program, self._invariants, self._buffer_widths)

    def _schedule_body(self, extra_stores: Sequence[Store]) -> list[list[Stage]]:
        """Return the stages of each segment."""
        slots = {**self._carry_slots, **self._saved_slots}
        next_states = {state: carry.next for state, carry in self._graph.carries.items()}
        rounds = None
        if self._block_steps > 1:
            results = [*self._graph.results, *(store.value for store in extra_stores)]
            values = topological_sort(results, slots.__contains__)
            rounds = assign_matmul_rounds([v for v in values if v not in slots], next_states)
        next_stores = [
            Store(next_states[state], slot, min_round=rounds[state] if rounds else 0)
            for state, slot in self._carry_slots.items()
        ]
        stores = [*self._make_output_stores(self._graph.outputs), *next_stores, *extra_stores]
        stages = self._schedule_stores(stores, slots, rounds or {})
        if rounds is None:
            return [stages]
        return distribute_stages(stages, self._carry_slots.values(), self._scratch, self._block)

    def _schedule_checkpoint(
        self, stages: list[Stage], checkpoint_slots: Mapping[Value, Slot]
    ) -> list[Stage]:
        """Return stages that save the checkpointed carries which `stages` update."""
        stores = [
            Store(state, slot)
            for state, slot in checkpoint_slots.items()
            if _is_accessed(self._carry_slots[state], state.width, stages)
        ]
        return self._schedule_stores(stores, self._carry_slots)

    def _schedule_replay(
        self, stages: list[Stage], replay_stores: Mapping[Value, Store]
    ) -> list[Stage]:
        """Return stages that replay the carries which `stages` read, and their dependencies."""
        slots = self._saved_slots
        states = [
            state for state in replay_stores if _is_accessed(slots[state], state.width, stages)
        ]
        for state in states:  # the list grows
            values = topological_sort([replay_stores[state].value], slots.__contains__)
            states += [value for value in values if value in replay_stores and value not in states]
        return self._schedule_stores([replay_stores[state] for state in states], slots)

    def _schedule_stores(
        self,
        stores: Sequence[Store],
        slots: Mapping[Value, Slot],
        min_rounds: Mapping[Value, int] = {},
    ) -> list[Stage]:
        """An `input` value that is not in `slots` is read from the I/O buffer of its name."""
        input_slots = dict(slots)
        for value in topological_sort((store.value for store in stores), slots.__contains__):
            if value.operation == "input" and value not in slots and value is not BATCH_PLACEHOLDER:
                input_slots[value] = Slot(value.attributes.name, 0)
                self._buffer_widths[value.attributes.name] = value.width
        return schedule_stores(
            list(stores),
            input_slots,
            self._scratch,
            self._invariants,
            self._operand_itemsize,
            min_rounds,
        )

    def _make_output_stores(self, outputs: Mapping[str, Value]) -> list[Store]:
        self._buffer_widths.update({name: value.width for name, value in outputs.items()})
        return [Store(value, Slot(name, 0)) for name, value in outputs.items()]


def _is_accessed(start: Slot, width: int, stages: list[Stage]) -> bool:
    """Return whether `stages` access any of the `width` columns at `start`."""
    offsets = range(start.offset, start.shift(width).offset)
    return any(slot.space == start.space and slot.offset in offsets for slot in list_slots(stages))


def _select_carried_sums(reductions: list[Value]) -> list[Value]:
    """Return the sums that no GEMM computes as a by-product.

    Such an operand may be as large as a matrix state, so it is accumulated for each sequence
    instead of being stored at every step.
    """
    gemm_operands = {value.arguments[1] for value in reductions if value.operation == "outer"}
    return [
        value
        for value in reductions
        if value.operation == "sum" and value.arguments[0] not in gemm_operands
    ]


def _add_sum_carries(backward: ScanGraph, sums: list[Value]) -> ScanGraph:
    """Accumulate the operands of `sums` over time, into the I/O buffer `GRADIENT_SUMS`."""
    accumulators = {}
    for index, value in enumerate(sums):
        accumulator = make_input(f"gradient_sum{index}", value.width)
        zeros = make_full(0.0, BATCH, value.width)
        accumulators[accumulator] = Carry(zeros, accumulator + value.arguments[0])
    final_outputs = {GRADIENT_SUMS: concat(*accumulators)} if sums else {}
    return ScanGraph(
        backward.outputs, backward.carries | accumulators, backward.final_outputs | final_outputs
    )


def _plan_gradient_gemms(
    batch_reductions: list[Value],
    tape_values: set[Value],
    tape: SlotAllocator,
    ring: SlotAllocator,
    operand_itemsize: int,
) -> tuple[list[GradientGemm], list[Store]]:
    """Return one GEMM for each distinct right operand, and the stores of all operands.

    An operand that consists of `tape_values` goes on the tape, and any other in the ring.
    """
    reductions: dict[Value, dict[Value, Value]] = defaultdict(dict)  # right -> left -> reduction
    for value in batch_reductions:
        left, right = value.arguments if value.operation == "outer" else (_ONES, *value.arguments)
        reductions[right][left] = value
    stored_operands: list[tuple[list[Value], Slot]] = []

    def allocate_operand(values: Iterable[Value]) -> tuple[list[Value], Slot]:
        """Return an order of `values` and a slot that holds them, reusing one where possible."""
        parts = [value for value in values if value is not _ONES]
        # The ones go second, so that [x, 1, h] also provides [x, 1] and [1, h].
        parts[1:1] = [value for value in values if value is _ONES]
        for stored_parts, slot in stored_operands:
            for start in range(len(stored_parts)):
                candidate = stored_parts[start : start + len(parts)]
                if set(candidate) == set(parts):
                    return candidate, slot.shift(sum(part.width for part in stored_parts[:start]))
        allocator = tape if tape_values.issuperset(parts) else ring
        slot = allocator.allocate(sum(part.width for part in parts), operand_itemsize)
        stored_operands.append((parts, slot))
        return parts, slot

    gemms = []
    for right, by_left in sorted(reductions.items(), key=lambda item: -len(item[1])):
        left_parts, left_slot = allocate_operand(by_left)
        _, right_slot = allocate_operand([right])
        stacked = [by_left[part] for part in left_parts]
        gemms.append(GradientGemm(left_slot, right_slot, right.width, stacked))
    return gemms, [Store(concat(*parts), slot) for parts, slot in stored_operands]
