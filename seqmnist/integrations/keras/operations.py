"""The translation of each supported TensorFlow op to IR operations."""

import functools
import math
import operator
import string
from collections.abc import Callable
from typing import Any

import numpy as np

from seqmnist.compiler import ops
from seqmnist.compiler.ir import Value
from seqmnist.integrations.keras.index_tensors import (
    IndexTensor,
    UnsupportedOperationError,
    ValueTable,
    decode_constants,
    encode_constants,
)
from seqmnist.integrations.tensorflow.tf_import import tf

# These ops only move elements, so TensorFlow itself applies them to the index tensors.
LAYOUT_OPS = {
    "BroadcastTo", "CheckNumerics", "ConcatV2", "EnsureShape", "ExpandDims", "Fill", "GatherNd",
    "GatherV2", "Identity", "IdentityN", "MatrixBandPart", "MatrixDiagPartV3", "MatrixSetDiagV3",
    "MirrorPad", "Pack", "Pad", "PadV2", "Reshape", "ReverseV2", "Roll", "Slice", "Snapshot",
    "Split", "SplitV", "Squeeze", "StridedSlice", "TensorScatterUpdate", "Tile", "Transpose",
    "Unpack",
}  # fmt: skip


def _compute_elu(x: Value) -> Value:
    return ops.where(x > 0, x, ops.exp(ops.minimum(x, 0)) - 1)


def _round_half_to_even(x: Value) -> Value:
    rounded_up = ops.floor(x + 0.5)
    return ops.where(ops.equal(rounded_up - x, 0.5), 2 * ops.floor(rounded_up * 0.5), rounded_up)


def _compute_power(x: Value, exponent: Value) -> Value:
    is_scalar_constant = exponent.operation == "constant" and exponent.shape == (1, 1)
    return x ** (float(exponent.attributes[2][0]) if is_scalar_constant else exponent)


ELEMENTWISE_OPS: dict[str, Callable[..., Value]] = {
    **dict.fromkeys(("Add", "AddV2", "BiasAdd"), operator.add),
    **dict.fromkeys(("Mul", "LogicalAnd"), operator.mul),
    **dict.fromkeys(("Maximum", "LogicalOr"), ops.maximum),
    **dict.fromkeys(("Round", "Rint"), _round_half_to_even),
    **{name: getattr(ops, name.lower()) for name in ("Sigmoid", "Tanh", "Softplus", "Relu", "Exp")},
    **{name: getattr(ops, name.lower()) for name in ("Log", "Sqrt", "Sin", "Cos", "Erf", "Floor")},
    "Sub": operator.sub,
    "RealDiv": operator.truediv,
    "Neg": operator.neg,
    "Abs": operator.abs,
    "Minimum": ops.minimum,
    "Greater": operator.gt,
    "GreaterEqual": operator.ge,
    "Less": operator.lt,
    "LessEqual": operator.le,
    "Equal": ops.equal,
    "SelectV2": ops.where,
    "ClipByValue": ops.clip,
    "StopGradient": ops.stop_gradient,
    "Pow": _compute_power,
    "Elu": _compute_elu,
    "NotEqual": lambda a, b: 1 - ops.equal(a, b),
    "LogicalNot": lambda x: 1 - x,
    "IsNan": lambda x: 1 - ops.equal(x, x),
    "IsInf": lambda x: ops.equal(abs(x), math.inf),
    "IsFinite": lambda x: abs(x) < math.inf,
    "AddN": lambda *terms: functools.reduce(operator.add, terms),
    "Square": lambda x: x * x,
    "SquaredDifference": lambda a, b: (a - b) * (a - b),
    "Rsqrt": lambda x: 1 / ops.sqrt(x),
    "Reciprocal": lambda x: 1 / x,
    "DivNoNan": lambda a, b: ops.where(b, a / ops.where(b, b, 1), 0),
    "MulNoNan": lambda a, b: ops.where(b, a * b, 0),
    "FloorDiv": lambda a, b: ops.floor(a / b),
    "FloorMod": lambda a, b: a - b * ops.floor(a / b),
    "Ceil": lambda x: -ops.floor(-x),
    "Sign": lambda x: (x > 0) - (x < 0),
    "Log1p": lambda x: ops.log(1 + x),
    "Expm1": lambda x: ops.exp(x) - 1,
    "Erfc": lambda x: 1 - ops.erf(x),
    "Tan": lambda x: ops.sin(x) / ops.cos(x),
    "Sinh": lambda x: (ops.exp(x) - ops.exp(-x)) * 0.5,
    "Cosh": lambda x: (ops.exp(x) + ops.exp(-x)) * 0.5,
    "Atanh": lambda x: ops.log((1 + x) / (1 - x)) * 0.5,
    "Asinh": lambda x: ops.where(x < 0, -1, 1) * ops.log(abs(x) + ops.sqrt(x * x + 1)),
    "Relu6": lambda x: ops.minimum(6, ops.relu(x)),
    "Softsign": lambda x: x / (1 + abs(x)),
    "Selu": lambda x: (
        1.0507009873554805 * ops.where(x > 0, x, 1.6732632423543772 * _compute_elu(x))
    ),
}


def _import_reduction(
    table: ValueTable, op: tf.Operation, x: IndexTensor, axes: Any
) -> IndexTensor:
    axes = np.ravel(axes).tolist()
    if not axes:
        return x
    if op.type in ("Min", "All"):
        negated = table.map(operator.neg, x)
        result = table.map(operator.neg, table.reduce("max", negated, axes))
    else:
        result = table.reduce("max" if op.type in ("Max", "Any") else "sum", x, axes)
    if op.type == "Mean":
        result = table.map(operator.mul, result, encode_constants(result.size / x.size))
    return result if op.get_attr("keep_dims") else result.squeeze(tuple(axes))


def _import_matmul(
    table: ValueTable, op: tf.Operation, a: IndexTensor, b: IndexTensor
) -> IndexTensor:
    if op.get_attr("transpose_a" if op.type == "MatMul" else "adj_x"):
        a = a.swapaxes(-1, -2)
    if op.get_attr("transpose_b" if op.type == "MatMul" else "adj_y"):
        b = b.swapaxes(-1, -2)
    return table.matmul(a, b)


def _parse_einsum_equation(equation: str, ranks: list[int]) -> list[str]:
    """Return the subscripts of each operand and of the output, with letters in place of "..."."""
    input_text, output_subscripts = equation.split("->")
    input_subscripts = input_text.split(",")
    ellipsis_ranks = [
        rank - len(subscripts.replace("...", "")) if "..." in subscripts else 0
        for rank, subscripts in zip(ranks, input_subscripts, strict=True)
    ]
    unused_letters = "".join(letter for letter in string.ascii_letters if letter not in input_text)
    ellipsis_letters = unused_letters[: max(ellipsis_ranks)]
    expanded_inputs = [
        subscripts.replace("...", ellipsis_letters[len(ellipsis_letters) - rank :])
        for subscripts, rank in zip(input_subscripts, ellipsis_ranks, strict=True)
    ]
    return [*expanded_inputs, output_subscripts.replace("...", ellipsis_letters)]


def _sum_unshared_axes(
    table: ValueTable, x: IndexTensor, subscripts: str, shared_subscripts: str
) -> tuple[IndexTensor, str]:
    """Sum `x` over each axis not in `shared_subscripts`. Return it with its other subscripts."""
    unique = "".join(dict.fromkeys(subscripts))
    x = np.einsum(f"{subscripts}->{unique}", x)  # a repeated subscript selects a diagonal
    if axes := [axis for axis, letter in enumerate(unique) if letter not in shared_subscripts]:
        x = table.reduce("sum", x, axes).squeeze(tuple(axes))
    return x, "".join(letter for letter in unique if letter in shared_subscripts)


def _import_einsum(table: ValueTable, op: tf.Operation, *operands: IndexTensor) -> IndexTensor:
    """Translate an einsum. Two operands become [batch, rows, inner] @ [batch, inner, columns]."""
    equation = op.get_attr("equation").decode()
    *input_axes, output_axes = _parse_einsum_equation(equation, [x.ndim for x in operands])
    if len(operands) == 1:
        x, axes = _sum_unshared_axes(table, operands[0], input_axes[0], output_axes)
        return np.asarray(np.einsum(f"{axes}->{output_axes}", x))
    a, a_axes = _sum_unshared_axes(table, operands[0], input_axes[0], input_axes[1] + output_axes)
    b, b_axes = _sum_unshared_axes(table, operands[1], input_axes[1], a_axes + output_axes)
    sizes = dict(zip(a_axes + b_axes, a.shape + b.shape, strict=True))
    batch = "".join(axis for axis in output_axes if axis in a_axes and axis in b_axes)
    rows = "".join(axis for axis in output_axes if axis in a_axes and axis not in batch)
    columns = "".join(axis for axis in output_axes if axis in b_axes and axis not in batch)
    inner = "".join(axis for axis in a_axes if axis not in output_axes)

    def group_axes(x: IndexTensor, axes: str, *groups: str) -> IndexTensor:
        shape = [math.prod(sizes[axis] for axis in group) for group in groups]
        return np.reshape(np.einsum(f"{axes}->{''.join(groups)}", x), shape)

    product = table.matmul(
        group_axes(a, a_axes, batch, rows, inner), group_axes(b, b_axes, batch, inner, columns)
    )
    product_axes = batch + rows + columns
    product = product.reshape([sizes[axis] for axis in product_axes])
    return np.asarray(np.einsum(f"{product_axes}->{output_axes}", product))


def _import_cumsum(table: ValueTable, op: tf.Operation, x: IndexTensor, axis: Any) -> IndexTensor:
    """Translate a cumulative sum to a matmul with a triangular matrix of ones."""
    axis = int(axis)
    size = x.shape[axis]
    triangle = np.triu(np.ones((size, size)), int(op.get_attr("exclusive")))
    matrix = encode_constants(triangle.T if op.get_attr("reverse") else triangle)
    return np.moveaxis(table.matmul(np.moveaxis(x, axis, -1), matrix), -1, axis)


def _import_softmax(table: ValueTable, op: tf.Operation, x: IndexTensor) -> IndexTensor:
    shifted = table.map(lambda a, b: a - ops.stop_gradient(b), x, table.reduce("max", x, [-1]))
    exponentials = table.map(ops.exp, shifted)
    total = table.reduce("sum", exponentials, [-1])
    if op.type == "LogSoftmax":
        return table.map(operator.sub, shifted, table.map(ops.log, total))
    return table.map(operator.truediv, exponentials, total)


def _round_toward_zero(x: Value) -> Value:
    return ops.where(x < 0, -ops.floor(-x), ops.floor(x))


def _import_cast(table: ValueTable, op: tf.Operation, x: IndexTensor) -> IndexTensor:
    target_type = op.get_attr("DstT")
    if target_type.is_bool:
        return table.map(ELEMENTWISE_OPS["NotEqual"], x, encode_constants(0))
    if target_type.is_integer:
        return table.map(_round_toward_zero, x) if op.get_attr("SrcT").is_floating else x
    if target_type.name not in ("float32", "float64"):
        raise UnsupportedOperationError(f"{target_type.name} numbers")
    return x


def _import_select(
    table: ValueTable, _: tf.Operation, condition: IndexTensor, a: IndexTensor, b: IndexTensor
) -> IndexTensor:
    """Translate TensorFlow 1's `where`, whose `condition` broadcasts along the trailing axes."""
    shape = condition.shape + (1,) * (a.ndim - condition.ndim)
    return table.map(ops.where, condition.reshape(shape), a, b)


def _import_matrix_diag(
    table: ValueTable, op: tf.Operation, x: IndexTensor, diagonal_offset: Any, *arguments: Any
) -> IndexTensor:
    padding_value = decode_constants(arguments[-1])
    if np.any(diagonal_offset) or np.any(padding_value):
        raise UnsupportedOperationError(op.type)
    return table.map(operator.mul, x[..., None, :], encode_constants(np.eye(x.shape[-1])))


def _import_leaky_relu(table: ValueTable, op: tf.Operation, x: IndexTensor) -> IndexTensor:
    return table.map(lambda x: ops.where(x > 0, x, x * op.get_attr("alpha")), x)


def _import_l2_loss(table: ValueTable, _: tf.Operation, x: IndexTensor) -> IndexTensor:
    terms = table.map(lambda x: x * x * 0.5, x)
    return table.reduce("sum", terms, range(x.ndim)).reshape(())


# Each function takes the ValueTable, the op and the op's inputs.
COMPOSITE_OPS: dict[str, Callable[..., IndexTensor]] = {
    **dict.fromkeys(("MatMul", "BatchMatMul", "BatchMatMulV2", "BatchMatMulV3"), _import_matmul),
    **dict.fromkeys(("Sum", "Mean", "Max", "Min", "Any", "All"), _import_reduction),
    **dict.fromkeys(("Softmax", "LogSoftmax"), _import_softmax),
    "Einsum": _import_einsum,
    "Cumsum": _import_cumsum,
    "Cast": _import_cast,
    "Select": _import_select,
    "MatrixDiagV3": _import_matrix_diag,
    "LeakyRelu": _import_leaky_relu,
    "L2Loss": _import_l2_loss,
}
