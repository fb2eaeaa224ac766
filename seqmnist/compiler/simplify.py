"""Algebraic simplification: rewrite rules that remove operations which only move data."""

from collections.abc import Iterable

from seqmnist.compiler.autodiff import BATCH_PLACEHOLDER
from seqmnist.compiler.ir import Value, make_value
from seqmnist.compiler.ops import concat


def simplify_value(value: Value) -> Value:
    """Return a simpler equivalent of `value`. This is a rule for `rewrite_graph`."""
    if not value.arguments:
        return value
    operand = value.arguments[0]
    match value.operation, operand.operation:
        case "broadcast_batch", _:
            return make_value("broadcast_batch", operand, BATCH_PLACEHOLDER)
        case ("negative", "negative") | ("transpose", "transpose"):
            return operand.arguments[0]
        case "transpose", "outer":
            return make_value("outer", *reversed(operand.arguments))
        case "slice", "slice" if not value.is_batch_invariant:
            start = operand.attributes.start + value.attributes.start
            return operand.arguments[0][:, start : start + value.width]
        case "slice", "concat" if not value.is_batch_invariant:
            return _slice_concat(operand.arguments, value.attributes.start, value.attributes.stop)
        case "broadcast", _ if operand.shape == value.shape:
            return operand
    return value


def _slice_concat(parts: Iterable[Value], start: int, stop: int) -> Value:
    """Return `concat(*parts)[:, start:stop]` as a concatenation of slices of `parts`."""
    slices = []
    for part in parts:
        if start < part.width and stop > 0:
            slices.append(simplify_value(part[:, max(start, 0) : stop]))
        start -= part.width
        stop -= part.width
    return concat(*slices)
