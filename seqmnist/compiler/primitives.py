"""The registry of operations: the shape rule, NumPy reference and derivative of each.

A derivative takes `d`, the gradient of the result `y`, and the operands. It is written in these
same operations, so a back end needs nothing more for the backward pass.
"""

import itertools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from seqmnist.compiler.ir import BATCH, PRIMITIVES, Primitive, Shape, Value, make_value
from seqmnist.compiler.ops import cos, equal, exp, reshape, sigmoid, sin, slice_axis, where


class InputAttributes(NamedTuple):
    name: str
    width: int


class WeightAttributes(NamedTuple):
    name: str
    rows: int
    columns: int


class ConstantAttributes(NamedTuple):
    rows: int
    columns: int
    numbers: tuple


class UniformAttributes(NamedTuple):
    stream: int  # distinguishes independent random values
    width: int
    per_sequence: bool  # drawn once per sequence, not at every step


class ShapeAttributes(NamedTuple):
    rows: int
    columns: int


class AxisAttributes(NamedTuple):
    axis: int


class GroupAttributes(NamedTuple):
    """A row viewed as [outer, length, inner]. `expand` adds the middle axis; `reduce` sums it."""

    outer: int
    length: int
    inner: int


class SliceAttributes(NamedTuple):
    axis: int
    start: int
    stop: int


# Shape rules. Each returns None for invalid operands, which a damaged checkpoint may contain.


def _broadcast_shapes(shapes: list[Shape]) -> Shape | None:
    rows = {shape[0] for shape in shapes} - {1} or {1}
    columns = {shape[1] for shape in shapes} - {1} or {1}
    return (rows.pop(), columns.pop()) if len(rows) == len(columns) == 1 else None


def _resize_axis(shape: Shape, axis: int, size: int) -> Shape:
    return (shape[0], size) if axis else (size, shape[1])


def _infer_input(shapes: list[Shape], attributes: Any) -> Shape | None:
    return (BATCH, attributes.width) if not shapes and attributes.width > 0 else None


def _infer_uniform(shapes: list[Shape], attributes: UniformAttributes) -> Shape | None:
    return _infer_input(shapes, attributes) if abs(attributes.stream) < 2**31 else None


def _infer_weight(shapes: list[Shape], attributes: Any) -> Shape | None:
    shape = attributes.rows, attributes.columns
    return shape if not shapes and min(shape) > 0 else None


def _infer_constant(shapes: list[Shape], attributes: ConstantAttributes) -> Shape | None:
    rows, columns, numbers = attributes
    is_valid = rows * columns == len(numbers) and set(map(type, numbers)) == {float}
    return _infer_weight(shapes, attributes) if is_valid else None


def _infer_broadcast(shapes: list[Shape], attributes: ShapeAttributes) -> Shape | None:
    rows, columns = attributes
    if len(shapes) != 1 or columns < 1 or (rows < 1 and rows != shapes[0][0]):
        return None
    shape = rows, columns
    return shape if _broadcast_shapes([shapes[0], shape]) == shape else None


def _infer_broadcast_batch(shapes: list[Shape], _: Any) -> Shape | None:
    match shapes:
        case [(1, columns), (rows, _)] if rows == BATCH:
            return BATCH, columns
    return None


def _infer_matmul(shapes: list[Shape], _: Any) -> Shape | None:
    match shapes:
        case [(rows, left_depth), (right_depth, columns)] if left_depth == right_depth:
            return rows, columns
    return None


def _infer_fused_matmul(shapes: list[Shape], _: Any) -> Shape | None:
    match shapes:
        case [(1, columns), _, *_]:
            return BATCH, columns
    return None


def _infer_outer(shapes: list[Shape], _: Any) -> Shape | None:
    match shapes:
        case [(left_rows, left_width), (right_rows, right_width)] if left_rows == right_rows:
            return left_width, right_width
    return None


def _infer_transpose(shapes: list[Shape], _: Any) -> Shape | None:
    match shapes:
        case [(rows, columns)] if rows != BATCH:
            return columns, rows
    return None


def _infer_reshape(shapes: list[Shape], attributes: ShapeAttributes) -> Shape | None:
    rows, columns = attributes
    if len(shapes) == 1 and min(rows, columns) > 0 and rows * columns == math.prod(shapes[0]):
        return rows, columns
    return None


def _infer_reduction(shapes: list[Shape], attributes: AxisAttributes) -> Shape | None:
    if len(shapes) == 1 and attributes.axis in (0, 1):
        return _resize_axis(shapes[0], attributes.axis, 1)
    return None


def _infer_slice(shapes: list[Shape], attributes: SliceAttributes) -> Shape | None:
    axis, start, stop = attributes
    if len(shapes) == 1 and axis in (0, 1) and 0 <= start < stop <= shapes[0][axis]:
        return _resize_axis(shapes[0], axis, stop - start)
    return None


def _infer_expand(shapes: list[Shape], group: GroupAttributes) -> Shape | None:
    if len(shapes) == 1 and min(group) > 0 and shapes[0][1] == group.outer * group.inner:
        return shapes[0][0], math.prod(group)
    return None


def _infer_reduce(shapes: list[Shape], group: GroupAttributes) -> Shape | None:
    if len(shapes) == 1 and min(group) > 0 and shapes[0][1] == math.prod(group):
        return shapes[0][0], group.outer * group.inner
    return None


def _infer_concat(shapes: list[Shape], attributes: AxisAttributes) -> Shape | None:
    axis = attributes.axis
    if axis not in (0, 1) or len({shape[1 - axis] for shape in shapes}) != 1:
        return None
    sizes = [shape[axis] for shape in shapes]
    return None if BATCH in sizes else _resize_axis(shapes[0], axis, sum(sizes))


# Derivatives that need more than one line


def _differentiate_max(d: Value, y: Value, x: Value) -> tuple[Value]:
    """Tied maxima share the gradient equally."""
    is_maximum = equal(x, y)
    return (is_maximum * (d / make_value("sum", is_maximum, attributes=y.attributes)),)


def _differentiate_concat(d: Value, y: Value, *parts: Value) -> list[Value]:
    axis = y.attributes.axis
    bounds = itertools.accumulate((part.shape[axis] for part in parts), initial=0)
    return [slice_axis(d, axis, start, stop) for start, stop in itertools.pairwise(bounds)]


# Elementwise operations


def _register_elementwise(
    name: str, arity: int, numpy: Callable[..., Any], derivative: Callable[..., Any] | None = None
) -> None:
    def infer_shape(shapes: list[Shape], _: Any) -> Shape | None:
        return _broadcast_shapes(shapes) if len(shapes) == arity else None

    PRIMITIVES[name] = Primitive(infer_shape, numpy, derivative, is_elementwise=True)


# (name, arity, NumPy function, derivative)
_ELEMENTWISE: list[tuple[str, int, Any, Any]] = [
    ("add", 2, np.add, lambda d, y, a, b: (d, d)),
    ("subtract", 2, np.subtract, lambda d, y, a, b: (d, -d)),
    ("multiply", 2, np.multiply, lambda d, y, a, b: (d * b, d * a)),
    ("divide", 2, np.divide, lambda d, y, a, b: (d / b, -(d / b) * y)),
    ("maximum", 2, np.maximum, lambda d, y, a, b: (where(a < b, 0, d), where(a < b, d, 0))),
    ("minimum", 2, np.minimum, lambda d, y, a, b: (where(a > b, 0, d), where(a > b, d, 0))),
    ("greater", 2, lambda a, b: (a > b).astype(a.dtype), None),
    ("equal", 2, lambda a, b: (a == b).astype(a.dtype), None),
    ("negative", 1, np.negative, lambda d, y, x: (-d,)),
    ("abs", 1, np.abs, lambda d, y, x: (d * ((x > 0) - (x < 0)),)),
    ("floor", 1, np.floor, None),
    ("stop_gradient", 1, lambda x: x, None),
    ("sqrt", 1, np.sqrt, lambda d, y, x: (0.5 * d / y,)),
    ("exp", 1, np.exp, lambda d, y, x: (d * y,)),
    ("log", 1, np.log, lambda d, y, x: (d / x,)),
    ("tanh", 1, np.tanh, lambda d, y, x: (d * (1 - y * y),)),
    ("sigmoid", 1, lambda x: np.exp(-np.logaddexp(0, -x)), lambda d, y, x: (d * (y - y * y),)),
    ("softplus", 1, lambda x: np.logaddexp(0, x), lambda d, y, x: (d * sigmoid(x),)),
    ("sin", 1, np.sin, lambda d, y, x: (d * cos(x),)),
    ("cos", 1, np.cos, lambda d, y, x: (-d * sin(x),)),
    (
        "erf",
        1,
        lambda x: np.vectorize(math.erf, [x.dtype])(x),
        lambda d, y, x: (d * exp(-x * x) * (2 / math.sqrt(math.pi)),),
    ),
    (
        "where",
        3,
        lambda condition, a, b: np.where(condition != 0, a, b),
        lambda d, y, condition, a, b: (None, where(condition, d, 0), where(condition, 0, d)),
    ),
]
for _definition in _ELEMENTWISE:
    _register_elementwise(*_definition)

# Leaves

PRIMITIVES["input"] = Primitive(_infer_input, attributes=InputAttributes)
PRIMITIVES["weight"] = Primitive(_infer_weight, attributes=WeightAttributes)
PRIMITIVES["uniform"] = Primitive(_infer_uniform, attributes=UniformAttributes)
# 1 in training, and 0 otherwise.
PRIMITIVES["training"] = Primitive(lambda shapes, _: None if shapes else (1, 1))
PRIMITIVES["constant"] = Primitive(
    _infer_constant,
    lambda rows, columns, numbers: np.array(numbers, np.float32).reshape(rows, columns),
    attributes=ConstantAttributes,
)

# Shape operations and reductions. Autodiff sums the gradient of any broadcast operand.

PRIMITIVES["transpose"] = Primitive(_infer_transpose, np.transpose, lambda d, y, x: (d.T,))
PRIMITIVES["reshape"] = Primitive(
    _infer_reshape,
    lambda x, rows, columns: x.reshape(rows, columns),
    lambda d, y, x: (reshape(d, *x.shape),),
    ShapeAttributes,
)
PRIMITIVES["broadcast"] = Primitive(
    _infer_broadcast,
    lambda x, rows, columns: np.broadcast_to(x, (len(x) if rows == BATCH else rows, columns)),
    lambda d, y, x: (d,),
    ShapeAttributes,
)
# The batch-invariant row `x`, once for each row of `like`.
PRIMITIVES["broadcast_batch"] = Primitive(
    _infer_broadcast_batch,
    lambda x, like: np.broadcast_to(x, (len(like), x.shape[1])),
    lambda d, y, x, like: (d, None),
)
# Autodiff concatenates the gradients of all slices of one value, in place of padding each.
PRIMITIVES["slice"] = Primitive(_infer_slice, slice_axis, lambda d, y, x: (d,), SliceAttributes)
PRIMITIVES["concat"] = Primitive(
    _infer_concat,
    lambda *parts_and_axis: np.concatenate(parts_and_axis[:-1], parts_and_axis[-1]),
    _differentiate_concat,
    AxisAttributes,
)
PRIMITIVES["sum"] = Primitive(
    _infer_reduction,
    lambda x, axis: x.sum(axis, keepdims=True),
    lambda d, y, x: (make_value("broadcast", d, attributes=x.shape),),
    AxisAttributes,
)
PRIMITIVES["max"] = Primitive(
    _infer_reduction, lambda x, axis: x.max(axis, keepdims=True), _differentiate_max, AxisAttributes
)

# With elementwise operations, these two express outer products and products with a matrix state.
PRIMITIVES["expand"] = Primitive(
    _infer_expand,
    lambda x, outer, length, inner: (
        x.reshape(-1, outer, 1, inner).repeat(length, 2).reshape(len(x), -1)
    ),
    lambda d, y, x: (make_value("reduce", d, attributes=y.attributes),),
    GroupAttributes,
)
PRIMITIVES["reduce"] = Primitive(
    _infer_reduce,
    lambda x, outer, length, inner: x.reshape(-1, outer, length, inner).sum(2).reshape(len(x), -1),
    lambda d, y, x: (make_value("expand", d, attributes=y.attributes),),
    GroupAttributes,
)

# Matrix multiplications

PRIMITIVES["matmul"] = Primitive(
    _infer_matmul, np.matmul, lambda d, y, a, b: (d @ b.T, make_value("outer", a, d))
)
# a.T @ b: the outer products of their rows, summed.
PRIMITIVES["outer"] = Primitive(_infer_outer, lambda a, b: a.T @ b, is_internal=True)
# fused_matmul(bias, a, A, b, B, ...) = bias + a @ A + b @ B + ...
PRIMITIVES["fused_matmul"] = Primitive(
    _infer_fused_matmul,
    lambda bias, *terms: sum((a @ b for a, b in itertools.batched(terms, 2, strict=True)), bias),
    is_internal=True,
)
