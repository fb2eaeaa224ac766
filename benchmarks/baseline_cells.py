"""The benchmarked cells, written once for all peer libraries.

Each step function takes `ops`, a namespace of the library's functions; `projection`, the
[B, gate_count * H] input projection, which a peer computes for all time steps in one matmul;
`states`, a tuple of [B, H]; and `weights`. It returns the next states, with the output first.
"""

from collections.abc import Callable
from typing import NamedTuple


class BaselineCell(NamedTuple):
    step: Callable
    state_count: int
    gate_count: int  # of the input projection
    matrix_gate_counts: tuple[int, ...] = ()  # one entry per recurrent matrix
    vector_gate_counts: tuple[int, ...] = ()  # one entry per vector; these follow the matrices
    seqmnist_name: str = ""  # the value of --cell, if it differs from the key in CELLS

    def get_weight_shapes(self, hidden):
        matrices = [(hidden, count * hidden) for count in self.matrix_gate_counts]
        return matrices + [(count * hidden,) for count in self.vector_gate_counts]


def step_lstm(ops, projection, states, weights):
    h, c = states
    (kernel,) = weights
    i, f, g, o = ops.split(projection + ops.matmul(h, kernel), 4)
    c = ops.sigmoid(f) * c + ops.sigmoid(i) * ops.tanh(g)
    return ops.sigmoid(o) * ops.tanh(c), c


def step_gru(ops, projection, states, weights):
    (h,) = states
    kernel, bias = weights
    x_update, x_reset, x_candidate = ops.split(projection, 3)
    h_update, h_reset, h_candidate = ops.split(ops.matmul(h, kernel) + bias, 3)
    candidate = ops.tanh(x_candidate + ops.sigmoid(x_reset + h_reset) * h_candidate)
    return (candidate + ops.sigmoid(x_update + h_update) * (h - candidate),)


def step_rnn(ops, projection, states, weights):
    (h,) = states
    (kernel,) = weights
    return (ops.tanh(projection + ops.matmul(h, kernel)),)


def step_ln_lstm(ops, projection, states, weights):
    h, c = states
    kernel, x_gain, x_bias, h_gain, h_bias, c_gain, c_bias = weights
    from_input = ops.layer_norm(projection, x_gain, x_bias)
    from_state = ops.layer_norm(ops.matmul(h, kernel), h_gain, h_bias)
    i, f, g, o = ops.split(from_input + from_state, 4)
    c = ops.sigmoid(f) * c + ops.sigmoid(i) * ops.tanh(g)
    return ops.sigmoid(o) * ops.tanh(ops.layer_norm(c, c_gain, c_bias)), c


def step_mingru(ops, projection, states, weights):
    (h,) = states
    gate, preactivation = ops.split(projection, 2)
    positive_part = (preactivation + abs(preactivation)) / 2
    candidate = positive_part + ops.sigmoid(preactivation - positive_part)
    return (h + ops.sigmoid(gate) * (candidate - h),)


def step_lem(ops, projection, states, weights):
    h, z = states
    h_kernel, z_kernel = weights
    x_z_gate, x_h_gate, x_z, x_h = ops.split(projection, 4)
    h_z_gate, h_h_gate, h_z = ops.split(ops.matmul(h, h_kernel), 3)
    z = z + ops.sigmoid(x_z_gate + h_z_gate) * (ops.tanh(x_z + h_z) - z)
    h = h + ops.sigmoid(x_h_gate + h_h_gate) * (ops.tanh(x_h + ops.matmul(z, z_kernel)) - h)
    return h, z


def step_minimal_gated(ops, projection, states, weights):
    (h,) = states
    gate_kernel, candidate_kernel = weights
    x_gate, x_candidate = ops.split(projection, 2)
    f = ops.sigmoid(x_gate + ops.matmul(h, gate_kernel))
    return ((1 - f) * h + f * ops.tanh(x_candidate + ops.matmul(f * h, candidate_kernel)),)


CELLS = {
    "lstm": BaselineCell(step_lstm, state_count=2, gate_count=4, matrix_gate_counts=(4,)),
    "gru": BaselineCell(
        step_gru, state_count=1, gate_count=3, matrix_gate_counts=(3,), vector_gate_counts=(3,)
    ),
    "rnn": BaselineCell(step_rnn, state_count=1, gate_count=1, matrix_gate_counts=(1,)),
    "ln-lstm": BaselineCell(
        step_ln_lstm,
        state_count=2,
        gate_count=4,
        matrix_gate_counts=(4,),
        vector_gate_counts=(4, 4, 4, 4, 1, 1),
    ),
    "mingru": BaselineCell(step_mingru, state_count=1, gate_count=2),
    "lem": BaselineCell(step_lem, state_count=2, gate_count=4, matrix_gate_counts=(3, 1)),
    "a Keras cell": BaselineCell(
        step_minimal_gated,
        state_count=1,
        gate_count=2,
        matrix_gate_counts=(1, 1),
        seqmnist_name="examples.minimal_gated:MinimalGated",
    ),
}
