"""Write-after-read hazards: a carry is updated in place, unless a later loop still reads it."""

from seqmnist.backends.cpu.program import (
    FLOAT32_BYTES,
    SCRATCH,
    Instruction,
    Slot,
    SlotAllocator,
    Stage,
    VectorLoop,
)


def resolve_carry_hazards(
    stages: list[Stage], carry_bytes: int, scratch: SlotAllocator
) -> list[Stage]:
    """Redirect each store that would overwrite a carry before its last read to a temporary.

    The carries are the first `carry_bytes` of `scratch`. Return `stages`, followed by loops that
    copy those temporaries to the carries.
    """
    loops = [stage for stage in stages if isinstance(stage, VectorLoop)]
    copy_loops = []
    for loop_index, loop in enumerate(loops):
        for index, instruction in enumerate(loop.instructions):
            slot = instruction.slot
            if instruction.operation != "store" or not slot:
                continue
            if slot.space != SCRATCH or slot.offset >= carry_bytes:
                continue
            if any(_has_conflicting_read(later, slot, loop) for later in loops[loop_index:]):
                temporary = scratch.allocate(loop.width)
                loop.instructions[index] = instruction._replace(slot=temporary)
                copy = [Instruction("load", slot=temporary), Instruction("store", (0,), slot)]
                copy_loops.append(VectorLoop(loop.width, copy))
    return [*stages, *copy_loops]


def _has_conflicting_read(reader: VectorLoop, written: Slot, writer: VectorLoop) -> bool:
    """Return whether `reader` loads memory that `writer` stores at `written`.

    A load of the same column in the same iteration precedes the store, and is no conflict.
    """
    for instruction in reader.instructions:
        slot = instruction.slot
        if instruction.operation not in ("load", "splat", "expand") or not slot:
            continue
        width = reader.width if instruction.operation == "load" else 1
        if instruction.group:
            width = instruction.group.outer * instruction.group.inner
        elif reader is writer and slot == written and width == writer.width:
            continue
        distance = (slot.offset - written.offset) // FLOAT32_BYTES
        if slot.space == written.space and -width < distance < writer.width:
            return True
    return False
