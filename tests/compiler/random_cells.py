"""Random cells that use every operation, each with a batch to run on. Imports no TensorFlow."""

import math
import pickle
import random
import sys
from pathlib import Path
from typing import NamedTuple

import numpy as np

from seqmnist.backends.cpu import lowering
from seqmnist.backends.cpu.backend import CpuScan
from seqmnist.backends.cpu.options import CpuOptions
from seqmnist.backends.cpu.runtime import batch_partition, buffers, command_queue
from seqmnist.backends.cpu.target import get_host_target
from seqmnist.compiler import ops
from seqmnist.compiler.ir import (
    find_dependents,
    make_input,
    make_value,
    make_weight,
    topological_sort,
)
from seqmnist.compiler.scan_graph import GradientSpec, ScanOptions
from seqmnist.compiler.step import State, Step, Weight, make_state_input
from seqmnist.compiler.tensor import outer

WIDTHS = (1, 2, 3, 7, 16, 17, 33, 70)
UNARY_FUNCTIONS = [
    ops.tanh,
    ops.sigmoid,
    ops.softplus,
    ops.sin,
    ops.cos,
    ops.erf,
    ops.relu,
    ops.silu,
    ops.gelu,
    ops.softmax,
    abs,
    ops.log_softmax,
    ops.stop_gradient,
    lambda a: -a,
    lambda a: ops.exp(ops.tanh(a)),
    lambda a: a * a * 0.3,
    lambda a: ops.log(1 + a * a),
    lambda a: ops.sqrt(0.5 + a * a),
    lambda a: ops.layer_norm(a, 0.3),
    lambda a: ops.clip(a, -0.4, 0.6),
    lambda a: (1 + a * a) ** -0.7,
    lambda a: a - ops.floor(a + 0.37),
]
BINARY_FUNCTIONS = [
    lambda a, b: a + b,
    lambda a, b: a - b,
    lambda a, b: a * ops.tanh(b),
    ops.maximum,
    ops.minimum,
    lambda a, b: a / (1.5 + ops.sin(b)),
    lambda a, b: ops.where(a > b + 0.1, a, 0.5 * b),
]


class StepGenerator:
    def __init__(self, seed):
        self.random = random.Random(seed)
        self.choose = self.random.choice
        self.weights = {}
        self.values = []

    def make_weight(self, *shape):
        """Return a new weight, or sometimes an earlier one of this shape."""
        existing = [name for name, weight in self.weights.items() if weight.shape == shape]
        is_reused = existing and self.random.random() < 0.3
        name = self.choose(existing) if is_reused else f"w{len(self.weights)}"
        self.weights.setdefault(name, Weight(shape, trainable=self.random.random() < 0.85))
        return make_weight(name, shape)

    def make_invariant(self, rows, columns):
        """Return a weight, or a function of weights."""
        weight = self.make_weight
        builders = [
            *[lambda: weight(rows, columns)] * 4,
            lambda: weight(columns, rows).T,
            lambda: weight(rows + 2, columns + 3)[1 : rows + 1, 2 : columns + 2],
            lambda: ops.tanh(weight(rows, columns)) * ops.sigmoid(weight()),
            lambda: weight(rows, 2) @ weight(2, columns) * 0.3,
            lambda: ops.reshape(weight(rows * columns), rows, columns),
            lambda: ops.concat(weight(1, columns), weight(rows, columns), axis=0)[:rows, :],
            lambda: weight(rows, columns) - make_value("sum", weight(2, columns), attributes=(0,)),
        ]
        return self.choose(builders)()

    def project(self, value, width):
        return value @ self.make_invariant(value.width, width)

    def choose_value(self, width):
        """Return an earlier value, sliced, extended or projected to `width`."""
        value = self.choose(self.values[-4:] + self.values)
        if value.width == width:
            return value
        if value.width > width and self.random.random() < 0.6:
            start = self.random.randrange(value.width - width + 1)
            return value[:, start : start + width]
        if value.width < width and self.random.random() < 0.4:
            return ops.concat(value, self.choose_value(width - value.width))
        return self.project(value, width)

    def make_value(self):
        a = self.choose(self.values[-3:] + self.values)
        width = self.choose(WIDTHS)
        b = self.choose(self.values)
        choose = self.choose
        builders = [
            *[lambda: choose(UNARY_FUNCTIONS)(a)] * 3,
            *[lambda: choose(BINARY_FUNCTIONS)(a, self.choose_value(a.width))] * 3,
            lambda: choose(BINARY_FUNCTIONS)(a, self.make_invariant(1, choose([1, a.width]))),
            lambda: choose(BINARY_FUNCTIONS)(a, choose([ops.mean, ops.row_max])(b)),
            lambda: self.project(ops.concat(a, b), width) + self.make_invariant(1, width),
            lambda: self.project(a, width) + self.choose_value(width) + self.project(b, width),
            lambda: ops.concat(
                a[:, : self.random.randint(1, a.width)], self.make_invariant(1, 2), b
            ),
        ]
        return choose(builders)()

    def make_shift_register(self, state):
        """The kernel must not overwrite columns of `state` that it has yet to move."""
        new_column = ops.tanh(self.choose_value(1))
        return ops.concat(new_column, state[:, :-1]) if state.width > 1 else new_column

    def make_step(self):
        x = make_input("x", self.choose(WIDTHS))
        state_inputs = {
            f"s{index}": make_state_input(f"s{index}", self.choose(WIDTHS))
            for index in range(self.choose([1, 2, 3]))
        }
        self.values = [x, *state_inputs.values()]
        for _ in range(self.random.randint(3, 14)):
            self.values.append(self.make_value())
        states = {}
        for name, state in state_inputs.items():
            value = self.choose_value(state.width)
            candidates = [*[ops.tanh(value)] * 2, value * 0.3, self.make_shift_register(state)]
            next_state = self.choose(candidates)
            states[name] = State(self.make_invariant(1, state.width), next_state)
            self.values.append(next_state)
        output = self.choose([self.values[-1], ops.concat(*self.values[-4:]), self.make_value()])
        return Step(x.width, self.weights, states, output)


class MatrixStepGenerator(StepGenerator):
    """Adds a matrix state and a convolution to a random step, with feedback in both directions.

    Half of the steps have no other state, so that their matmuls can be hoisted.
    """

    def choose_tensor(self, *dims):
        return ops.tanh(self.choose_value(math.prod(dims))).reshape(*dims)

    def make_step(self):
        step = super().make_step()
        choose = self.choose
        has_feedback = choose([False, True])
        if not has_feedback:
            recurrent = find_dependents(step.state_inputs.values(), topological_sort(self.values))
            self.values = [value for value in self.values if value not in recurrent]
        tensor = self.choose_tensor
        heads = choose([1, 2, 3])
        key_size = choose([1, 2, 5, 16])
        value_size = choose([1, 3, 8, 19, 40])
        dims = heads, key_size, value_size
        matrix = make_state_input("matrix", math.prod(dims)).reshape(dims)
        history = make_state_input("history", 2 * heads * key_size)
        kernel = self.make_weight(3, heads * key_size)
        key, history = ops.causal_conv(tensor(heads * key_size), history, kernel)
        key = choose([ops.l2_normalize, ops.softmax, ops.tanh])(key.reshape(heads, key_size) + 2)
        gates = [
            lambda: tensor(heads),
            lambda: tensor(heads, key_size),
            lambda: tensor(1, key_size),
            lambda: tensor(heads, 1, value_size),
            lambda: ops.sigmoid(tensor(heads) * self.make_weight(*dims).reshape(dims)),
        ]
        matrix = choose(gates)() * matrix
        value = tensor(heads, value_size)
        if self.random.random() < 0.6:
            value = value - 0.3 * (key @ matrix)
        matrix = matrix + outer(key, value)
        if self.random.random() < 0.3:
            matrix = ops.tanh(matrix)
        readouts = [
            lambda: ops.rms_norm(tensor(heads, key_size) @ matrix, 0.3),
            lambda: matrix @ tensor(heads, value_size),
            lambda: tensor(value_size) @ matrix.reshape(value_size, -1),  # another loop nest
            lambda: self.project(matrix.flatten(), 3) + ops.mean(matrix.flatten()),
            lambda: matrix @ self.make_weight(value_size, 2) if value_size > 1 else matrix,
        ]
        readout = ops.concat(*(choose(readouts)().flatten() for _ in range(2)))
        first = step.states["s0"]
        feedback = ops.tanh(first.next + self.project(readout, first.next.width))
        vector_states = step.states | {"s0": choose([first, State(first.initial, feedback)])}
        states = (vector_states if has_feedback else {}) | {
            "matrix": State(self.make_invariant(1, math.prod(dims)), matrix.flatten()),
            "history": State(self.make_invariant(1, history.width), history),
        }
        return Step(step.inputs, self.weights, states, readout)


class Case(NamedTuple):
    step: Step
    weights: dict
    x: np.ndarray  # [B, T, I]
    lengths: np.ndarray
    initial_state: np.ndarray | None  # None for the step's own
    return_sequences: bool
    reverse: bool
    d_y: np.ndarray
    d_final_state: np.ndarray | None

    @property
    def mask(self):
        return np.arange(self.x.shape[1]) < self.lengths[:, None]


def make_case(seed, has_matrix_state=False):
    step = (MatrixStepGenerator if has_matrix_state else StepGenerator)(seed).make_step()
    rng = np.random.default_rng(seed)

    def sample_normal(*shape):
        return np.array(rng.standard_normal(shape), np.float32)

    def sample_state():
        parts = [sample_normal(batch_size, state.width) for state in step.state_inputs.values()]
        return np.hstack(parts)

    batch_size = rng.choice([1, 5, 13])
    return_sequences, reverse, has_initial_state = (rng.random(3) < 0.6).tolist()
    lengths = rng.integers(1, 9 if has_matrix_state else 5, batch_size)
    weights = {name: sample_normal(*weight.shape) for name, weight in step.weights.items()}
    for array in weights.values():
        array *= max(array.shape or [1]) ** -0.5
    d_y = sample_normal(lengths.sum() if return_sequences else batch_size, step.output.width)
    state = sample_state() if has_initial_state else None
    d_state = sample_state() if has_initial_state else None
    x = sample_normal(batch_size, lengths.max(), step.inputs)
    return Case(step, weights, x, lengths, state, return_sequences, reverse, d_y, d_state)


def run_on_cpu(case, threads=1, precision="float32", target=None):
    """Return every result and gradient, by name."""
    scan = CpuScan(
        case.step,
        ScanOptions(return_sequences=case.return_sequences),
        GradientSpec(inputs=True, states=case.initial_state is not None),
        CpuOptions(threads, precision, target or get_host_target()),
    )
    y, final_state, tape = scan.forward(
        case.x[case.mask], case.lengths, case.initial_state, case.weights, reverse=case.reverse
    )
    gradients = scan.backward(tape, case.d_y, case.d_final_state)
    results = {"y": y, "final_state": final_state, "d_x": gradients.x}
    if case.initial_state is not None:
        results["d_initial_state"] = gradients.initial_state
    return results | {f"d_{name}": gradient for name, gradient in gradients.weights.items()}


def compute_max_error(actual, expected):
    """Return the largest error relative to its array's largest value or 1; NaN if any is NaN."""
    assert actual.keys() == expected.keys()
    errors = [
        np.abs(actual[name] - np.array(value)).max() / max(1, np.abs(value).max())
        for name, value in expected.items()
    ]
    return np.max(errors)


def enable_stress_mode(set_attribute):
    """Fill new memory with NaN, and split even a tiny batch into chunks and across threads."""
    set_attribute(
        buffers, "allocate_uninitialized", lambda size, dtype: np.full(size, np.nan, dtype)
    )
    set_attribute(batch_partition, "CHUNK_ROWS", 9)
    set_attribute(lowering, "BLOCK_STEPS", 3)
    set_attribute(command_queue, "MIN_COST_PER_THREAD", 1)


if __name__ == "__main__":  # for an emulated CPU: OUTPUT_PATH PRECISION SEED...
    enable_stress_mode(setattr)
    output_path, precision, *seeds = sys.argv[1:]
    results = [run_on_cpu(make_case(int(seed)), 2, precision) for seed in seeds]
    Path(output_path).write_bytes(pickle.dumps(results))
