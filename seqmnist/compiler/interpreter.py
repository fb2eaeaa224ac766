"""The graph interpreter. An array library supports it with a table of functions."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from seqmnist.compiler.ir import PRIMITIVES, Value, topological_sort

OperationTable = Mapping[str, Callable[..., Any]]
"""Maps an operation's name to `function(*operand_arrays, *attributes)`."""

NUMPY_OPERATIONS: OperationTable = {
    name: primitive.numpy for name, primitive in PRIMITIVES.items() if primitive.numpy
}


def evaluate_graph(
    results: Sequence[Value], bindings: Mapping[Value, Any], operations: OperationTable
) -> list[Any]:
    """Return an array for each of `results`.

    `bindings` must have an array for each input, weight and random value, and may have others.
    """
    arrays = dict(bindings)
    for value in topological_sort(results, bindings.__contains__):
        if value not in arrays:
            operands = (arrays[argument] for argument in value.arguments)
            arrays[value] = operations[value.operation](*operands, *value.attributes)
    return [arrays[result] for result in results]
