"""`Block`: the straight-line statements that compute values for one step."""

import functools
import math
from collections.abc import Collection

from seqmnist.backends.cuda.codegen.builder import KernelBuilder, format_new_axes
from seqmnist.backends.cuda.codegen.matmul import emit_matmul
from seqmnist.backends.cuda.codegen.views import SCALAR, View, map_through_expand
from seqmnist.compiler.ir import Value

ELEMENTWISE_TEMPLATES = {
    **{name: f"tl.{name}({{}})" for name in ("abs", "floor", "sqrt", "exp", "log")},
    **{name: f"tl.{name}({{}})" for name in ("sin", "cos", "erf", "sigmoid")},
    "add": "{} + {}",
    "subtract": "{} - {}",
    "multiply": "{} * {}",
    "divide": "{} / {}",
    "maximum": "tl.maximum({}, {}, tl.PropagateNan.ALL)",
    "minimum": "tl.minimum({}, {}, tl.PropagateNan.ALL)",
    "greater": "({} > {}).to(tl.float32)",
    "equal": "({} == {}).to(tl.float32)",
    "negative": "{} * -1.0",
    "stop_gradient": "{}",
    "tanh": "tanh({})",
    "softplus": "softplus({})",
    "where": "tl.where({} != 0, {}, {})",
}
_ROW_REDUCTIONS = {  # name: (identity, template of a pair)
    "sum": ("0.0", ELEMENTWISE_TEMPLATES["add"]),
    "max": ("float('-inf')", ELEMENTWISE_TEMPLATES["maximum"]),
}


class Block:
    """Emits each value on demand, for the view in which it is used.

    Slices, concatenations and `expand` only change the view that is requested of their operands.
    Where no strided view fits, the value is *spilled*: it passes through scratch memory.

    The caller defines the variables in `input_names` and `state_names` before `lines`.
    """

    def __init__(
        self,
        builder: KernelBuilder,
        inputs: Collection[Value],
        states: Collection[Value] = (),
        time: str = "0",
    ) -> None:
        self.builder = builder
        self.time = time
        self.lines: list[str] = []
        self.input_names: dict[tuple[Value, View], str] = {}
        self.state_names: dict[tuple[Value, View], str] = {}
        self._inputs = inputs
        self._states = states
        self._names: dict[tuple[Value, View], str] = {}
        self._spills: dict[Value, str] = {}
        self._products: dict[Value, str] = {}

    def emit_value(self, value: Value, view: View) -> str:
        """Return a variable that holds `view` of `value`."""
        if (value, view) not in self._names:
            self._names[value, view] = self._emit_uncached(value, view)
        return self._names[value, view]

    def emit_store(self, value: Value, pointer: str, is_split: bool) -> None:
        """Write `value` to the row at `pointer`; if `is_split`, only this program's part."""
        if value.operation == "concat" and value not in self._inputs:
            offset = 0
            for part in value.arguments:
                self.emit_store(part, f"{pointer} + {offset}", is_split)
                offset += part.width
            return
        for view in self.builder.layouts.list_views(value):
            view = view.split_first_axis() if is_split else view
            self.lines.append(
                self.builder.format_store(pointer, view, self.emit_value(value, view))
            )

    def emit_spill(self, value: Value) -> str:
        """Return a pointer to all of `value`, in memory that every thread of the program sees."""
        if value not in self._spills:
            pointer = self.builder.allocate_scratch(value.width, self.time)
            self.emit_store(value, pointer, is_split=False)
            self.lines.append("tl.debug_barrier()")
            self._spills[value] = pointer
        return self._spills[value]

    def _emit_assignment(self, expression: str, view: View) -> str:
        name = self.builder.make_name()
        self.lines.append(f"{name} = {expression}")
        self.builder.tile_sizes.append(math.prod(self.builder.get_tile_shape(view)))
        return name

    def _emit_uncached(self, value: Value, view: View) -> str:
        builder = self.builder
        if value in self._inputs:
            return self.input_names.setdefault((value, view), builder.make_name())
        if value.operation in ("broadcast", "broadcast_batch"):
            return self._emit_broadcast(value.arguments[0], view)
        if value.is_batch_invariant:
            return builder.load_invariant(value, view)
        if value.operation in ELEMENTWISE_TEMPLATES:
            operands = [
                self.emit_value(operand, view if operand.width > 1 else SCALAR)
                for operand in value.arguments
            ]
            return self._emit_assignment(
                ELEMENTWISE_TEMPLATES[value.operation].format(*operands), view
            )
        name = self._emit_structured(value, view)
        return name or self._emit_assignment(
            builder.format_load(self.emit_spill(value), view), view
        )

    def _emit_structured(self, value: Value, view: View) -> str | None:
        """Emit an operation that is not elementwise. Return None if `view` needs a spill."""
        layouts = self.builder.layouts
        match value.operation:
            case "input" if value in self._states:
                if view.remove_split() in layouts.list_views(value):
                    return self.state_names.setdefault((value, view), self.builder.make_name())
            case "slice":
                return self.emit_value(value.arguments[0], view.shift(value.attributes.start))
            case "concat":
                for part in value.arguments:
                    if view.offset >= 0 and view.stop <= part.width:
                        return self.emit_value(part, view)
                    view = view.shift(-part.width)
            case "expand":
                if mapped := map_through_expand(view, *value.attributes[1:]):
                    name = self.emit_value(value.arguments[0], mapped[0])
                    return self._broadcast_to(name + format_new_axes(mapped[1]), view)
            case "reduce":
                if view.remove_split() in layouts.list_views(value):
                    operand_view, axes = layouts.map_through_reduce(value, view)
                    return self._emit_reduction("sum", value.arguments[0], operand_view, axes)
            case "sum" | "max":
                partials = [
                    self._emit_reduction(
                        value.operation, value.arguments[0], part, range(len(part.axes))
                    )
                    for part in layouts.list_views(value.arguments[0])
                ]
                combine = _ROW_REDUCTIONS[value.operation][1].format
                return self._emit_assignment(functools.reduce(combine, partials), view)
            case "fused_matmul":
                return self._emit_matmul(value, view)
            case operation:
                raise NotImplementedError(f"the operation {operation} has no CUDA lowering")
        return None

    def _emit_broadcast(self, operand: Value, view: View) -> str:
        if operand.width > 1:
            return self.emit_value(operand, view)
        return self._broadcast_to(self.emit_value(operand, SCALAR), view)

    def _broadcast_to(self, expression: str, view: View) -> str:
        if view.axes:
            expression = f"tl.broadcast_to({expression}, {self.builder.get_tile_shape(view)})"
        return self._emit_assignment(expression, view)

    def _emit_reduction(self, operation: str, operand: Value, view: View, axes: range) -> str:
        expression = self.emit_value(operand, view)
        if mask := self.builder.get_mask(view):
            expression = f"tl.where({mask}, {expression}, {_ROW_REDUCTIONS[operation][0]})"
        for axis in reversed(axes):
            expression = f"tl.{operation}({expression}, {axis})"
        return self._emit_assignment(expression, view)

    def _emit_matmul(self, value: Value, view: View) -> str:
        """The operands and the product pass through scratch memory. The bias is added later."""
        if value not in self._products:
            operands = list(map(self.emit_spill, value.arguments[1::2]))
            pointer = self.builder.allocate_scratch(value.width, self.time)
            self.lines += emit_matmul(self.builder, operands, value.arguments[2::2], pointer)
            self._products[value] = pointer
        bias = self.emit_value(value.arguments[0], view)
        return self._emit_assignment(
            f"{self.builder.format_load(self._products[value], view)} + {bias}", view
        )
