"""Which values stay inside the loop over time."""

import pytest

from seqmnist.cells import get_builtin_cell
from seqmnist.compiler.ir import topological_sort
from seqmnist.compiler.loop_distribution import find_cycles, hoist_matmul_terms
from seqmnist.compiler.scan_graph import ScanOptions, build_layer_graphs


@pytest.mark.parametrize(
    ("name", "expected_shapes"),
    [("lstm", [(8, 32)]), ("lem", [(8, 24), (8, 8)]), ("mingru", []), ("lru", []), ("mamba", [])],
)
def test_only_state_to_state_matrices_remain_recurrent(name, expected_shapes):
    graphs = build_layer_graphs(get_builtin_cell(name)().trace(3, 8, 10), ScanOptions(), None)
    forward = hoist_matmul_terms(graphs).forward
    cycles = find_cycles(topological_sort(forward.results), forward.carries)
    matmuls = [value for value in cycles if value.operation == "fused_matmul"]
    shapes = [matrix.shape for value in matmuls for matrix in value.arguments[2::2]]
    assert shapes == expected_shapes
