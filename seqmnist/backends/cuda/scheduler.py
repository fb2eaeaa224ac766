"""Divides the passes of a layer into kernels, and matmuls over all steps between them."""

from collections import defaultdict
from collections.abc import Collection
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import NamedTuple

from seqmnist.compiler.autodiff import BATCH_PLACEHOLDER, make_full
from seqmnist.compiler.ir import BATCH, Value, make_input, topological_sort
from seqmnist.compiler.loop_distribution import (
    StageKind,
    assign_stages,
    get_stage_kind,
    hoist_matmul_terms,
)
from seqmnist.compiler.rematerialization import (
    find_expanded_values,
    select_checkpointed_carries,
    select_saved_activations,
)
from seqmnist.compiler.scan_graph import Carry, ScanGraph, ScanGraphs
from seqmnist.compiler.step import is_batch_reduction


class Role(Enum):
    """What a buffer holds of its value."""

    VALUE = auto()  # every row
    FINAL = auto()  # a carry after each sequence's last step
    CHECKPOINT = auto()  # a carry before every CHECKPOINT_INTERVAL-th step


class Buffer(NamedTuple):
    value: Value
    role: Role = Role.VALUE


@dataclass
class KernelGraph:
    """The work of one launch. Without carries or replay, all rows run in parallel."""

    is_backward: bool
    inputs: set[Value] = field(default_factory=set)  # read from per-step buffers
    outputs: list[Value] = field(default_factory=list)  # written to per-step buffers
    carries: dict[Value, Carry] = field(default_factory=dict)
    checkpointed: list[Value] = field(default_factory=list)  # the carries to save for a replay
    replayed: dict[Value, Value] = field(default_factory=dict)  # {forward carry: its next value}

    @property
    def is_loop(self) -> bool:
        return bool(self.carries or self.replayed)

    def list_values(self) -> list[Value]:
        """Return the values of one step in topological order, down to inputs and invariants."""
        next_values = [carry.next for carry in self.carries.values()]
        return topological_sort(
            [*self.outputs, *self.carries, *next_values, *self.replayed, *self.replayed.values()],
            lambda value: value in self.inputs or value.is_batch_invariant,
        )


class PassSchedule(NamedTuple):
    tasks: list[KernelGraph | Value]  # in execution order; a Value is a matmul over all steps
    inputs: list[Buffer]
    accumulators: dict[Value, Value]  # {sum over all rows: the carry that sums each sequence}


class Schedule(NamedTuple):
    graphs: ScanGraphs
    forward: PassSchedule
    backward: PassSchedule | None
    tape: list[Buffer]


def schedule_layer(graphs: ScanGraphs) -> Schedule:
    graphs = hoist_matmul_terms(graphs)
    forward, backward, weight_gradients = graphs
    if backward is None:
        return Schedule(graphs, _PassScheduler(forward).schedule_tasks(), None, [])

    forward_values = topological_sort(forward.results)
    expanded = find_expanded_values(forward_values)
    replayed = {
        state: forward.carries[state].next
        for state in select_checkpointed_carries(forward)
        if forward.carries[state].next in expanded
    }
    gradient_values = topological_sort(weight_gradients.values(), is_batch_reduction)
    reductions = list(filter(is_batch_reduction, gradient_values))
    stored = [*_PassScheduler(forward).hoisted, *_list_matrix_factors(forward_values, replayed)]
    saved = select_saved_activations(forward, [*backward.results, *reductions], replayed, stored)
    # The derivative of max compares bits, and a recomputed operand may be rounded differently.
    saved += [value.arguments[0] for value in forward_values if value.operation == "max"]
    backward_pass = _PassScheduler(
        backward, reductions, {*saved, *stored}, replayed
    ).schedule_tasks()
    activations = {*forward_values, *replayed}
    tape = [buffer for buffer in backward_pass.inputs if buffer.value in activations]
    return Schedule(graphs, _PassScheduler(forward).schedule_tasks(tape), backward_pass, tape)


def _list_matrix_factors(values: list[Value], matrices: Collection[Value]) -> list[Value]:
    """Return the vectors that are expanded to the size of a matrix. A replay reads only these."""
    factors = []
    for value in values:
        if value.operation == "expand" and any(value.width == state.width for state in matrices):
            while value.operation == "expand":
                value = value.arguments[0]
            factors.append(value)
    return factors


class _PassScheduler:
    """Schedules one pass. A backward pass has `reductions`, the sums in its weight gradients."""

    def __init__(
        self,
        graph: ScanGraph,
        reductions: list[Value] | None = None,
        saved: Collection[Value] = (),
        replayed: dict[Value, Value] | None = None,
    ) -> None:
        self._graph = graph
        self._reductions = reductions or []
        self._replayed = replayed or {}
        operands = [operand for value in self._reductions for operand in value.arguments]
        roots = [*graph.results, *graph.carries, *operands, *self._replayed.values()]
        values = topological_sort(roots, lambda value: value in saved or value.is_batch_invariant)
        values = [value for value in values if not value.is_batch_invariant]
        self._inputs = {value for value in values if value in saved or not value.arguments}
        self._inputs -= graph.carries.keys()
        self._stages, self.hoisted = assign_stages(values, graph.carries, self._inputs)
        self._inputs -= self._replayed.keys()
        self._expanded = find_expanded_values(values)
        self._matmuls = [value for value in self.hoisted if value.operation == "fused_matmul"]
        self._buffered = {*self._inputs, *self._matmuls}  # in memory without a kernel
        self._kernels: dict[int, KernelGraph] = defaultdict(
            lambda: KernelGraph(is_backward=reductions is not None)
        )
        self._reads: set[Value] = set()
        self._accumulators: dict[Value, Value] = {}

    def schedule_tasks(self, tape: Collection[Buffer] = ()) -> PassSchedule:
        """Return the tasks that compute the pass's results and `tape`."""
        for state, carry in self._graph.carries.items():
            self._kernels[self._stages[state]].carries[state] = carry
        for value in self.hoisted:
            if value not in self._buffered:
                self._kernels[self._stages[value]].outputs.append(value)
        for matmul in self._matmuls:
            for operand in matmul.arguments[1::2]:
                self._schedule_store(operand, self._stages[matmul])
        for value in self._graph.outputs.values():
            self._schedule_store(value)
        for value, role in tape:
            if role == Role.CHECKPOINT:
                self._kernels[self._stages[value]].checkpointed.append(value)
            else:
                self._schedule_store(value)
        for reduction in self._reductions:
            self._schedule_reduction(reduction)
        for stage in range(max(self._kernels, default=0), -1, -1):
            if stage in self._kernels:
                self._connect_inputs(stage)

        staged_tasks: list[tuple[int, KernelGraph | Value]] = [*self._kernels.items()]
        staged_tasks += [(self._stages[matmul], matmul) for matmul in self._matmuls]
        inputs = [Buffer(value) for value in self._stages if value in self._reads & self._inputs]
        inputs += [Buffer(state, Role.CHECKPOINT) for state in self._replayed]
        tasks = [task for _, task in sorted(staged_tasks, key=lambda entry: entry[0])]
        return PassSchedule(tasks, inputs, self._accumulators)

    def _find_buffer(self, value: Value) -> Value | None:
        """Return the value whose buffer holds `value` without any kernel, if there is one."""
        while value not in self._buffered and value.operation == "slice":
            value = value.arguments[0]
        return value if value in self._buffered else None

    def _select_kernel(self, value: Value, deadline: float = float("inf")) -> KernelGraph:
        """Return a kernel that can compute `value` before the stage `deadline`."""
        stage = self._stages[value]
        if get_stage_kind(stage) == StageKind.MATMUL:
            stage = min((key for key in self._kernels if stage < key < deadline), default=stage + 1)
        return self._kernels[stage]

    def _schedule_store(self, value: Value, deadline: float = float("inf")) -> None:
        if (source := self._find_buffer(value)) is not None:
            self._reads.add(source)
        elif not any(
            value in kernel.outputs for key, kernel in self._kernels.items() if key < deadline
        ):
            self._select_kernel(value, deadline).outputs.append(value)

    def _schedule_reduction(self, reduction: Value) -> None:
        """A loop accumulates a sum in a carry, so that its operand is not stored."""
        operand = reduction.arguments[0]
        if reduction.operation == "sum" and self._find_buffer(operand) is None:
            kernel = self._select_kernel(operand)
            if kernel.carries or operand in self._expanded:
                total = make_input(f"sum/{len(self._accumulators)}", operand.width)
                kernel.carries[total] = Carry(make_full(0.0, BATCH, total.width), total + operand)
                self._accumulators[reduction] = total
                return
        for operand in reduction.arguments:
            self._schedule_store(operand)

    def _connect_inputs(self, stage: int) -> None:
        """Decide what the kernel of `stage` reads. It recomputes values that need no loop."""
        kernel = self._kernels[stage]

        def is_input(value: Value) -> bool:
            source_stage = self._stages.get(value, stage)
            is_from_loop = get_stage_kind(source_stage) == StageKind.LOOP
            is_stored = value in self.hoisted or (is_from_loop and value not in self._expanded)
            return value in self._inputs or (source_stage < stage and is_stored)

        def is_leaf(value: Value) -> bool:
            return value.is_batch_invariant or is_input(value)

        roots = [*kernel.outputs, *(carry.next for carry in kernel.carries.values())]
        values = topological_sort(roots, is_leaf)
        if not self._replayed.keys().isdisjoint(values):
            kernel.replayed = self._replayed
            values += topological_sort(self._replayed.values(), is_leaf)
        for value in filter(is_input, values):
            if value is not BATCH_PLACEHOLDER:
                kernel.inputs.add(value)
                self._schedule_store(value, stage)
