"""Decide which forward activations the tape saves, and which the backward pass recomputes."""

from collections.abc import Collection

from seqmnist.compiler.autodiff import BATCH_PLACEHOLDER
from seqmnist.compiler.ir import PRIMITIVES, Value, topological_sort
from seqmnist.compiler.scan_graph import ScanGraph

_NEVER_RECOMPUTED = ("input", "fused_matmul", "sum", "max", "reduce")


def find_expanded_values(ordered_values: list[Value]) -> set[Value]:
    """Return each batched `expand`, and what is computed elementwise from one.

    These values may be as large as a matrix state, so they are recomputed and never stored.
    """
    expanded: set[Value] = set()
    for value in ordered_values:
        is_expand = value.operation == "expand" and not value.is_batch_invariant
        is_elementwise = PRIMITIVES[value.operation].is_elementwise
        if is_expand or (is_elementwise and not expanded.isdisjoint(value.arguments)):
            expanded.add(value)
    return expanded


def select_checkpointed_carries(forward: ScanGraph) -> list[Value]:
    """Return the carries that are saved only every few steps, and replayed in between.

    These are the matrix states and, if there are any, the shift registers of convolutions.
    """
    expanded = find_expanded_values(topological_sort(forward.results))
    matrices = [state for state, carry in forward.carries.items() if carry.next in expanded]
    shift_registers = [
        state
        for state, carry in forward.carries.items()
        if carry.next.operation == "concat"
        and any(part.arguments[:1] == (state,) for part in carry.next.arguments)
    ]
    return matrices + shift_registers if matrices else []


def select_saved_activations(
    forward: ScanGraph,
    backward_results: list[Value],
    checkpointed: Collection[Value] = (),
    stored: Collection[Value] = (),
) -> list[Value]:
    """Return the values of `forward` that the tape must hold at every step.

    They suffice to compute `backward_results`, and to replay the `checkpointed` carries. Memory
    traffic costs more than arithmetic, so an elementwise value is recomputed if its operands are
    available. An LSTM saves `c` and its four gates, and recomputes `tanh(c')`. The `stored`
    values are in memory anyway, so they are available and are not returned.
    """
    forward_values = topological_sort(forward.results)
    replayed = [forward.carries[state].next for state in checkpointed]
    saveable = set(forward_values) - find_expanded_values(forward_values) - set(replayed)
    required = set(topological_sort([*backward_results, *replayed], saveable.__contains__))
    available = {*checkpointed, *stored}
    saved = []
    for value in forward_values:
        is_recomputable = value.operation not in _NEVER_RECOMPUTED and available.issuperset(
            value.arguments
        )
        if value.is_batch_invariant or value.operation == "broadcast_batch" or is_recomputable:
            available.add(value)
        elif value in required and value not in available and value is not BATCH_PLACEHOLDER:
            available.add(value)
            saved.append(value)
    return saved
