"""`KernelBuilder`: what all statements of a kernel share, such as parameters and scratch memory."""

import itertools
import math

from seqmnist.backends.cuda.codegen.views import Axis, Layouts, View
from seqmnist.backends.cuda.scheduler import Buffer
from seqmnist.compiler.ir import Value

_ALIGNMENT = 32  # elements


def round_up_to_power_of_2(number: int) -> int:
    return 1 << (number - 1).bit_length()


class KernelBuilder:
    """Each sequence has `part_count` programs. They divide the matmuls or else the split axes."""

    def __init__(self, layouts: Layouts, part_count: int) -> None:
        self.layouts = layouts
        self.part_count = part_count
        self.parameters: dict[Buffer, str] = {}
        self.preamble: list[str] = []  # loop-invariant statements
        self.scratch_size = 0  # floats for each program
        self.mailbox_size = 0  # 64-bit words for each sequence
        self.resident_size = 0  # matrix elements that each program keeps in registers
        self.tile_sizes: list[int] = []  # of each statement's result
        self._invariant_names: dict[str, str] = {}
        self._name_indices = itertools.count()

    def make_name(self) -> str:
        return f"v{next(self._name_indices)}"

    def get_parameter(self, buffer: Buffer) -> str:
        return self.parameters.setdefault(buffer, f"buffer{len(self.parameters)}")

    def define_invariant(self, expression: str) -> str:
        """Return a variable that holds `expression`, which is computed before any loop."""
        if expression not in self._invariant_names:
            self._invariant_names[expression] = self.make_name()
            self.preamble.append(f"{self._invariant_names[expression]} = {expression}")
        return self._invariant_names[expression]

    def allocate_scratch(self, size: int, time: str, slot_count: int = 2) -> str:
        """Return a pointer to `size` floats that are reused every `slot_count` steps.

        With two slots, the barrier of the next step separates a read from the next write.
        """
        size = math.ceil(size / _ALIGNMENT) * _ALIGNMENT
        pointer = f"scratch + {self.scratch_size} + {time} % {slot_count} * {size}"
        self.scratch_size += slot_count * size
        return pointer

    def get_tile_shape(self, view: View) -> list[int]:
        """Return the shape of the tensor for `view`. Its padding holds arbitrary numbers."""
        return [self._get_tile_size(axis) for axis in view.axes]

    def get_mask(self, view: View) -> str | None:
        """Return a variable that is false in the padding of `view`, if it has any."""
        conditions = [
            f"({self._format_index(view, index)} < {axis.size})"
            for index, axis in enumerate(view.axes)
            if self._get_tile_size(axis) * (self.part_count if axis.is_split else 1) != axis.size
        ]
        return self.define_invariant(" & ".join(conditions)) if conditions else None

    def format_load(self, pointer: str, view: View) -> str:
        mask = self.get_mask(view)
        return f"tl.load({self._format_address(pointer, view)}{f', {mask}, 0.0' if mask else ''})"

    def format_store(self, pointer: str, view: View, name: str) -> str:
        return f"tl.store({self._format_address(pointer, view)}, {name}, {self.get_mask(view)})"

    def format_row(self, buffer: Buffer, row: str) -> str:
        """Return a pointer to one row of `buffer`."""
        return f"{self.get_parameter(buffer)} + {row} * {buffer.value.width}"

    def load_invariant(self, value: Value, view: View) -> str:
        if value.operation == "constant" and value.width == 1:
            number = float(value.attributes.numbers[0])
            literal = repr(number) if math.isfinite(number) else f"float('{number}')"
            return self.define_invariant(f"tl.full([], {literal}, tl.float32)")
        return self.define_invariant(self.format_load(self.get_parameter(Buffer(value)), view))

    def _get_tile_size(self, axis: Axis) -> int:
        return round_up_to_power_of_2(
            math.ceil(axis.size / self.part_count) if axis.is_split else axis.size
        )

    def _format_index(self, view: View, axis_index: int) -> str:
        axis = view.axes[axis_index]
        size = self._get_tile_size(axis)
        index = (
            f"(part * {size} + tl.arange(0, {size}))" if axis.is_split else f"tl.arange(0, {size})"
        )
        return index + format_new_axes([other == axis_index for other in range(len(view.axes))])

    def _format_address(self, pointer: str, view: View) -> str:
        terms = [
            f"{self._format_index(view, index)} * {axis.stride}"
            for index, axis in enumerate(view.axes)
        ]
        columns = [self.define_invariant(" + ".join(terms))] if terms else []
        return " + ".join([pointer, str(view.offset), *columns])


def format_new_axes(is_kept: list[bool]) -> str:
    """Return the subscript that inserts an axis of size 1 wherever `is_kept` is false."""
    if all(is_kept) or not any(is_kept):  # a scalar broadcasts without one
        return ""
    return "[" + ", ".join(":" if entry else "None" for entry in is_kept) + "]"
