"""Compare each built-in cell with a NumPy reference implementation of its published equations."""

import types

import numpy as np
import pytest
from scipy.linalg import expm
from scipy.special import eval_sh_legendre, expit, ndtr

from seqmnist.cells import BUILTIN_CELLS, get_builtin_cell
from seqmnist.cells.initializers import InitializerContext
from seqmnist.cells.lmu import build_legendre_transition
from seqmnist.compiler.interpreter import NUMPY_OPERATIONS, evaluate_graph
from tests.cells import block_references

B = 2
T = 12
I = 3
H = 5
ZERO_STATE = np.zeros((B, H))


def project_gates(kernel, bias, x, h, parts):
    return np.split(x @ kernel[:I] + h @ kernel[I:] + bias, parts, axis=1)


def standardize_rows(a):
    return (a - a.mean(1, keepdims=True)) / np.sqrt(a.var(1, keepdims=True) + 1e-5)


def run_rnn(w, xs, h=ZERO_STATE):
    for x in xs:
        h = np.tanh(x @ w.kernel[:I] + h @ w.kernel[I:] + w.bias)
        yield h


def run_lstm(w, xs, h=ZERO_STATE, c=ZERO_STATE):
    for x in xs:
        i, f, g, o = project_gates(w.kernel, w.bias, x, h, 4)
        c = expit(f) * c + expit(i) * np.tanh(g)
        h = expit(o) * np.tanh(c)
        yield h


def run_gru(w, xs, h=ZERO_STATE):
    for x in xs:
        z, r = map(expit, project_gates(w.gates, w.gates_bias, x, h, 2))
        n = x @ w.from_input + w.from_input_bias + r * (h @ w.from_state + w.from_state_bias)
        h = z * h + (1 - z) * np.tanh(n)
        yield h


def run_ln_lstm(w, xs, h=ZERO_STATE, c=ZERO_STATE, joint_norm=False):
    for x in xs:
        if joint_norm:
            gates = w.gain * standardize_rows(np.hstack([x, h]) @ w.kernel)
        else:
            gates = w.gain * standardize_rows(h @ w.kernel)
            gates += w.input_gain * standardize_rows(x @ w.input_kernel)
        i, f, g, o = np.split(gates + w.bias, 4, axis=1)
        c = expit(f) * c + expit(i) * np.tanh(g)
        h = expit(o) * np.tanh(w.c_gain * standardize_rows(c) + w.c_bias)
        yield h


def run_janet(w, xs, c=ZERO_STATE, beta=1):
    for x in xs:
        s, g = project_gates(w.kernel, w.bias, x, c, 2)
        c = expit(s) * c + (1 - expit(s - beta)) * np.tanh(g)
        yield c


def run_ur_lstm(w, xs, h=ZERO_STATE, c=ZERO_STATE):
    for x in xs:
        f, r, u, o = project_gates(w.kernel, w.bias, x, h, 4)
        g = expit(r) * (1 - (1 - expit(f)) ** 2) + (1 - expit(r)) * expit(f) ** 2
        c = g * c + (1 - g) * np.tanh(u)
        h = expit(o) * np.tanh(c)
        yield h


def run_mingru(w, xs, h=ZERO_STATE, linear_candidate=False):
    for x in xs:
        z, candidate = np.split(x @ w.kernel + w.bias, 2, axis=1)
        if not linear_candidate:
            candidate = np.where(candidate >= 0, candidate + 0.5, expit(candidate))
        h = (1 - expit(z)) * h + expit(z) * candidate
        yield h


def run_indrnn(w, xs, h=ZERO_STATE):
    for x in xs:
        h = np.maximum(x @ w.kernel + h @ np.diag(w.feedback) + w.bias, 0)
        yield h


def run_cornn(w, xs, y=ZERO_STATE, z=ZERO_STATE, dt=0.25, gamma=2.7, spread=1.0, epsilon=4.7):
    gamma = gamma * spread ** -np.linspace(0, 1, H)
    for x in xs:
        force = np.tanh(x @ w.kernel[:I] + y @ w.kernel[I:] + z @ w.from_velocity + w.bias)
        z = z + dt * force - dt * gamma * y - dt * epsilon * z
        y = y + dt * z
        yield y


def run_lem(w, xs, y=ZERO_STATE, z=ZERO_STATE, dt=1.0):
    for x in xs:
        z_gate, y_gate, z_candidate = project_gates(w.kernel, w.bias, x, y, 3)
        z = (1 - dt * expit(z_gate)) * z + dt * expit(z_gate) * np.tanh(z_candidate)
        (y_candidate,) = project_gates(w.from_z, w.from_z_bias, x, z, 1)
        y = (1 - dt * expit(y_gate)) * y + dt * expit(y_gate) * np.tanh(y_candidate)
        yield y


def run_lmu(
    w,
    xs,
    h=ZERO_STATE,
    order=H,
    theta=T,
    feedback=True,
    memory_only=False,
    rescale=False,
    bias=False,
):
    """Use the paper's A and B with a zero-order hold. The cell's memory is `m / scale`."""

    def get_sign(i, j):
        return -1 if i < j else (-1) ** (i - j + 1)

    a = (
        np.array([[(2 * i + 1) * get_sign(i, j) for j in range(order)] for i in range(order)])
        / theta
    )
    b = np.array([(2 * i + 1) * (-1) ** i for i in range(order)]) / theta
    b = np.linalg.solve(a, (expm(a) - np.eye(order)) @ b)
    a = expm(a)
    m = np.zeros((B, order))
    scale = b / w.memory[0] if rescale else 1
    for x in xs:
        u = x @ w.encoder
        if feedback and not memory_only:
            u = u + h @ w.feedback[:H] + m / scale @ w.feedback[H:]
        m = m @ a.T + u * b
        if memory_only:
            h = m / scale
        else:
            h = np.tanh(np.hstack([x, h, m / scale]) @ w.kernel + (w.bias if bias else 0))
        yield h


def run_lru(w, xs, state=ZERO_STATE, fused_readout=False):
    eigenvalues = np.exp(-np.exp(w.log_decay) + 1j * np.exp(w.log_angle))
    input_kernel = w.kernel[:, :H] + 1j * w.kernel[:, H:]
    skip, output_parts = np.split(w.readout, [I]) if fused_readout else (w.skip, w.output_kernel)
    output_kernel = output_parts[:H] - 1j * output_parts[H:]
    for x in xs:
        state = eigenvalues * state + np.exp(w.log_gain) * (x @ input_kernel)
        y = (state @ output_kernel).real + x @ skip
        y = (y if fused_readout else y * ndtr(y) @ w.readout) + w.bias
        yield y[:, :H] * expit(y[:, H:])


def run_slstm(w, xs, h=ZERO_STATE, c=ZERO_STATE, n=ZERO_STATE):
    """Omit the stabilizer state, which must not change the output."""
    for x in xs:
        i, f, z, o = project_gates(w.kernel, w.bias, x, h, 4)
        c = expit(f) * c + np.exp(i) * np.tanh(z)
        n = expit(f) * n + np.exp(i)
        h = expit(o) * c / n
        yield h


def run_step(step, weights, xs):
    """Interpret `step` over `xs` [T, B, I], and yield the output of each time step."""
    bindings = {
        node: weights[name].reshape(node.shape) for name, node in step.weight_values.items()
    }
    initial_nodes = [state.initial for state in step.states.values()]
    initial_states = evaluate_graph(initial_nodes, bindings, NUMPY_OPERATIONS)
    states = [np.repeat(state, xs.shape[1], axis=0) for state in initial_states]
    for x in xs:
        inputs = dict(zip(step.state_inputs.values(), states, strict=True)) | {step.x: x}
        output, *states = evaluate_graph(step.results, bindings | inputs, NUMPY_OPERATIONS)
        yield output


OPTION_CASES = [
    ("janet", {"beta": 0.3}),
    ("cornn", {"dt": 0.1, "gamma": 2.0, "spread": 100.0, "epsilon": 0.5}),
    ("lem", {"dt": 0.4}),
    ("lmu", {"order": 7, "theta": 20.0, "feedback": False, "rescale": True, "bias": True}),
    ("ln-lstm", {"joint_norm": True}),
    ("mingru", {"linear_candidate": True}),
    ("lru", {"fused_readout": True}),
    ("lmu", {"order": 7, "memory_only": True}),
    ("gla", {"heads": 1}),
    ("deltanet", {"heads": 2, "negative_eigenvalues": True}),
    ("gated-deltanet", {"heads": 1, "negative_eigenvalues": True}),
    ("mlstm", {"heads": 1}),
    ("mamba", {"heads": 3, "state_size": 2, "negative_eigenvalues": True}),
    ("mamba2", {"heads": 1, "state_size": 3}),
    ("rg-lru", {"heads": 1}),
]


@pytest.mark.parametrize(("name", "options"), [(name, {}) for name in BUILTIN_CELLS] + OPTION_CASES)
def test_cell_matches_reference_implementation(name, options):
    cell = get_builtin_cell(name)(**options)
    rng = np.random.default_rng(0)
    step = cell.trace(I, H, T)
    weights = cell.initialize_weights(I, H, T, InitializerContext(rng))
    for key, value in weights.items():
        if step.weights[key].trainable:  # zeros and ones would hide a misplaced weight
            weights[key] = value + rng.normal(0, 0.3, value.shape)
    xs = rng.standard_normal((T, B, I))
    run_reference = (vars(block_references) | globals())[f"run_{name.replace('-', '_')}"]
    expected = run_reference(types.SimpleNamespace(**weights), xs, **options)
    np.testing.assert_allclose(list(run_step(step, weights, xs)), list(expected), 1e-5, 1e-6)


@pytest.mark.parametrize("name", BUILTIN_CELLS)
@pytest.mark.parametrize(("hidden", "steps"), [(1, 1), (8, 2), (16, 784)])
def test_initial_weights_give_bounded_outputs_at_any_length(name, hidden, steps):
    cell = get_builtin_cell(name)()
    rng = np.random.default_rng(0)
    weights = cell.initialize_weights(1, hidden, steps, InitializerContext(rng))
    xs = rng.standard_normal((steps, 1, 1))
    assert np.abs(list(run_step(cell.trace(1, hidden, steps), weights, xs))).max() < 20


def test_lmu_memory_matches_legendre_coefficients_of_the_window():
    order = 12
    theta = 400
    signal = np.sin(np.arange(2 * theta) / 60)
    matrix = build_legendre_transition(order, theta, rescale=False)
    memory = np.zeros(order)
    for value in signal:
        memory = np.append(value, memory) @ matrix
    polynomials = eval_sh_legendre(np.arange(order), np.arange(theta)[:, None] / theta)
    coefficients = np.linalg.lstsq(polynomials, signal[::-1][:theta], rcond=None)[0]
    np.testing.assert_allclose(memory, coefficients, atol=0.02)


def test_ur_lstm_initial_forget_gates_are_uniform():
    context = InitializerContext(np.random.default_rng(0))
    biases = get_builtin_cell("ur-lstm")().weights(1, 2000, 784)["bias"].draw(context)
    quantiles = [0.1, 0.5, 0.9]
    np.testing.assert_allclose(np.quantile(expit(biases[0]), quantiles), quantiles, atol=0.03)


@pytest.mark.parametrize(("steps", "max_angle"), [(40, 2 * np.pi), (800, np.pi / 10)])
def test_lru_initial_eigenvalues_are_uniform_on_ring_sector(steps, max_angle):
    context = InitializerContext(np.random.default_rng(0))
    weights = get_builtin_cell("lru")().initialize_weights(1, 200, steps, context)
    assert np.exp(weights["log_angle"]).max() == pytest.approx(max_angle, rel=0.05)
    squared_radii = np.exp(-2 * np.exp(weights["log_decay"]))
    assert squared_radii.mean() == pytest.approx((squared_radii.min() + squared_radii.max()) / 2)


def test_lru_skip_weights_are_diagonal_if_widths_are_equal():
    assert get_builtin_cell("lru")().trace(H, H, T).weights["skip"].shape == (H,)


@pytest.mark.parametrize(
    ("name", "option"),
    [
        ("cornn", "dt"),
        ("lem", "dt"),
        ("indrnn", "growth"),
        ("lru", "max_angle"),
        ("lmu", "order"),
        ("gla", "heads"),
        ("mamba", "state_size"),
    ],
)
def test_invalid_option_error_names_option_and_value(name, option):
    with pytest.raises(ValueError, match=f"{option} .*got -1"):
        get_builtin_cell(name)(**{option: -1})
