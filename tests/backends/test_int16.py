"""Quantized matmuls: y = x @ kernel and its two gradients, which are the three kinds of GEMM."""

import dataclasses
import functools

import numpy as np
import pytest

from seqmnist.backends.cpu.backend import CpuScan
from seqmnist.backends.cpu.options import CpuOptions
from seqmnist.backends.cpu.runtime import buffers
from seqmnist.backends.cpu.target import get_host_target
from seqmnist.cells import get_builtin_cell
from seqmnist.compiler.ir import make_input, make_weight
from seqmnist.compiler.ops import concat
from seqmnist.compiler.scan_graph import GradientSpec
from seqmnist.compiler.step import Step, Weight

ROWS = 771  # the sizes are odd, and longer than a group
INPUTS = 581
OUTPUTS = 515
FIRST_OPERAND_WIDTH = 3


@pytest.fixture(autouse=True)
def fill_new_memory_with_nan(monkeypatch):
    monkeypatch.setattr(
        buffers, "allocate_uninitialized", lambda size, dtype: np.full(size, np.nan, dtype)
    )


@pytest.fixture
def operands():
    rng = np.random.default_rng(0)
    shapes = (ROWS, INPUTS), (INPUTS, OUTPUTS), (ROWS, OUTPUTS)
    return [rng.standard_normal(shape, "f4") for shape in shapes]


@functools.cache
def compile_matmul(**options):
    """The columns of x are negated, so that they are two operands of one fused matmul."""
    row = make_input("x", INPUTS)
    parts = concat(-row[:, :FIRST_OPERAND_WIDTH], -row[:, FIRST_OPERAND_WIDTH:])
    output = parts @ make_weight("kernel", (INPUTS, OUTPUTS))
    step = Step(INPUTS, {"kernel": Weight((INPUTS, OUTPUTS))}, {}, output)
    return CpuScan(step, None, GradientSpec(inputs=True), CpuOptions(precision="int16", **options))


def run_matmuls(x, kernel, d_y, **options):
    """Return y, d_x and d_kernel."""
    scan = compile_matmul(**options)
    y, _, tape = scan.forward(-x, np.full(ROWS // 3, 3), None, {"kernel": kernel})
    gradients = scan.backward(tape, d_y)
    return y, -gradients.x, gradients.weights["kernel"]


def compute_errors(x, kernel, d_y):
    """Return the largest error of each matmul, relative to sqrt(left**2 @ right**2)."""
    errors = []
    pairs = (x, kernel), (d_y, kernel.T), (x.T, d_y)
    for actual, pair in zip(run_matmuls(x, kernel, d_y), pairs, strict=True):
        left, right = (array.astype(float) for array in pair)
        errors.append((abs(actual - left @ right) / np.sqrt(left**2 @ right**2)).max())
    return errors


def test_errors_are_below_one_bfloat16_rounding(operands):
    errors = compute_errors(*operands)
    assert max(errors) < 2**-8
    assert min(errors) > 1e-4  # the operands really are rounded


def test_each_row_has_its_own_scale(operands):
    x, kernel, d_y = operands
    magnitudes = np.logspace(-12, 12, ROWS, dtype="f4")[:, None]
    assert max(compute_errors(x * magnitudes, kernel, d_y / magnitudes)[:2]) < 2**-8


def test_each_operand_of_a_fused_matmul_has_its_own_scale(operands):
    x, kernel, d_y = operands
    x[:, :FIRST_OPERAND_WIDTH] *= 1e6
    kernel[:FIRST_OPERAND_WIDTH] /= 1e6
    assert max(compute_errors(x, kernel, d_y)) < 2**-7


@pytest.mark.parametrize("value", np.geomspace(1, 2, 4).tolist())
def test_parallel_vectors_do_not_overflow(operands, value):
    """They attain the Cauchy-Schwarz bound."""
    x, kernel, d_y = (np.full_like(array, value) for array in operands)
    for actual, depth in zip(run_matmuls(x, kernel, d_y), (INPUTS, OUTPUTS, ROWS), strict=True):
        np.testing.assert_allclose(actual, depth * value**2, rtol=2e-3)


@pytest.mark.parametrize("value", [0, 1e-30, 1 - 2**-24, 1, -1, 1e15])
def test_single_element_does_not_overflow(operands, value):
    x, kernel, d_y = map(np.zeros_like, operands)
    x[5, 7] = value
    kernel[7, 9] = 1
    d_y[5, 9] = 1
    y, _, d_kernel = run_matmuls(x, kernel, d_y)
    np.testing.assert_allclose(y, x @ kernel, rtol=1e-4, atol=1e-20)
    np.testing.assert_allclose(d_kernel, x.T @ d_y, rtol=1e-4, atol=1e-20)


@pytest.mark.parametrize("value", [np.nan, np.inf, -np.inf])
def test_non_finite_element_reaches_the_same_results_as_in_float32(operands, value):
    x, kernel, d_y = operands
    x[-1, -1] = kernel[3, 11] = d_y[1, 2] = value
    with np.errstate(invalid="ignore"):
        expected_results = x @ kernel, d_y @ kernel.T, x.T @ d_y
    for actual, expected in zip(run_matmuls(*operands), expected_results, strict=True):
        assert np.array_equal(np.isfinite(actual), np.isfinite(expected))


def test_bits_do_not_depend_on_threads_or_instruction_set(operands):
    baseline = dataclasses.replace(get_host_target(), cpu="generic", features="")
    actual = run_matmuls(*operands, max_threads=3, target=baseline)
    assert all(map(np.array_equal, actual, run_matmuls(*operands), strict=True))


@pytest.mark.parametrize("cell", ["gru", "gated-deltanet"])
def test_cell_gradients_are_close_to_float32_on_any_thread_count(cell):
    step = get_builtin_cell(cell)().trace(5, 32, 10)
    rng = np.random.default_rng(0)
    weights = {name: rng.standard_normal(w.shape, "f4") / 5 for name, w in step.weights.items()}
    lengths = rng.integers(20, 70, 30)
    x = rng.standard_normal((lengths.sum(), 5), "f4")

    def compute_gradients(*options):
        scan = CpuScan(step, None, GradientSpec(), CpuOptions(*options))
        y, _, tape = scan.forward(x, lengths, None, weights)
        return np.concatenate([array.ravel() for array in scan.backward(tape, y).weights.values()])

    actual = compute_gradients(1, "int16")
    assert np.array_equal(compute_gradients(3, "int16"), actual)
    expected = compute_gradients(1, "float32")
    assert 0 < np.linalg.norm(actual - expected) < 1e-3 * np.linalg.norm(expected)
