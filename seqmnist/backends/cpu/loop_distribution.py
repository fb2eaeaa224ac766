"""Loop distribution: split a step into segments that each run through a block of steps.

If no matmul lies on a cycle through a carry, every matmul can be hoisted out of the loop over a
block of steps. It then multiplies the rows of all those steps at once. The loops between two
matmuls run one sequence through the block, so its matrix state stays in the cache.
"""

import itertools
from collections import defaultdict
from collections.abc import Iterable, Mapping

from seqmnist.backends.cpu.program import (
    SCRATCH,
    Matmul,
    Slot,
    SlotAllocator,
    Stage,
    list_slots,
    replace_slots,
)
from seqmnist.compiler.ir import Value, find_dependents
from seqmnist.compiler.rematerialization import find_expanded_values

_VIEW_OPERATIONS = ("slice", "broadcast", "stop_gradient")  # they read their operand's memory


def assign_matmul_rounds(
    values: list[Value], next_states: Mapping[Value, Value]
) -> dict[Value, int] | None:
    """Return the number of matmul rounds before each value, with each carry in a single round.

    `values` are in topological order, and their arguments outside that list count as inputs.
    Return None if a carry depends on itself through a matmul.
    """
    matmuls = {value for value in values if value.operation == "fused_matmul"}
    readers = _find_readers(values, next_states)
    rounds: dict[Value, int] = defaultdict(int)

    def get_operand_round(value: Value) -> int:
        return rounds[value] - (value in matmuls)

    for _ in range(len(matmuls) * len(next_states) + 1):
        for value in values:
            operand_round = max(map(rounds.__getitem__, value.arguments), default=0)
            rounds[value] = operand_round + (value in matmuls)
        state_rounds = {
            state: max([rounds[state], rounds[next_state], *map(get_operand_round, readers[state])])
            for state, next_state in next_states.items()
        }
        if state_rounds.items() <= rounds.items():
            break
        rounds |= state_rounds
    else:
        return None

    # What depends only on inputs is delayed to its first use, so that it passes through no block.
    fixed = find_dependents([*matmuls, *next_states], values)
    first_uses: dict[Value, int] = {}
    for value in reversed(values):
        if value not in fixed:
            rounds[value] = first_uses.get(value, 0)
        for argument in value.arguments:
            use = get_operand_round(value)
            first_uses[argument] = min(use, first_uses.get(argument, use))
    return rounds


def _find_readers(values: list[Value], states: Iterable[Value]) -> dict[Value, list[Value]]:
    """Return, for each of `states`, the `values` that load it, directly or through views."""
    expanded = find_expanded_values(values)
    viewed_states = {state: {state} for state in states}
    readers = defaultdict(list)
    for value in values:
        loaded = set().union(*(viewed_states.get(argument, ()) for argument in value.arguments))
        for state in loaded:
            readers[state].append(value)
        if value in expanded or value.operation in _VIEW_OPERATIONS:
            viewed_states[value] = loaded
    return readers


def distribute_stages(
    stages: list[Stage], carry_slots: Iterable[Slot], scratch: SlotAllocator, block: SlotAllocator
) -> list[list[Stage]]:
    """Split `stages` into runs of matmuls and runs of loops, unless two of those share a carry.

    A temporary that passes from one run to another moves from `scratch` to `block`.
    """
    runs = [list(run) for _, run in itertools.groupby(stages, lambda s: isinstance(s, Matmul))]
    users = defaultdict(set)
    for index, run in enumerate(runs):
        for slot in list_slots(run):
            if slot.space == SCRATCH:
                users[scratch.find_allocation(slot)].add(index)
    shared = [allocation for allocation, indices in users.items() if len(indices) > 1]
    if not set(map(scratch.find_allocation, carry_slots)).isdisjoint(shared):
        return [stages]
    destinations = {
        allocation: block.allocate(allocation.width, allocation.slot.itemsize)
        for allocation in shared
    }

    def relocate_slot(slot: Slot) -> Slot:
        allocation = scratch.find_allocation(slot) if slot.space == SCRATCH else None
        if allocation is None or allocation not in destinations:
            return slot
        offset = destinations[allocation].offset + slot.offset - allocation.slot.offset
        return slot._replace(space=block.space, offset=offset)

    return [[replace_slots(stage, relocate_slot) for stage in run] for run in runs]
