"""Loop distribution: separate what a scan must compute step by step from all else.

A value is *weight-only* if it is batch-invariant, *recurrent* if it lies on a cycle through a
carry, and otherwise computable for all steps at once, before or after a loop over time. That
covers input-only values, and those that only read a state, such as an output projection.
"""

import itertools
from enum import IntEnum

import numpy as np
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from seqmnist.compiler.autodiff import make_full
from seqmnist.compiler.ir import Value, make_value, topological_sort
from seqmnist.compiler.rematerialization import find_expanded_values
from seqmnist.compiler.scan_graph import Carry, ScanGraphs


class StageKind(IntEnum):
    """Stages are numbered in execution order, and stage `i` has the kind `i % 3`."""

    ROWWISE = 0  # each step is independent
    LOOP = 1  # a loop over time
    MATMUL = 2  # matmuls over all steps


INPUT_STAGE = -1


def get_stage_kind(stage: int) -> StageKind:
    return StageKind(stage % len(StageKind))


def round_up_stage(stage: int, kind: StageKind) -> int:
    """Return the first stage of this `kind` from `stage` on."""
    return stage + (kind - stage) % len(StageKind)


def find_cycles(values: list[Value], carries: dict[Value, Carry]) -> dict[Value, int]:
    """Return {recurrent value: the index of its strongly connected component}."""
    indices = {value: index for index, value in enumerate(values)}
    edges = [(argument, value) for value in values for argument in value.arguments]
    edges += [(carry.next, state) for state, carry in carries.items()]
    pairs = [(indices[a], indices[b]) for a, b in edges if a in indices and b in indices]
    coordinates = np.array(pairs, int).reshape(-1, 2).T
    adjacency = coo_array((np.ones(len(pairs)), coordinates), (len(values), len(values)))
    _, labels = connected_components(adjacency, connection="strong")
    sizes = np.bincount(labels)
    return {value: labels[index] for value, index in indices.items() if sizes[labels[index]] > 1}


def hoist_matmul_terms(graphs: ScanGraphs) -> ScanGraphs:
    """Split each recurrent `fused_matmul` into its recurrent terms and a matmul of the others."""
    scans = [scan for scan in (graphs.forward, graphs.backward) if scan]
    results = [result for scan in scans for result in scan.results]
    values = topological_sort([*results, *graphs.weight_gradients.values()])
    cycles = find_cycles(values, {key: scan.carries[key] for scan in scans for key in scan.carries})
    replacements: dict[Value, Value] = {}
    for value in values:
        replacements[value] = value.with_arguments(map(replacements.__getitem__, value.arguments))
        if value.operation != "fused_matmul" or value not in cycles:
            continue
        recurrent: list[Value] = []
        hoisted: list[Value] = []
        for operand, matrix in itertools.batched(value.arguments[1:], 2, strict=True):
            terms = recurrent if cycles.get(operand) == cycles[value] else hoisted
            terms += [replacements[operand], matrix]
        if hoisted:
            replacements[value] = make_value(
                "fused_matmul", make_full(0.0, 1, value.width), *recurrent
            ) + make_value("fused_matmul", value.arguments[0], *hoisted)
    return ScanGraphs(
        graphs.forward.replace_results(replacements),
        graphs.backward.replace_results(replacements) if graphs.backward else None,
        {name: replacements[gradient] for name, gradient in graphs.weight_gradients.items()},
    )


def assign_stages(
    values: list[Value], carries: dict[Value, Carry], inputs: set[Value]
) -> tuple[dict[Value, int], list[Value]]:
    """Return the earliest stage of each of the batched `values`, and the hoisted values.

    A matmul or row reduction that is not recurrent is *hoisted* into a stage of its own kind.
    `values` is in topological order, and includes `inputs`, whose arguments are not read.
    """
    computed = [value for value in values if value not in inputs]
    cycles = find_cycles(computed, carries)
    expanded = find_expanded_values(computed)
    kinds = dict.fromkeys(carries, StageKind.LOOP)
    for value in computed:
        if value.operation == "fused_matmul" and value not in cycles:
            kinds[value] = StageKind.MATMUL
        elif value.operation in ("sum", "max", "reduce"):
            reads_matrix = value.operation == "reduce" or value.arguments[0] in expanded
            kinds[value] = StageKind.LOOP if reads_matrix or value in cycles else StageKind.ROWWISE

    stages = dict.fromkeys(values, INPUT_STAGE)
    previous_stages = None
    while stages != previous_stages:
        previous_stages = dict(stages)
        for value in computed:
            sources = [carries[value].next] if value in carries else value.arguments
            stage = max(
                (stages.get(source, INPUT_STAGE) for source in sources), default=INPUT_STAGE
            )
            if value in kinds:
                is_after_matmul = get_stage_kind(stage) == StageKind.MATMUL
                stage = round_up_stage(stage + is_after_matmul, kinds[value])
            stages[value] = stage
    return stages, [value for value in computed if kinds.get(value) not in (None, StageKind.LOOP)]
