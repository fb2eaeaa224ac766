import numpy as np
import pytest

from seqmnist.backends.cpu.backend import CpuScan
from seqmnist.backends.cpu.options import CpuOptions
from seqmnist.backends.cpu.runtime.buffers import RecyclingAllocator, get_address
from seqmnist.cells import get_builtin_cell
from seqmnist.compiler.ir import make_input, make_weight
from seqmnist.compiler.ops import dropout, tanh
from seqmnist.compiler.scan_graph import GradientSpec, ScanOptions
from seqmnist.compiler.step import Step, Weight

X = make_input("x", 50)


def compile_stateless(output, weights=(), cpu_options=None, **options):
    declared = {name: Weight(array.shape) for name, array in dict(weights).items()}
    step = Step(X.width, declared, {}, output)
    return CpuScan(step, ScanOptions(**options), GradientSpec(inputs=True), cpu_options)


def test_tapes_are_independent_of_later_calls_with_other_weights():
    step = get_builtin_cell("lstm")().trace(5, 9, 10)
    scan = CpuScan(step, gradient_spec=GradientSpec(inputs=True))
    rng = np.random.default_rng(0)
    calls = []
    for lengths in (np.array([4, 2, 3]), np.array([1, 7])):
        weights = {name: rng.standard_normal(w.shape, "f4") for name, w in step.weights.items()}
        calls.append((rng.standard_normal((lengths.sum(), 5), "f4"), lengths, None, weights))

    def compute_gradients(result):
        gradients = scan.backward(result.tape, result.y)
        return [gradients.x.tobytes(), gradients.weights["kernel"].tobytes()]

    expected = [compute_gradients(scan.forward(*arguments)) for arguments in calls]
    results = [scan.forward(*arguments) for arguments in calls]
    assert list(map(compute_gradients, results * 2)) == expected * 2


def test_reused_plans_read_the_current_buffers_weights_and_direction():
    step = get_builtin_cell("lstm")().trace(5, 9, 10)
    scan = CpuScan(step, gradient_spec=GradientSpec(inputs=True))
    rng = np.random.default_rng(0)
    weights = {name: np.zeros(weight.shape, "f4") for name, weight in step.weights.items()}

    def compute_results(scan, x, reverse):
        result = scan.forward(x, np.array([4, 2]), None, weights, reverse=reverse)
        gradients = scan.backward(result.tape, result.y)
        return result.y, gradients.x, gradients.weights

    for reverse in (False, True, False, True):
        x = rng.standard_normal((6, 5), "f4")
        for weight in weights.values():
            weight[...] = rng.standard_normal(weight.shape)
        new_scan = CpuScan(step, gradient_spec=GradientSpec(inputs=True))
        expected = compute_results(new_scan, x, reverse)
        np.testing.assert_equal(compute_results(scan, x, reverse), expected)


@pytest.mark.parametrize("width", [3, 17, 70])
def test_gradient_of_transposed_weight_has_its_layout(width):
    output = X @ make_weight("kernel", (width, 50)).T
    step = Step(50, {"kernel": Weight((width, 50))}, {}, output)
    scan = CpuScan(step, gradient_spec=GradientSpec())
    rng = np.random.default_rng(0)
    x = rng.standard_normal((4, 50), "f4")
    d_y = rng.standard_normal((4, width), "f4")
    result = scan.forward(x, np.array([4]), None, {"kernel": np.ones((width, 50), "f4")})
    gradient = scan.backward(result.tape, d_y).weights["kernel"]
    np.testing.assert_allclose(gradient, d_y.T @ x, atol=1e-5)


def test_tape_memory_is_reused_only_after_its_last_view_is_released():
    allocator = RecyclingAllocator()
    view = allocator.allocate(1000)[:10]
    second = allocator.allocate(1000)
    address = get_address(second)
    assert address != get_address(view)
    del second
    assert get_address(allocator.allocate(500)) == address


@pytest.mark.parametrize("per_sequence", [False, True])
def test_dropout_has_its_rate_and_the_same_mask_in_both_passes(per_sequence):
    scan = compile_stateless(dropout(X, 0.3, per_sequence), training=True)
    ones = np.ones((4000, 50), "f4")
    lengths = np.full(1000, 4)
    y, _, tape = scan.forward(ones, lengths, None, {}, seed=1)
    assert np.array_equal(scan.backward(tape, ones).x, y)
    assert np.unique(y) == pytest.approx([0, 1 / 0.7])
    assert (y == 0).mean() == pytest.approx(0.3, abs=0.01)
    steps = y.reshape(1000, 4, 50)
    assert (steps[:, 0] == steps[:, 1]).all() == per_sequence
    other_seed = scan.forward(ones, lengths, None, {}, seed=2).y
    for other in (other_seed, np.roll(y, 4, axis=0), np.roll(y, 1, axis=1)):
        assert abs(np.corrcoef(y.ravel(), other.ravel())[0, 1]) < 0.02
    inference = compile_stateless(dropout(X, 0.3))
    assert np.array_equal(inference.forward(ones, lengths, None, {}).y, ones)


def test_dropout_masks_are_independent_except_the_input_mask_of_both_directions():
    arguments = np.ones((400, 50), "f4"), np.full(100, 4), None, {}
    y = compile_stateless(dropout(X, 0.5) - dropout(X, 0.5), training=True).forward(*arguments).y
    assert (y == 0).mean() == pytest.approx(0.5, abs=0.02)
    scan = compile_stateless(X, training=True, input_dropout=0.5)
    forward = scan.forward(*arguments).y
    assert (forward == 0).any()
    assert np.array_equal(scan.forward(*arguments, reverse=True).y, forward)


def test_bfloat16_rounds_only_matmul_operands():
    def round_to_bfloat16(array):
        bits = array.view(np.uint32)
        return ((bits + 0x7FFF + (bits >> 16 & 1)) & 0xFFFF0000).view(np.float32).astype(float)

    rng = np.random.default_rng(0)
    x, kernel, bias, d_y = (rng.standard_normal(s, "f4") for s in ((9, 50), (50, 7), 7, (9, 7)))
    weights = {"kernel": kernel, "bias": bias}
    output = X @ make_weight("kernel", (50, 7)) + make_weight("bias", (7,))
    scan = compile_stateless(output, weights, CpuOptions(precision="bfloat16"))
    y, _, tape = scan.forward(x, np.array([9]), None, weights)
    rounded_kernel = round_to_bfloat16(kernel)
    np.testing.assert_allclose(y, round_to_bfloat16(x) @ rounded_kernel + bias, atol=1e-5)
    expected_d_x = round_to_bfloat16(d_y) @ rounded_kernel.T
    np.testing.assert_allclose(scan.backward(tape, d_y).x, expected_d_x, atol=1e-5)


def test_matmul_larger_than_every_block_size_is_correct():
    rng = np.random.default_rng(0)
    shapes = (50, 1300), (1300, 333), (500, 50), (500, 333)
    a, b, x, d_y = (rng.standard_normal(shape, "f4") / 8 for shape in shapes)
    weights = {"a": a, "b": b}
    output = X @ make_weight("a", a.shape) @ make_weight("b", b.shape)
    scan = compile_stateless(output, weights, CpuOptions(max_threads=2))
    y, _, tape = scan.forward(x, np.full(250, 2), None, weights)
    gradients = scan.backward(tape, d_y).weights
    np.testing.assert_allclose(y, x @ a @ b, atol=1e-5)
    np.testing.assert_allclose(gradients["a"], x.T @ (d_y @ b.T), atol=1e-5)
    np.testing.assert_allclose(gradients["b"], (x @ a).T @ d_y, atol=1e-5)


@pytest.mark.parametrize(
    ("x", "lengths", "message"),
    [
        (np.ones((3, 49), "f4"), [2, 1], r"expected float32 with shape \(3, 50\), got .*\(3, 49\)"),
        (np.ones((2, 50), "f4"), [2, 1], r"got float32 with shape \(2, 50\)"),
        (np.ones((3, 50)), [2, 1], "got float64"),
        (np.ones((50, 3), "f4").T, [2, 1], "expected contiguous rows"),
        (np.ones((3, 50), "f4"), [3, 0], "has length 0"),
    ],
)
def test_invalid_buffers_are_rejected_before_the_kernel_runs(x, lengths, message):
    with pytest.raises(ValueError, match=message):
        compile_stateless(tanh(X)).forward(x, np.array(lengths), None, {})
