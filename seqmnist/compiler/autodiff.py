"""Reverse-mode automatic differentiation. The rules are in `primitives.py`."""

import itertools
from collections import defaultdict
from collections.abc import Iterable
from typing import NamedTuple

from seqmnist.compiler.ir import BATCH, PRIMITIVES, Value, make_input, make_value, topological_sort
from seqmnist.compiler.ops import add_all, concat, row_sum, slice_axis

BATCH_PLACEHOLDER = make_input("any", 1)
"""The second operand of a `broadcast_batch` that only needs the batch size. It is never read."""


class _SliceGradient(NamedTuple):
    start: int
    stop: int
    gradient: Value


def compute_gradients(
    seeds: Iterable[tuple[Value, Value]], wrt: Iterable[Value]
) -> dict[Value, Value]:
    """Backpropagate `seeds`, which are (result, gradient) pairs, to the leaves in `wrt`.

    Return {leaf: gradient}, without the leaves that no gradient reaches. The gradient of a
    batch-invariant value is summed over the batch, by `outer` or by `sum` along axis 0.
    """
    terms: dict[Value, list[Value]] = defaultdict(list)
    slice_terms: dict[tuple[Value, int], list[_SliceGradient]] = defaultdict(list)
    for result, gradient in seeds:
        terms[result].append(gradient)
    values = topological_sort(terms)
    leaves = set(wrt)
    differentiable = find_differentiable(leaves, values)
    gradients = {}
    for value in reversed(values):
        value_terms = terms[value] + [
            _merge_slice_gradients(value, axis, slice_terms[value, axis])
            for axis in (0, 1)
            if slice_terms[value, axis]
        ]
        if value not in differentiable or not value_terms:
            continue
        gradient = add_all(value_terms)
        if value in leaves:
            gradients[value] = gradient
        elif value.operation == "slice":
            axis, start, stop = value.attributes
            slice_terms[value.arguments[0], axis].append(_SliceGradient(start, stop, gradient))
        elif derivative := PRIMITIVES[value.operation].derivative:
            argument_gradients = derivative(gradient, value, *value.arguments)
            for argument, term in zip(value.arguments, argument_gradients, strict=True):
                if term is not None and argument in differentiable:
                    terms[argument].append(_sum_to_shape(term, argument))
    return gradients


def find_differentiable(leaves: Iterable[Value], ordered_values: list[Value]) -> set[Value]:
    """Return `leaves`, and the `ordered_values` from which a gradient can flow to one of them."""
    differentiable = set(leaves)
    for value in ordered_values:
        has_derivative = PRIMITIVES[value.operation].derivative is not None
        if has_derivative and not differentiable.isdisjoint(value.arguments):
            differentiable.add(value)
    return differentiable


def make_full(number: float, rows: int, columns: int) -> Value:
    """Return a [rows, columns] value filled with `number`. `rows` may be `BATCH`."""
    if rows != BATCH:
        return make_value("broadcast", number, attributes=(rows, columns))
    column = make_value("broadcast_batch", number, BATCH_PLACEHOLDER)
    return make_value("broadcast", column, attributes=(BATCH, columns))


def _sum_to_shape(gradient: Value, value: Value) -> Value:
    """Sum `gradient` over the axes along which `value` was broadcast."""
    if value.width != gradient.width:
        gradient = row_sum(gradient)
    if value.shape[0] != gradient.shape[0]:
        gradient = make_value("sum", gradient, attributes=(0,))
    return gradient


def _merge_slice_gradients(value: Value, axis: int, slices: list[_SliceGradient]) -> Value:
    """Return the gradient of `value` from those of its slices, which may overlap or leave gaps."""
    bounds = {0, value.shape[axis]}
    for part in slices:
        bounds |= {part.start, part.stop}
    segments = []
    for start, stop in itertools.pairwise(sorted(bounds)):
        overlapping = [
            slice_axis(part.gradient, axis, start - part.start, stop - part.start)
            for part in slices
            if part.start <= start < part.stop
        ]
        if overlapping:
            segments.append(add_all(overlapping))
        else:
            segments.append(make_full(0.0, *slice_axis(value, axis, start, stop).shape))
    return concat(*segments, axis=axis)
