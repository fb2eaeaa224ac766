"""`Tensor`: a view of a row with several axes, such as a (heads, K, V) state.

A Tensor exists only during tracing. Its operations become elementwise operations, `expand` and
`reduce` on flat rows, so the size of the graph does not depend on the sizes of the axes.

Elementwise operations broadcast along the *leading* axes: a gate with dims (heads,) or (heads, K)
multiplies a (heads, K, V) state. An axis of size 1 broadcasts too.
"""

import itertools
import math
from collections.abc import Sequence
from typing import Any

from seqmnist.compiler.ir import (
    PRIMITIVES,
    EquationError,
    Operand,
    Value,
    as_value,
    format_shape,
    make_value,
)
from seqmnist.compiler.ops import concat, row_max, split

Dims = tuple[int, ...]


class Tensor(Value):
    """The `row` of each sequence, in row-major order, with at least two axes of sizes `dims`."""

    def __init__(self, row: Value, dims: Dims) -> None:
        self.row = row
        self._dims = dims
        self.shape = row.shape[0], dims[-1]  # so that `width` is the size of the last axis

    @property
    def dims(self) -> Dims:
        return self._dims

    def flatten(self) -> Value:
        return self.row

    def apply_operation(self, operation: str, operands: Sequence[Operand]) -> Value:
        """Called by `make_value` when one of `operands` is this tensor."""
        values = list(map(as_value, operands))
        if PRIMITIVES[operation].is_elementwise:
            dims = _broadcast_dims(operation, values)
            rows = [expand_to(value, dims) for value in values]
            return make_value(operation, *rows).reshape(*dims)
        if operation == "matmul":
            return _contract_axes(*values)
        if operation == "sum":
            return sum_axis(self, len(self.dims) - 1).reshape(*self.dims[:-1], 1)
        if operation == "max":
            maxima = map(row_max, split(self.flatten(), math.prod(self.dims[:-1])))
            return concat(*maxima).reshape(*self.dims[:-1], 1)
        if operation == "transpose":
            return TransposedTensor(self)
        raise EquationError(f"cannot apply {operation} to {self!r}; call .flatten() first")

    def __getitem__(self, index: Any) -> Value:
        """Select along the first axis, or insert axes of size 1 with None."""
        items = list(index) if isinstance(index, tuple) else [index]
        if Ellipsis in items:
            position = items.index(Ellipsis)
            skipped_count = len(self.dims) + 1 - sum(item is not None for item in items)
            items[position : position + 1] = [slice(None)] * skipped_count
        row = self.flatten()
        remaining = list(self.dims)
        dims = []
        for item in items:
            if item is None:
                dims.append(1)
            elif item == slice(None):
                dims.append(remaining.pop(0))
            elif len(remaining) == len(self.dims) and getattr(item, "step", None) is None:
                selected = range(remaining.pop(0))[item]
                span = range(selected, selected + 1) if isinstance(selected, int) else selected
                size = math.prod(remaining)
                row = row[:, span.start * size : span.stop * size]
                dims += [] if isinstance(selected, int) else [len(span)]
            else:
                raise EquationError(f"{self!r} can be sliced only along its first axis")
        return row.reshape(*dims, *remaining)

    def __repr__(self) -> str:
        return f"shape {_format_dims(self)}"


class TransposedTensor(Tensor):
    """`source` with its last two axes swapped. No element moves, so only `@` can read it."""

    def __init__(self, source: Tensor) -> None:
        self.source = source
        self._dims = (*source.dims[:-2], source.dims[-1], source.dims[-2])
        self.shape = source.shape[0], self._dims[-1]

    def flatten(self) -> Value:
        raise EquationError(
            f"the transpose of {self.source!r} can only be an operand of @; write outer(b, a) for "
            "outer(a, b).T"
        )


def view_as_tensor(value: Value, *sizes: Any) -> Value:
    """Implements `Value.reshape`. One of `sizes` may be -1. A single axis gives a plain row."""
    dims = tuple(sizes[0]) if len(sizes) == 1 and isinstance(sizes[0], tuple | list) else sizes
    row = value.flatten()
    known_size = math.prod(size for size in dims if size != -1)
    if dims.count(-1) == 1 and known_size:
        dims = tuple(row.width // known_size if size == -1 else size for size in dims)
    if not all(type(size) is int and size > 0 for size in dims) or math.prod(dims) != row.width:
        raise EquationError(f"cannot reshape {_format_dims(value)} to {dims} for each sequence")
    return Tensor(row, dims) if len(dims) > 1 else row


Value.reshape = view_as_tensor


def outer(a: Value, b: Value) -> Value:
    """The outer product of the last axes: (..., K) and (..., V) give (..., K, V)."""
    if len(a.dims) != len(b.dims):
        raise EquationError(
            f"cannot apply outer to shapes {_format_dims(a)} and {_format_dims(b)}; expected equal "
            "numbers of axes"
        )
    return a.reshape(*a.dims, 1) * b.reshape(*b.dims[:-1], 1, b.dims[-1])


def sum_axis(value: Value, axis: int) -> Value:
    """Sum over one of `value.dims`, and drop it."""
    dims = value.dims
    row = value.flatten()
    if dims[axis] > 1:
        group = math.prod(dims[:axis]), dims[axis], math.prod(dims[axis + 1 :])
        row = make_value("reduce", row, attributes=group)
    return row.reshape(dims[:axis] + dims[axis + 1 :] or (1,))


def expand_to(value: Value, dims: Dims) -> Value:
    """Return `value` broadcast to `dims`, as a flat row. A scalar stays a scalar."""
    row = value.flatten()
    if row.width == 1:
        return row
    sizes = [*value.dims, *[1] * (len(dims) - len(value.dims))]
    axes = [axis for axis, size in enumerate(dims) if size > 1]
    for is_broadcast, run in itertools.groupby(axes, lambda axis: sizes[axis] == 1):
        if is_broadcast:  # one `expand` for each run of adjacent axes
            run_axes = list(run)
            start = run_axes[0]
            stop = run_axes[-1] + 1
            group = math.prod(dims[:start]), math.prod(dims[start:stop]), math.prod(sizes[stop:])
            row = make_value("expand", row, attributes=group)
    return row


def _contract_axes(left: Value, right: Value) -> Value:
    """`vector @ matrix` or `matrix @ vector`, for each index of the leading axes."""
    description = f"cannot apply matmul to shapes {_format_dims(left)} and {_format_dims(right)}"
    if isinstance(left, TransposedTensor) and len(right.dims) < len(left.dims):
        return right @ left.source
    if isinstance(right, TransposedTensor) and len(left.dims) < len(right.dims):
        return right.source @ left
    if not isinstance(right, Tensor) and len(right.dims) == 2:  # a weight that all heads share
        right = right.reshape(*[1] * (len(left.dims) - 1), *right.dims)
    if len(right.dims) == len(left.dims) + 1 and left.dims[-1] == right.dims[-2]:
        product = left * right
        return sum_axis(product, len(product.dims) - 2)
    if len(left.dims) == len(right.dims) + 1 and left.dims[-1] == right.dims[-1]:
        product = left * right.reshape(*right.dims[:-1], 1, right.dims[-1])
        return sum_axis(product, len(product.dims) - 1)
    raise EquationError(f"{description}; expected (..., K) @ (..., K, V) or (..., K, V) @ (..., V)")


def _broadcast_dims(operation: str, values: list[Value]) -> Dims:
    dims = []
    for sizes in itertools.zip_longest(*(value.dims for value in values), fillvalue=1):
        if len(set(sizes) - {1}) > 1:
            shapes = " and ".join(map(_format_dims, values))
            raise EquationError(
                f"cannot apply {operation} to shapes {shapes}; axes are aligned from the left, so "
                "use .reshape() to insert an axis of size 1"
            )
        dims.append(max(sizes))
    return tuple(dims)


def _format_dims(value: Value) -> str:
    batch_axis = () if value.is_batch_invariant else value.shape[:1]
    return format_shape((*batch_axis, *value.dims))
