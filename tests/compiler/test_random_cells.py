"""The generated code against TensorFlow's autodiff. SEQMNIST_RANDOM_CELLS sets the cell count."""

import dataclasses
import os

import numpy as np
import pytest

from seqmnist.backends.cpu.target import get_host_target
from seqmnist.compiler.interpreter import NUMPY_OPERATIONS, evaluate_graph
from seqmnist.compiler.ir import PRIMITIVES
from seqmnist.integrations.tensorflow.operations import TENSORFLOW_OPERATIONS
from seqmnist.integrations.tensorflow.tf_import import tf
from tests.compiler.random_cells import compute_max_error, enable_stress_mode, make_case, run_on_cpu

SEEDS = range(int(os.environ.get("SEQMNIST_RANDOM_CELLS", 40)))
FLOAT64_OPERATIONS = {
    **TENSORFLOW_OPERATIONS,
    "constant": lambda *attributes: tf.constant(
        NUMPY_OPERATIONS["constant"](*attributes), "float64"
    ),
}
DISCONTINUOUS_OPERATIONS = {"floor", "greater", "maximum", "minimum", "abs", "max"}


@pytest.fixture(autouse=True)
def stress_mode(monkeypatch):
    enable_stress_mode(monkeypatch.setattr)


def make_generic_target(features):
    return dataclasses.replace(get_host_target(), cpu="generic", features=features)


def run_on_tensorflow(case):
    step = case.step

    def orient_steps(steps):
        return tf.reverse_sequence(steps, case.lengths, 1) if case.reverse else steps

    weights = {name: tf.Variable(array.astype(float)) for name, array in case.weights.items()}
    x = tf.Variable(case.x.astype(float))
    with tf.GradientTape() as tape:
        bindings = {
            value: tf.reshape(weights[name], value.shape)
            for name, value in step.weight_values.items()
        }
        if case.initial_state is None:
            initial_values = [state.initial for state in step.states.values()]
            rows = evaluate_graph(initial_values, bindings, FLOAT64_OPERATIONS)
            initial_state = tf.tile(tf.concat(rows, 1), [len(case.lengths), 1])
        else:
            initial_state = tf.constant(case.initial_state.astype(float))
        tape.watch(initial_state)
        state = initial_state
        outputs = []
        for time, inputs in enumerate(tf.unstack(orient_steps(x), axis=1)):
            bindings[step.x] = inputs
            for name, columns in step.state_slices.items():
                bindings[step.state_inputs[name]] = state[:, columns]
            output, *next_states = evaluate_graph(step.results, bindings, FLOAT64_OPERATIONS)
            state = tf.where(case.mask[:, time, None], tf.concat(next_states, 1), state)
            outputs.append(output)
        y = tf.stack(outputs, axis=1)
        if case.return_sequences:
            y = orient_steps(y)[case.mask]
        else:
            y = tf.gather(y, case.lengths - 1, batch_dims=1)
        loss = tf.reduce_sum(y * case.d_y)
        if case.d_final_state is not None:
            loss += tf.reduce_sum(state * case.d_final_state)
    d_x, d_state, d_weights = tape.gradient(loss, [x, initial_state, weights], None, "zero")
    results = {"y": y, "final_state": state, "d_x": d_x[case.mask]}
    if case.initial_state is not None:
        results["d_initial_state"] = d_state
    return results | {
        f"d_{name}": d for name, d in d_weights.items() if step.weights[name].trainable
    }


def assert_identical_bits(actual, expected):
    for name, array in expected.items():
        assert actual[name].tobytes() == array.tobytes(), name


def test_random_cells_cover_every_deterministic_operation():
    used = {
        value.operation for seed in range(40) for value in make_case(seed, seed < 3).step.values
    }
    public = {name for name, primitive in PRIMITIVES.items() if not primitive.is_internal}
    # The derivatives of max and sum use equal and broadcast.
    assert public - used <= {"equal", "broadcast", "uniform", "training"}


@pytest.mark.parametrize("seed", SEEDS)
def test_random_cell_matches_tensorflow_on_any_thread_count(seed):
    case = make_case(seed)
    serial = run_on_cpu(case)
    assert compute_max_error(serial, run_on_tensorflow(case)) < 1e-5
    assert_identical_bits(run_on_cpu(case, threads=3), serial)


@pytest.mark.parametrize("seed", SEEDS[: len(SEEDS) // 3])
def test_random_matrix_cell_matches_tensorflow_on_any_thread_count(seed):
    case = make_case(seed, has_matrix_state=True)
    serial = run_on_cpu(case)
    assert compute_max_error(serial, run_on_tensorflow(case)) < 2e-5
    assert_identical_bits(run_on_cpu(case, threads=3), serial)


@pytest.mark.parametrize("features", ["", "+avx2,+fma"], ids=["generic", "avx2"])
def test_random_cell_matches_tensorflow_on_other_instruction_sets(features):
    if features and not get_host_target().has_feature("avx2"):
        pytest.skip("this CPU lacks AVX2")
    for seed in range(100, 100 + len(SEEDS) // 6):
        case = make_case(seed, has_matrix_state=seed % 3 == 0)
        actual = run_on_cpu(case, 2, target=make_generic_target(features))
        assert compute_max_error(actual, run_on_tensorflow(case)) < 1e-5, seed


def is_smooth(step):
    """Rounding can move a value across a discontinuity, which changes gradients arbitrarily."""
    return DISCONTINUOUS_OPERATIONS.isdisjoint(value.operation for value in step.values)


def measure_sensitivity(case, expected):
    """Return the largest float32 error caused by noise of one bfloat16 rounding in the inputs."""
    rng = np.random.default_rng(0)

    def perturb(array):
        return np.array(array * (1 + rng.uniform(-1, 1, array.shape) * 2**-8), np.float32)

    errors = []
    for _ in range(3):
        weights = {name: perturb(array) for name, array in case.weights.items()}
        perturbed = case._replace(weights=weights, x=perturb(case.x), d_y=perturb(case.d_y))
        errors.append(compute_max_error(run_on_cpu(perturbed), expected))
    return max(errors)


def test_bfloat16_is_close_to_float32_for_every_smooth_cell():
    cases = [case for case in map(make_case, range(60)) if is_smooth(case.step)][:10]
    assert len(cases) == 10
    errors = []
    for case in cases:
        serial = run_on_cpu(case, 1, "bfloat16")
        assert_identical_bits(run_on_cpu(case, 3, "bfloat16"), serial)
        emulated = run_on_cpu(case, 2, "bfloat16", make_generic_target(""))
        assert compute_max_error(emulated, serial) < 5e-3
        expected = run_on_cpu(case)
        errors.append(compute_max_error(serial, expected))
        assert errors[-1] < 4 * measure_sensitivity(case, expected)
    assert np.median(errors) > 1e-4  # the operands really are rounded
