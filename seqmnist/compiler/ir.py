"""The intermediate representation: an immutable, hash-consed graph of operations.

Every value is a matrix. A value that differs between sequences has `BATCH` rows. Any other value
is *batch-invariant*: it depends only on weights and constants. A vector is one row, and a scalar
is 1 x 1. Elementwise operations broadcast an axis of size 1, as NumPy does.
"""

import math
import weakref
from collections.abc import Callable, Iterable
from typing import Any, ClassVar, NamedTuple

import numpy as np

from seqmnist.utils.locks import ForkSafeLock

BATCH = -1
Shape = tuple[int, int]
_MAX_EXPANDED_EXPONENT = 64


class EquationError(ValueError):
    """The equations of a step are invalid."""


class NoAttributes(NamedTuple):
    """The attributes of an operation that has none."""


class Primitive(NamedTuple):
    """The definition of one operation. `primitives.py` registers them all.

    Attributes:
        infer_shape: `(operand_shapes, attributes) -> shape`, or None if they are invalid.
        numpy: `(*operand_arrays, *attributes) -> array`; None if the caller supplies the value.
        derivative: `(d, y, *operands) -> one gradient or None per operand`, where `d` is the
            gradient of the result `y`; None if no gradient flows through the operation.
        attributes: the NamedTuple class of the static parameters.
        is_elementwise: whether each result element depends only on the same operand elements.
        is_internal: whether only compiler passes create it, so that no `Step` may contain it.
    """

    infer_shape: Callable[[list[Shape], Any], Shape | None]
    numpy: Callable[..., np.ndarray] | None = None
    derivative: Callable[..., Any] | None = None
    attributes: Any = NoAttributes
    is_elementwise: bool = False
    is_internal: bool = False


PRIMITIVES: dict[str, Primitive] = {}


class Value:
    """The result of `operation` on `arguments`. Equal expressions are the same object."""

    __slots__ = ("__weakref__", "arguments", "attributes", "operation", "shape")
    __array_ufunc__ = None  # makes `array * value` call `Value.__rmul__`
    operation: str
    arguments: tuple[Value, ...]
    attributes: Any  # an instance of the primitive's `attributes` class
    shape: Shape
    reshape: ClassVar[Callable[..., Value]]  # (*dims) -> a view with those axes: see tensor.py

    @property
    def dims(self) -> tuple[int, ...]:
        """The axes of one sequence's value: (width,), or both axes of a weight matrix."""
        return self.shape if self.shape[0] > 1 else self.shape[1:]

    def flatten(self) -> Value:
        """Return the elements of `dims` as one row."""
        if len(self.dims) == 1:
            return self
        return make_value("reshape", self, attributes=(1, math.prod(self.dims)))

    @property
    def width(self) -> int:
        return self.shape[1]

    @property
    def is_batch_invariant(self) -> bool:
        return self.shape[0] != BATCH

    @property
    def T(self) -> Value:
        return make_value("transpose", self)

    def with_arguments(self, arguments: Iterable[Value]) -> Value:
        """Return the same operation on other `arguments`."""
        return make_value(self.operation, *arguments, attributes=self.attributes)

    def __add__(self, other: Operand) -> Value:
        return make_value("add", self, other)

    def __radd__(self, other: Operand) -> Value:
        return make_value("add", other, self)

    def __sub__(self, other: Operand) -> Value:
        return make_value("subtract", self, other)

    def __rsub__(self, other: Operand) -> Value:
        return make_value("subtract", other, self)

    def __mul__(self, other: Operand) -> Value:
        return make_value("multiply", self, other)

    def __rmul__(self, other: Operand) -> Value:
        return make_value("multiply", other, self)

    def __truediv__(self, other: Operand) -> Value:
        return make_value("divide", self, other)

    def __rtruediv__(self, other: Operand) -> Value:
        return make_value("divide", other, self)

    def __matmul__(self, other: Operand) -> Value:
        return make_value("matmul", self, other)

    def __rmatmul__(self, other: Operand) -> Value:
        return make_value("matmul", other, self)

    def __gt__(self, other: Value | float) -> Value:
        return make_value("greater", self, other)

    def __lt__(self, other: Value | float) -> Value:
        return make_value("greater", other, self)

    def __ge__(self, other: Value | float) -> Value:
        return 1 - (self < other)

    def __le__(self, other: Value | float) -> Value:
        return 1 - (self > other)

    def __neg__(self) -> Value:
        return make_value("negative", self)

    def __abs__(self) -> Value:
        return make_value("abs", self)

    def __pow__(self, exponent: Operand) -> Value:
        """A small multiple of 0.5 expands to multiplications, so the base may be negative."""
        if (
            not isinstance(exponent, int | float)
            or 2 * exponent % 1
            or abs(exponent) > _MAX_EXPANDED_EXPONENT
        ):
            return make_value("exp", exponent * make_value("log", self))
        if exponent < 0:
            return 1 / self**-exponent
        if exponent == 0:
            return make_value("equal", self, self)
        if exponent == 0.5:
            return make_value("sqrt", self)
        if exponent == 1:
            return self
        return self * self ** (exponent - 1)

    def __getitem__(self, index: int | slice | tuple[int | slice, int | slice]) -> Value:
        """A single index selects rows of a matrix, or columns of a row. No axis is dropped."""
        if not isinstance(index, tuple):
            is_row = self.shape[0] in (1, BATCH)
            index = (slice(None), index) if is_row else (index, slice(None))
        result = self
        for axis, axis_index in enumerate(index):
            if axis_index == slice(None):
                continue
            if self.shape[axis] == BATCH:
                raise EquationError(f"cannot index the batch axis of {format_shape(self.shape)}")
            selected = range(self.shape[axis])[axis_index]
            span = range(selected, selected + 1) if isinstance(selected, int) else selected
            if span.step != 1:
                raise EquationError(f"a slice has step {span.step}; expected step 1")
            if len(span) != self.shape[axis]:
                result = make_value("slice", result, attributes=(axis, span.start, span.stop))
        return result

    def __bool__(self) -> bool:
        raise EquationError("a step cannot use `if` on its values; use where(condition, a, b)")

    def __repr__(self) -> str:
        return f"<{self.operation} {format_shape(self.shape)}>"


Operand = Value | float | np.ndarray
_interned: weakref.WeakValueDictionary[Any, Value] = weakref.WeakValueDictionary()
_intern_lock = ForkSafeLock()


def make_value(operation: str, *operands: Operand, attributes: tuple[Any, ...] = ()) -> Value:
    """Return the interned `Value` for an operation.

    Raises EquationError for an unknown operation, or invalid operand shapes or attributes.
    """
    for operand in operands:
        if hasattr(operand, "apply_operation"):  # a Tensor
            return operand.apply_operation(operation, operands)
    arguments = tuple(map(as_value, operands))
    key = (operation, arguments, attributes)
    value = _interned.get(key)
    if value is not None:
        return value
    value = Value()
    value.operation = operation
    value.arguments = arguments
    value.attributes, value.shape = _check_operation(operation, arguments, attributes)
    with _intern_lock:  # another thread may have interned it meanwhile
        return _interned.setdefault(key, value)


def _check_operation(
    operation: str, arguments: tuple[Value, ...], attributes: tuple[Any, ...]
) -> tuple[Any, Shape]:
    """Return the named attributes and the result shape. Loaded steps are checked here too."""
    if operation not in PRIMITIVES:
        raise EquationError(f"unknown operation {operation!r}")
    primitive = PRIMITIVES[operation]
    shapes = [argument.shape for argument in arguments]
    types = tuple(primitive.attributes.__annotations__.values())
    if len(attributes) == len(types) and all(map(isinstance, attributes, types, strict=True)):
        attributes = primitive.attributes(*attributes)
        if shape := primitive.infer_shape(shapes, attributes):
            return attributes, shape
    message = f"cannot apply {operation}"
    if shapes:
        message += " to shapes " + " and ".join(map(format_shape, shapes))
    if attributes:
        message += f" with {attributes!r:.100}"
    raise EquationError(message)


def as_value(operand: Operand) -> Value:
    """Convert a number or an array to a constant. A `Value` is returned unchanged."""
    if isinstance(operand, Value):
        return operand
    array = np.asarray(operand, np.float32)
    numbers = tuple(array.ravel().tolist())
    return make_value("constant", attributes=(*get_matrix_shape(array.shape), numbers))


def get_matrix_shape(shape: tuple[int, ...]) -> Shape:
    """Return the (rows, columns) view of an array of any rank: its last axis is the columns."""
    return math.prod(shape[:-1]), shape[-1] if shape else 1


def make_input(name: str, width: int) -> Value:
    """Return a [B, width] placeholder."""
    return make_value("input", attributes=(name, width))


def make_weight(name: str, shape: tuple[int, ...]) -> Value:
    """Return a batch-invariant placeholder for the weight array of this `shape`."""
    return make_value("weight", attributes=(name, *get_matrix_shape(shape)))


def format_shape(shape: tuple[int, ...]) -> str:
    return "[" + ", ".join("B" if size == BATCH else str(size) for size in shape) + "]"


def topological_sort(
    results: Iterable[Value], is_leaf: Callable[[Value], bool] | None = None
) -> list[Value]:
    """Return `results` and their dependencies, each after its arguments.

    The arguments of a value for which `is_leaf` is true are not visited.
    """
    ordered: dict[Value, None] = {}
    stack = [(value, False) for value in reversed(list(results))]
    while stack:
        value, is_expanded = stack.pop()
        if value in ordered:
            continue
        if is_expanded or (is_leaf and is_leaf(value)):
            ordered[value] = None
        else:
            stack.append((value, True))
            stack += [(argument, False) for argument in reversed(value.arguments)]
    return list(ordered)


def find_dependents(sources: Iterable[Value], ordered_values: list[Value]) -> set[Value]:
    """Return `sources`, and the `ordered_values` that are computed from any of them."""
    dependents = set(sources)
    for value in ordered_values:
        if not dependents.isdisjoint(value.arguments):
            dependents.add(value)
    return dependents


def rewrite_graph(results: Iterable[Value], rule: Callable[[Value], Value]) -> dict[Value, Value]:
    """Apply `rule` to each value after rewriting its arguments. Return {old value: new value}."""
    replacements: dict[Value, Value] = {}
    for value in topological_sort(results):
        arguments = tuple(replacements[argument] for argument in value.arguments)
        rebuilt = value if arguments == value.arguments else value.with_arguments(arguments)
        replacements[value] = rule(rebuilt)
    return replacements
