import math

import numpy as np
import pytest

from seqmnist.backends.cpu.backend import CpuScan
from seqmnist.backends.cpu.lowering import BLOCK_STEPS, lower_graphs
from seqmnist.backends.cpu.program import FLOAT32_BYTES, VectorLoop
from seqmnist.cells import (
    Cell,
    clip,
    get_builtin_cell,
    glorot,
    l2_normalize,
    normal,
    outer,
    row_max,
    row_sum,
    sigmoid,
    split,
)
from seqmnist.compiler.interpreter import NUMPY_OPERATIONS, evaluate_graph
from seqmnist.compiler.ir import EquationError, make_input, make_value
from seqmnist.compiler.scan_graph import GradientSpec, ScanOptions, build_layer_graphs


class DeltaRule(Cell):
    def __init__(self, heads):
        self.heads = heads

    def weights(self, I, H, T):
        return {"qkv": glorot(I, 3 * H), "beta": glorot(I, self.heads)}

    def state_widths(self, I, H):
        return {"S": (self.heads, H // self.heads, H // self.heads)}

    def step(self, w, x, S):
        q, k, v = (part.reshape(self.heads, -1) for part in split(x @ w.qkv, 3))
        k = l2_normalize(k)
        S = S + outer(k, sigmoid(x @ w.beta) * (v - k @ S))
        return q @ S, S


def make_tensor(name, *dims):
    return make_input(name, math.prod(dims)).reshape(*dims)


S = make_tensor("S", 2, 3, 4)
K = make_tensor("k", 2, 3)
V = make_tensor("v", 2, 4)
GATE = make_tensor("gate", 2)
MATRIX = np.arange(20, dtype="f4").reshape(4, 5)


@pytest.mark.parametrize(
    ("value", "compute_expected"),
    [
        (outer(K, V), lambda S, k, v, gate: np.einsum("bhk,bhv->bhkv", k, v)),
        (K @ S, lambda S, k, v, gate: np.einsum("bhk,bhkv->bhv", k, S)),
        (S @ V, lambda S, k, v, gate: np.einsum("bhkv,bhv->bhk", S, v)),
        (V @ S.T, lambda S, k, v, gate: np.einsum("bhkv,bhv->bhk", S, v)),
        (S.T @ K, lambda S, k, v, gate: np.einsum("bhk,bhkv->bhv", k, S)),
        (V @ MATRIX, lambda S, k, v, gate: v @ MATRIX),
        (GATE * S - K, lambda S, k, v, gate: gate[..., None, None] * S - k[..., None]),
        (V[:, None, :] * S, lambda S, k, v, gate: v[:, :, None] * S),
        (K[0].reshape(1, 3) + S, lambda S, k, v, gate: k[:, :1, :, None] + S),
        (S / row_sum(S * S), lambda S, k, v, gate: S / (S * S).sum(-1, keepdims=True)),
        (row_max(S), lambda S, k, v, gate: S.max(-1, keepdims=True)),
        (K[..., None] * S[1:], lambda S, k, v, gate: k[..., None] * S[:, 1:]),
    ],
)
def test_tensor_operation_matches_numpy(value, compute_expected):
    rng = np.random.default_rng(0)
    inputs = S, K, V, GATE
    arrays = [rng.standard_normal((5, *tensor.dims)) for tensor in inputs]
    bindings = {t.flatten(): a.reshape(5, -1) for t, a in zip(inputs, arrays, strict=True)}
    (actual,) = evaluate_graph([value.flatten()], bindings, NUMPY_OPERATIONS)
    np.testing.assert_allclose(actual.reshape(5, *value.dims), compute_expected(*arrays))


@pytest.mark.parametrize(
    ("build_value", "message"),
    [
        (lambda: V * S, r"multiply to shapes \[B, 2, 4\] and \[B, 2, 3, 4\]; axes are aligned"),
        (lambda: V @ S, r"matmul to shapes \[B, 2, 4\] and \[B, 2, 3, 4\]"),
        (lambda: outer(GATE, V), "expected equal numbers of axes"),
        (lambda: S.reshape(5, -1), r"cannot reshape \[B, 2, 3, 4\] to \(5, 4\)"),
        (lambda: S[:, 1], "only along its first axis"),
        (lambda: S.T * 2, r"transpose of shape \[B, 2, 3, 4\] can only be an operand of @"),
        (lambda: make_value("expand", GATE, attributes=(2, 3, 2)), "cannot apply expand"),
        (lambda: make_value("reduce", GATE, attributes=(-1, 2, -1)), "cannot apply reduce"),
    ],
)
def test_invalid_tensor_operation_names_the_shapes(build_value, message):
    with pytest.raises(EquationError, match=message):
        build_value()


class PerHeadMatrices(Cell):
    def weights(self, I, H, T):
        return {"R": normal(1.0, 2, 3, 4)}

    def state_widths(self, I, H):
        return {"S": (2, 3, 4)}

    def first_states(self, w):
        return {"S": w.R}

    def constraints(self, w):
        return {"R": clip(w.R, -1, 1)}

    def step(self, w, x, S):
        k = x.reshape(2, 3)
        transposed = S.T
        return k @ w.R + transposed @ k, w.R * S


def test_weight_of_three_axes_is_a_tensor():
    step = PerHeadMatrices().trace(6, 8, 2)
    rng = np.random.default_rng(0)
    R = rng.standard_normal((2, 3, 4), "f4")
    x = rng.standard_normal((2, 6), "f4")
    y = CpuScan(step).forward(x, np.array([2]), None, {"R": R}).y
    expected = np.einsum("thk,thkv->thv", x.reshape(2, 2, 3), np.stack([R + R, R + R * R]))
    np.testing.assert_allclose(y.reshape(2, 2, 4), expected, atol=1e-5)
    bindings = {step.weight_values["R"]: R.reshape(6, 4)}
    (constrained,) = evaluate_graph([step.constraints["R"]], bindings, NUMPY_OPERATIONS)
    np.testing.assert_array_equal(constrained, R.reshape(6, 4).clip(-1, 1))


def list_loops(step):
    lowered = lower_graphs(build_layer_graphs(step, ScanOptions(), GradientSpec()), FLOAT32_BYTES)
    stages = lowered.forward.program.body + lowered.backward.program.body
    return [stage for stage in stages if isinstance(stage, VectorLoop)]


def test_code_size_does_not_depend_on_heads_or_head_size():
    small = list_loops(DeltaRule(2).trace(5, 2 * 16, 10))
    large = list_loops(DeltaRule(8).trace(5, 8 * 64, 10))
    assert [len(loop.instructions) for loop in large] == [len(loop.instructions) for loop in small]
    assert sum(loop.width == 8 * 64 * 64 for loop in large) == 4  # two passes in each direction


@pytest.mark.parametrize("cell_name", ["gla", "deltanet", "mlstm", "mamba", "mamba2"])
def test_every_matmul_of_a_block_cell_is_hoisted(cell_name):
    step = get_builtin_cell(cell_name)().trace(5, 32, 10)
    graphs = build_layer_graphs(step, ScanOptions(), GradientSpec(inputs=True))
    lowered = lower_graphs(graphs, FLOAT32_BYTES)
    for program in (lowered.forward.program, lowered.backward.program):
        assert all(len(set(map(type, segment.stages))) == 1 for segment in program.segments)


def test_tape_holds_a_matrix_state_only_once_per_interval():
    step = DeltaRule(4).trace(5, 4 * 32, 10)
    weights = {name: np.zeros(weight.shape, "f4") for name, weight in step.weights.items()}
    step_count = 4 * BLOCK_STEPS
    scan = CpuScan(step, gradient_spec=GradientSpec())
    tape = scan.forward(np.ones((step_count, 5), "f4"), np.array([step_count]), None, weights).tape
    assert tape.activations.size < 4 * step.state_size + step_count * 6 * 128
