"""The generated kernels against PyTorch's autodiff of the interpreter, in float64 on the CPU.

Set TRITON_INTERPRET=1 to run without a GPU. SEQMNIST_RANDOM_CELLS sets the cell count.
"""

import copy
import os
import sys
from dataclasses import dataclass

import pytest
import torch
from torch.nn.utils.rnn import pack_sequence

from seqmnist.backends.cuda.backend import CudaScan
from seqmnist.backends.cuda.codegen import block, kernel, matmul
from seqmnist.cells import BUILTIN_CELLS, Cell, dropout, normal, tanh
from seqmnist.compiler.ir import PRIMITIVES
from seqmnist.compiler.scan_graph import GradientSpec
from seqmnist.integrations.torch import cuda_op
from seqmnist.integrations.torch.interpreter import interpret_scan
from seqmnist.integrations.torch.layer import Layer
from seqmnist.torch import RNN
from tests.compiler.random_cells import compute_max_error, make_case

HAS_GPU = os.environ.get("TRITON_INTERPRET") != "1"
DEVICE = "cuda" if HAS_GPU else "cpu"
SEEDS = range(int(os.environ.get("SEQMNIST_RANDOM_CELLS", 24 if HAS_GPU else 5)))
needs_gpu = pytest.mark.skipif(not HAS_GPU, reason="needs a GPU")
pytestmark = [
    pytest.mark.filterwarnings("error:This cell runs on"),
    pytest.mark.filterwarnings("ignore::RuntimeWarning"),  # NumPy's, about the padding of a tile
]


@pytest.fixture(autouse=True)
def fresh_scans(monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "is_acceptable", lambda _: False)
    cuda_op._scans.clear()
    torch.manual_seed(0)


def record_gradients(outputs, sources):
    """Return `outputs`, and the gradients of a fixed random function of them."""
    generator = torch.Generator().manual_seed(0)
    d_outputs = [torch.randn(output.shape, generator=generator).to(output) for output in outputs]
    loss = sum(
        (output * d_output).sum() for output, d_output in zip(outputs, d_outputs, strict=True)
    )
    gradients = torch.autograd.grad(loss, sources, materialize_grads=True)
    return dict(enumerate(tensor.numpy(force=True) for tensor in [*outputs, *gradients]))


def measure_module_error(module, sequences):
    """Compare the kernel with the interpreter, on a time-major tensor or a list of sequences."""

    def run_module(device, dtype):
        converted = copy.deepcopy(module).to(device, dtype)
        is_ragged = isinstance(sequences, list)
        inputs = [
            part.to(device, dtype).requires_grad_()
            for part in (sequences if is_ragged else [sequences])
        ]
        y, states = converted(pack_sequence(inputs, False) if is_ragged else inputs[0])
        outputs = [y[0] if is_ragged else y, *(states if isinstance(states, tuple) else [states])]
        return record_gradients(outputs, [*inputs, *converted.parameters()])

    actual = run_module(DEVICE, torch.float32)
    assert any(cuda_op._scans.values()) != torch.backends.cudnn.is_acceptable(None)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("seqmnist.integrations.torch.layer._can_use_kernel", lambda *_: False)
        return compute_max_error(actual, run_module("cpu", torch.float64))


def measure_random_cell_error(case):
    step = case.step
    sequence_count = len(case.lengths) if HAS_GPU else 2
    lengths = torch.tensor(case.lengths[:sequence_count])
    x = torch.tensor(case.x[case.mask][: lengths.sum()])
    state = torch.randn(len(lengths), step.state_size)

    def run_scan(function, device, dtype):
        tensors = [x, state, *map(torch.tensor, case.weights.values())]
        inputs = [tensor.to(device, dtype).requires_grad_() for tensor in tensors]
        outputs = function(inputs[0], lengths, inputs[1], inputs[2:], case.reverse, False)
        pairs = zip(inputs[2:], step.weights.values(), strict=True)
        return record_gradients(outputs, inputs[:2] + [w for w, spec in pairs if spec.trainable])

    actual = run_scan(Layer(step, training=True).run_scan, DEVICE, torch.float32)
    expected = run_scan(lambda *arguments: interpret_scan(step, *arguments), "cpu", torch.float64)
    return compute_max_error(actual, expected)


def test_every_elementwise_operation_has_a_template():
    expected = {name for name, primitive in PRIMITIVES.items() if primitive.is_elementwise}
    assert block.ELEMENTWISE_TEMPLATES.keys() == expected


@pytest.mark.parametrize("seed", SEEDS)
def test_random_cell_matches_interpreter(seed):
    assert measure_random_cell_error(make_case(seed)) < 2e-5


@pytest.mark.parametrize("seed", SEEDS[: len(SEEDS) // 3])
def test_random_matrix_cell_matches_interpreter(seed):
    assert measure_random_cell_error(make_case(seed, has_matrix_state=True)) < 2e-5


@pytest.mark.parametrize("name", ["ln-lstm", "gated-deltanet"])
def test_bidirectional_module_matches_interpreter_on_ragged_batch(name):
    sequences = [torch.randn(length, 3) for length in (1, 3)]
    assert measure_module_error(RNN(name, 3, 22, bidirectional=True), sequences) < 2e-5


@needs_gpu
@pytest.mark.parametrize("hidden_size", [100, 512])
@pytest.mark.parametrize("name", BUILTIN_CELLS)
def test_builtin_cell_matches_interpreter(name, hidden_size):
    module = RNN(name, 9, hidden_size, bidirectional=True)
    assert measure_module_error(module, torch.randn(21, 3, 9)) < 1e-4


@pytest.mark.parametrize("batch_size", [2, 200 if HAS_GPU else 5], ids=["cooperating", "alone"])
def test_streamed_weights_match_interpreter(monkeypatch, batch_size):
    monkeypatch.setattr(matmul, "TILE_SIZE", 256)
    monkeypatch.setattr(matmul, "RESIDENT_SIZE", 512)
    monkeypatch.setattr(matmul, "ON_CHIP_SIZE", 512)
    monkeypatch.setattr(cuda_op, "_MAX_COOPERATING_PARTS", 4)  # 59 columns cannot be split further
    module = RNN("rnn", 2, 59)
    assert measure_module_error(module, torch.randn(3, batch_size, 2)) < 2e-5
    (scans,) = cuda_op._scans.values()
    (scan,) = scans.values()
    assert [source.mailbox_size > 0 for source in scan.kernels] == [batch_size == 2] * 2


@pytest.mark.filterwarnings("error:RNN module weights")
@pytest.mark.parametrize("layout", ["time-major", "batch-first", "ragged"])
@pytest.mark.parametrize("name", ["lstm", "gru"])
def test_cudnn_operator_matches_interpreter(monkeypatch, name, layout):
    monkeypatch.setattr(torch.backends.cudnn, "is_acceptable", lambda _: True)
    monkeypatch.setattr(torch.backends.cudnn.rnn, "fp32_precision", "ieee")
    module = RNN(name, 3, 5, batch_first=layout == "batch-first", bidirectional=True)
    for parameter in module.parameters():
        torch.nn.init.normal_(parameter, std=0.5)
    ragged = [torch.randn(length, 3) for length in (2, 4, 1)]
    assert (
        measure_module_error(module, ragged if layout == "ragged" else torch.randn(4, 2, 3)) < 2e-5
    )


@pytest.mark.parametrize(
    ("hidden_size", "batch_size", "has_triton", "expects_kernel"),
    [(5, 2, True, True), (4, 2, True, False), (5, 300, True, False), (5, 2, False, False)],
    ids=["on-chip", "narrow", "large-batch", "no-triton"],
)
def test_lstm_uses_cudnn_unless_only_kernel_keeps_weights_on_chip(
    monkeypatch, hidden_size, batch_size, has_triton, expects_kernel
):
    monkeypatch.setattr(torch.backends.cudnn, "is_acceptable", lambda _: True)
    monkeypatch.setattr(cuda_op, "_MAX_CUDNN_PERSISTENT_WIDTH", 4)
    monkeypatch.setattr(cuda_op, "ON_CHIP_SIZE", 50)
    if not has_triton:
        monkeypatch.setitem(sys.modules, "seqmnist.backends.cuda.backend", None)
    module = RNN("lstm", 2, hidden_size, device=DEVICE)
    with torch.no_grad():
        module(torch.randn(1, batch_size, 2, device=DEVICE))
    assert any(any(scans.values()) for scans in cuda_op._scans.values()) == expects_kernel


@dataclass
class NoisySum(Cell):
    per_sequence: bool = False

    def weights(self, I, H, T):
        return {}

    def step(self, w, x, h):
        return h + dropout(x, 0.5, self.per_sequence)


@pytest.mark.parametrize("is_ragged", [False, True])
@pytest.mark.parametrize("per_sequence", [False, True])
def test_backward_pass_uses_dropout_mask_of_forward_pass(per_sequence, is_ragged):
    module = RNN(NoisySum(per_sequence), 40, 40, device=DEVICE)
    x = torch.ones(3, 2, 40, device=DEVICE, requires_grad=True)
    _, total = module(pack_sequence([x[:, 0], x[:2, 1]]) if is_ragged else x)
    total.sum().backward()
    assert torch.equal(x.grad.sum(0), total[0])
    assert x.grad.unique().tolist() == [0, 2]
    assert torch.equal(x.grad[0], x.grad[1]) == per_sequence
    assert not torch.equal(x.grad[0, 0], x.grad[0, 1])
    assert module.eval()(x)[1].unique().tolist() == [3]


@dataclass
class TwoBiases(Cell):
    def weights(self, I, H, T):
        return {"bias": normal(1, H), "other\nimport os": normal(1, H)}

    def step(self, w, x, secret_state):
        return tanh(x + secret_state + (w.bias + getattr(w, "other\nimport os")))


def test_source_contains_no_name_from_the_cell():
    scan = CudaScan(TwoBiases().trace(4, 4, 1), GradientSpec(inputs=True, states=True))
    text = "".join(source.text for source in scan.kernels)
    assert "tanh" in text
    assert [word for word in ("bias", "import", "secret") if word in text] == []


def test_equal_gradients_do_not_share_memory():
    module = RNN(TwoBiases, 4, 4, device=DEVICE)
    module(torch.randn(2, 1, 4, device=DEVICE))[0].sum().backward()
    first, second = (parameter.grad for parameter in module.parameters())
    assert torch.equal(first, second)
    assert first.data_ptr() != second.data_ptr()


def test_second_derivative_matches_interpreter():
    module = RNN("mingru", 2, 3, device=DEVICE)
    x = torch.randn(2, 1, 2, device=DEVICE, requires_grad=True)

    def compute_second_derivative():
        (d_x,) = torch.autograd.grad(module(x)[0].sum(), x, create_graph=True)
        return torch.autograd.grad(d_x.square().sum(), x)

    actual = compute_second_derivative()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("seqmnist.integrations.torch.layer._can_use_kernel", lambda *_: False)
        torch.testing.assert_close(actual, compute_second_derivative())


@pytest.mark.parametrize(
    ("table", "key", "value", "reason"),
    [
        (block.ELEMENTWISE_TEMPLATES, "tanh", "tanh({}) * 1.01", "final_state differs"),
        (block.ELEMENTWISE_TEMPLATES, "subtract", "{} + {}", "d_initial_state differs"),
        (vars(kernel), "MAX_STATEMENTS", 5, "statements; the limit is 5"),
        (sys.modules, "seqmnist.backends.cuda.backend", None, "import of"),
    ],
    ids=["wrong-forward", "wrong-backward", "too-large", "no-triton"],
)
def test_unusable_kernel_falls_back_with_reason(monkeypatch, table, key, value, reason):
    monkeypatch.setitem(table, key, value)
    with pytest.warns(UserWarning, match=f"slow loop of PyTorch operations: .*{reason}") as records:
        assert measure_module_error(RNN("rnn", 2, 3), torch.randn(2, 1, 2)) < 2e-5
    assert sum(record.category is UserWarning for record in records) == 1


@needs_gpu
@pytest.mark.parametrize("name", ["lem", "mamba", "gru"])
def test_cuda_graph_replays_forward_and_backward(monkeypatch, name):
    monkeypatch.setattr(torch.backends.cudnn, "is_acceptable", lambda _: True)
    monkeypatch.setattr(cuda_op, "ON_CHIP_SIZE", 0)
    module = RNN(name, 8, 256, device=DEVICE)
    x = torch.randn(20, 4, 8, device=DEVICE)

    def compute_gradients():
        return torch.autograd.grad(module(x)[0].square().sum(), list(module.parameters()))

    compute_gradients()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        actual = compute_gradients()
    for _ in range(2):
        x.normal_()
        graph.replay()
        torch.testing.assert_close(actual, compute_gradients())


@needs_gpu
def test_module_runs_under_torch_compile_and_autocast():
    module = RNN("janet", 8, 16, device=DEVICE)
    x = torch.randn(5, 2, 8, device=DEVICE)
    with torch.autocast("cuda"):
        actual = torch.compile(module, backend="aot_eager")(x)
    assert any(cuda_op._scans.values())
    assert torch.equal(actual[0], module(x)[0])
