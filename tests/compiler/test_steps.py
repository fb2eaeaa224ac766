import copy
import json
import pickle
import random
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pytest

import seqmnist
from seqmnist import cells
from seqmnist.backends.cpu.backend import CpuScan
from seqmnist.backends.cpu.lowering import lower_graphs
from seqmnist.backends.cpu.program import FLOAT32_BYTES, TAPE, Matmul, VectorLoop
from seqmnist.cells import concat, get_builtin_cell, orthogonal, tanh, zeros
from seqmnist.compiler.interpreter import NUMPY_OPERATIONS, evaluate_graph
from seqmnist.compiler.ir import EquationError
from seqmnist.compiler.scan_graph import GradientSpec, ScanOptions, build_layer_graphs
from seqmnist.compiler.serialization import compute_step_digest, deserialize_step, serialize_step
from tests.compiler.random_cells import make_case

CELL_SOURCE = """\
from typing import TYPE_CHECKING

from seqmnist.cells import Cell, glorot, tanh

if TYPE_CHECKING:
    from seqmnist.cells import Value, Weights


class Custom(Cell):
    def weights(self, I, H, T):
        return {"kernel": WEIGHT}

    def state_widths(self, I, H):
        return {"h": WIDTH}

    def step(self, w: Weights, x: Value, h: Value) -> Value:
        total = h + TERM
        return tanh(total)
"""


def trace_function(step, **shapes):
    weights = {name: zeros(*shape) for name, shape in shapes.items()}
    cell_class = type("Custom", (seqmnist.Cell,), {"step": step, "weights": lambda *_: weights})
    return cell_class().trace(3, 16, 10)


def trace_source(WEIGHT="glorot(I, H)", WIDTH="H", TERM="x @ w.kernel"):
    source = CELL_SOURCE.replace("WEIGHT", WEIGHT).replace("WIDTH", WIDTH).replace("TERM", TERM)
    namespace = {}
    exec(compile(source, str(Path("cells", "mycell.py")), "exec"), namespace)
    return namespace["Custom"]().trace(3, 16, 10)


def lower_step(step, **spec):
    graphs = build_layer_graphs(step, ScanOptions(), GradientSpec(**spec))
    return lower_graphs(graphs, FLOAT32_BYTES)


def list_matmul_shapes(lowered_pass):
    stages = lowered_pass.program.body
    return [(stage.depth, stage.width) for stage in stages if isinstance(stage, Matmul)]


def convert_to_json(step):
    return json.loads(json.dumps(serialize_step(step)))


def test_serialized_and_copied_steps_are_equal_to_the_original():
    for seed in range(20):
        step = make_case(seed).step
        for restored in (deserialize_step(convert_to_json(step)), copy.deepcopy(step)):
            assert restored.results == step.results
            assert compute_step_digest(restored) == compute_step_digest(step)


def test_digest_of_the_lstm_is_stable_across_releases():
    assert compute_step_digest(get_builtin_cell("lstm")().trace(3, 4, 5)) == "ddf9e79faff3"


def test_digest_depends_on_equations_and_not_on_names_or_random_streams():
    def original(self, w, x, h):
        noisy = cells.dropout(h, 0.5)
        return tanh(noisy + x @ w.a)

    def renamed(self, w, x, h):
        other = cells.dropout(h, 0.5)
        return tanh(other + x @ w.a)

    def edited(self, w, x, h):
        return tanh(cells.dropout(h, 0.4) + x @ w.a)

    step = trace_function(original, a=(3, 16))
    digest = compute_step_digest(step)
    assert compute_step_digest(trace_function(renamed, a=(3, 16))) == digest
    assert compute_step_digest(pickle.loads(pickle.dumps(step))) == digest
    assert compute_step_digest(trace_function(edited, a=(3, 16))) != digest
    assert list(step.signals) == ["noisy", "h"]


def test_cell_annotations_may_be_imported_under_type_checking():
    assert list(trace_source().states) == ["h"]


@pytest.mark.parametrize(
    ("replacement", "expected"),
    [
        ({"TERM": "x"}, "line 17: cannot apply add to shapes [B, 16] and [B, 3]"),
        ({"TERM": "x @ w.kernel.T"}, "line 17: cannot apply matmul to shapes [B, 3] and [16, 3]"),
        ({"TERM": "x @ w.kernal"}, "line 17: AttributeError: there is no weight 'kernal'"),
        ({"TERM": "undefined"}, "line 17: NameError: name 'undefined' is not defined"),
        ({"WIDTH": "1.5"}, "line 13: state_widths() gave 1.5 for state 'h'"),
        ({"WEIGHT": "0.5"}, "line 10: weights() gave a float for 'kernel'"),
    ],
)
def test_error_in_a_cell_names_its_file_and_line(replacement, expected):
    with pytest.raises(EquationError) as error:
        trace_source(**replacement)
    assert str(error.value).startswith(f"mycell.py, {expected}")


@pytest.mark.parametrize(
    ("step", "message"),
    [
        (lambda self, w, x, h: h if h > 0 else -h, "use where"),
        (lambda self, w, x, h: x, r"starts with shape \[1, 16\], and its next .* \[B, 3\]"),
        (lambda self, w, x, h: (h, h, h), "returned 3 values; expected 1"),
        (lambda self, w, x, h: None, "returned None"),
        (lambda self, w, x, h: h[0, :], "cannot index the batch axis"),
    ],
)
def test_invalid_equations_are_rejected(step, message):
    with pytest.raises(EquationError, match=rf"test_steps.py, line \d+: .*{message}"):
        trace_function(step, a=(3, 16))


def corrupt_entry(data, rng):
    """Replace, perturb, delete or duplicate one entry of `data`, at any depth."""
    container = data if rng.random() < 0.3 else data["values"]
    while True:
        key = rng.choice(list(container) if isinstance(container, dict) else range(len(container)))
        entry = container[key]
        if not isinstance(entry, list | dict) or not entry or rng.random() < 0.15:
            break
        container = entry
    if type(entry) is int and rng.random() < 0.7:
        container[key] = entry + rng.choice([-1, 1, 2, -entry - 1, 1 << 20, 1 << 40])
    elif isinstance(container, list) and rng.random() < 0.4:
        container[key : key + 1] = rng.choice([[], [entry, entry]])
    else:
        names = [
            "add",
            "matmul",
            "outer",
            "fused_matmul",
            "sum",
            "slice",
            "concat",
            "repeat",
            "expand",
            "reduce",
            "row",
        ]
        container[key] = rng.choice([None, 0, -1, True, 1.5, "x", [], {}, [[0]], *names])
    return data


def assert_kernel_matches_interpreter(step):
    weights = {name: np.full(weight.shape, 0.2, "f4") for name, weight in step.weights.items()}
    x = np.linspace(-1, 1, step.inputs, dtype="f4")[None]
    bindings = {
        value: weights[name].reshape(value.shape) for name, value in step.weight_values.items()
    }
    initial_values = [state.initial for state in step.states.values()]
    initial_states = evaluate_graph(initial_values, bindings, NUMPY_OPERATIONS)
    bindings |= {step.x: x, **dict(zip(step.state_inputs.values(), initial_states, strict=True))}
    with np.errstate(all="ignore"):
        expected = evaluate_graph([step.output], bindings, NUMPY_OPERATIONS)[0]
    actual = CpuScan(step).forward(x, np.ones(1, int), None, weights).y
    np.testing.assert_allclose(actual, expected, atol=1e-4)


def test_corrupt_step_is_rejected_or_runs_correctly():
    """Any step that passes validation must be safe, because the kernel checks no bounds."""
    rng = random.Random(0)
    executed_count = 0
    for _ in range(2000):
        original = get_builtin_cell(rng.choice(["lstm", "ln-lstm", "lru", "deltanet"]))().trace(
            3, 8, 10
        )
        try:
            step = deserialize_step(corrupt_entry(convert_to_json(original), rng))
        except EquationError:
            continue
        lower_step(step, inputs=True)
        if step.results != original.results and executed_count < 25:
            assert_kernel_matches_interpreter(step)
            executed_count += 1
    assert executed_count == 25


def test_summed_matmuls_are_fused_in_either_notation():
    def separate_matmuls(self, w, x, h):
        return tanh(x @ w.a + w.bias + h @ w.b)

    def concatenated_operand(self, w, x, h):
        return tanh(concat(x, h) @ w.both + w.bias)

    for function in (separate_matmuls, concatenated_operand):
        step = trace_function(function, a=(3, 16), b=(16, 16), both=(19, 16), bias=(16,))
        lowered = lower_step(step)
        assert list_matmul_shapes(lowered.forward) == [(19, 16)]
        assert list_matmul_shapes(lowered.backward) == [(16, 16)]  # no gradient for x


def test_lstm_gates_share_one_loop_and_the_tape_saves_five_activations():
    program = lower_step(get_builtin_cell("lstm")().trace(31, 64, 10)).forward.program
    gate_loops = [
        stage
        for stage in program.body
        if isinstance(stage, VectorLoop)
        and any(instruction.operation == "sigmoid" for instruction in stage.instructions)
    ]
    assert len(gate_loops) == 1
    gradient_operand = 31 + 1 + 64
    padding = 16
    assert program.row_strides[TAPE] == FLOAT32_BYTES * (5 * 64 + gradient_operand + padding)


def test_state_without_trainable_dependencies_has_no_backward_matmul():
    @dataclass
    class Reservoir(seqmnist.Cell):
        def weights(self, I, H, T):
            return {"kernel": cells.frozen(orthogonal(I, H)), "gain": cells.ones(H)}

        def step(self, w, x, h):
            h = tanh(concat(x, h) @ w.kernel)
            return h * w.gain, h

    step = Reservoir().trace(3, 16, 10)
    assert list_matmul_shapes(lower_step(step).backward) == []
    assert len(list_matmul_shapes(lower_step(step, inputs=True).backward)) == 2
