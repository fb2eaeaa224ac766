"""`seqmnist.torch` against `torch.nn`, and in the situations that PyTorch programs create."""

import copy
import functools
import gc
import os
import pickle
import re
import runpy
import subprocess
import sys
import threading
import weakref

import numpy as np
import pytest
import torch
from torch.nn.utils.rnn import PackedSequence, pack_padded_sequence
from torch.testing import assert_close
from torch.utils._pytree import tree_leaves

from seqmnist.cells import Cell, concat, dropout, normal, tanh
from seqmnist.integrations.torch.compiled_step import get_compiled_step
from seqmnist.torch import GRU, LSTM, RNN
from tests.helpers import REPOSITORY_ROOT

T, B, I, H = 5, 4, 3, 8


class LearnedStateCell(Cell):
    """It has a learned initial state, and a state whose width depends on the layer."""

    def weights(self, I, H, T):
        return {"kernel": normal(0.3, 2 * I + H, H), "start": normal(0.3, H)}

    def state_widths(self, I, H):
        return {"previous": I}

    def first_states(self, w):
        return {"h": tanh(w.start), "previous": 0.5}

    def step(self, w, x, h, previous):
        return tanh(concat(x, previous, h) @ w.kernel), x


class NoisyCell(Cell):
    def weights(self, I, H, T):
        return {"kernel": normal(0.3, I, H)}

    def step(self, w, x, h):
        return dropout(x @ w.kernel, 0.5, per_sequence=True) + dropout(0.5 * h, 0.5)


@pytest.fixture(autouse=True)
def configure_pytorch():
    torch.manual_seed(0)
    torch.set_num_threads(1)


def list_outputs(outputs):
    output, states = outputs
    return [output.data if isinstance(output, PackedSequence) else output, *tree_leaves(states)]


def compute_loss(outputs):
    return sum(output.sin().sum() for output in list_outputs(outputs))


def compute_results(module, x, hx=None, prepare_input=lambda x: x):
    """Return the outputs, and the gradients of the input, the states and the parameters."""
    outputs = module(prepare_input(x), hx)
    sources = [x, *([] if hx is None else tree_leaves(hx)), *module.parameters()]
    return [*list_outputs(outputs), *torch.autograd.grad(compute_loss(outputs), sources)]


def make_input(*shape, **options):
    return torch.randn(shape or (T, B, I), requires_grad=True, **options)


def make_pair(module_class, **options):
    """Return our module and torch.nn's, each built from the same seed."""
    modules = []
    for each_class in (module_class, getattr(torch.nn, module_class.__name__)):
        torch.manual_seed(1)
        modules.append(each_class(I, H, **options))
    return modules


LAYOUTS = {
    "dense": lambda x: x,
    "strided": lambda x: x.permute(2, 1, 0).contiguous().permute(2, 1, 0),
    "unbatched": lambda x: x[0],
    "sorted": lambda x: pack_padded_sequence(x, [4, 3, 3, 1]),
    "unsorted": lambda x: pack_padded_sequence(x, [2, 4, 1, 3], enforce_sorted=False),
}


@pytest.mark.filterwarnings("ignore:LSTM with projections")
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize(
    ("module_class", "options"),
    [
        (LSTM, {"num_layers": 2, "bidirectional": True}),
        (LSTM, {"num_layers": 2, "proj_size": 3, "bias": False, "batch_first": True}),
        (GRU, {"bidirectional": True, "batch_first": True}),
        (GRU, {"bias": False}),
        (GRU, {"num_layers": 2, "bidirectional": True, "dtype": torch.float64}),
    ],
)
def test_replacement_matches_torch_nn(module_class, options, layout):
    module, reference = make_pair(module_class, **options)
    assert list(module.state_dict()) == list(reference.state_dict())
    assert_close(module.state_dict(), reference.state_dict(), rtol=0, atol=0)
    assert repr(module) == repr(reference)
    prepare_input = LAYOUTS[layout]
    x = make_input(B if module.batch_first else T, B, I, dtype=options.get("dtype"))
    final_states = tree_leaves(reference(prepare_input(x))[1])
    states = [make_input(*state.shape, dtype=x.dtype) for state in final_states]
    for hx in (None, tuple(states) if module_class is LSTM else states[0]):
        expected = compute_results(reference, x, hx, prepare_input)
        assert_close(compute_results(module, x, hx, prepare_input), expected)


def test_packed_output_keeps_its_indices():
    module, reference = make_pair(GRU)
    packed = LAYOUTS["unsorted"](make_input())
    assert_close(tuple(module(packed)[0]), tuple(reference(packed)[0]))


def test_empty_batch_gives_empty_outputs():
    module, reference = make_pair(LSTM)
    x = make_input(T, 0, I)
    assert_close(module(x), reference(x))


@pytest.mark.parametrize("cell", ["lem", "lmu", "deltanet", "mamba", LearnedStateCell])
def test_kernel_matches_float64_interpreter(cell):
    module = RNN(cell, H, H, bidirectional=True)
    x = make_input(T, B, H)
    expected = compute_results(copy.deepcopy(module).double(), x.double())
    assert_close(compute_results(module, x), expected, rtol=1e-3, atol=1e-4, check_dtype=False)


def test_final_states_of_unequal_widths_continue_the_sequence():
    module = RNN(LearnedStateCell, I, H, num_layers=2)
    x = make_input()
    first_output, states = module(x[:2])
    second_output, states = module(x[2:], states)
    assert_close((torch.cat([first_output, second_output]), states), module(x))


def test_gradcheck_passes_in_float64():
    module = RNN(LearnedStateCell, 2, 2, bidirectional=True, dtype=torch.float64)
    parameters = dict(module.named_parameters())

    def compute_outputs(x, *weights):
        replacements = dict(zip(parameters, weights, strict=True))
        return tuple(list_outputs(torch.func.functional_call(module, replacements, x)))

    x = make_input(3, 2, 2, dtype=torch.float64)
    assert torch.autograd.gradcheck(compute_outputs, [x, *parameters.values()], fast_mode=True)


@pytest.mark.parametrize("module_class", [functools.partial(RNN, "lstm"), LSTM, GRU])
def test_module_runs_on_other_device(module_class):
    module = module_class(I, H).to("meta")
    x = make_input(device="meta")
    output, *states = list_outputs(module(x, module(x)[1]))
    assert output.is_meta
    assert output.shape == (T, B, H)
    assert {state.shape for state in states} == {(1, B, H)}


def test_several_forward_calls_share_a_retained_backward_pass():
    inputs = [make_input(), make_input(2, 7, I), make_input()]
    gradients = []
    for module in make_pair(LSTM):
        loss = module(inputs[0])[0].sum() + module(inputs[1])[1][1].sum()
        loss.backward(retain_graph=True)
        module(inputs[2])
        loss.backward()
        gradients.append([weight.grad for weight in module.parameters()])
    assert_close(*gradients)


def test_gradient_without_memory_is_read_as_zeros():
    x = make_input()
    assert not torch.autograd.grad(GRU(I, H)(x)[0].sgn().sum(), x)[0].any()


def test_tensors_stay_resizable_and_freed_weight_is_reported():
    """Sharded training frees a weight by resizing its storage."""
    module = GRU(I, H)
    x = torch.randn(T, B, I)
    module(x)
    x.resize_(2 * T, B, I)
    module.weight_hh_l0.untyped_storage().resize_(0)
    with pytest.raises(RuntimeError, match="its storage was freed"):
        module(x)


def test_rnn_accepts_numpy_sizes_and_flatten_parameters():
    module = RNN("gru", np.int64(I), np.int64(H))
    module.flatten_parameters()
    assert module(make_input())[0].shape == (T, B, H)


def test_weight_update_before_backward_raises():
    module = GRU(I, H)
    loss = compute_loss(module(make_input()))
    with torch.no_grad():
        module.weight_hh_l0.mul_(2)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_weight_update_is_seen_by_next_call():
    x = make_input()
    results = []
    for module in make_pair(GRU):
        module(x)
        module.weight_hh_l0.data.mul_(2)
        results.append(compute_results(module, x))
    assert_close(*results)


def test_second_derivatives_match_torch_nn():
    x = make_input()
    gradients = []
    for module in make_pair(GRU):
        (d_x,) = torch.autograd.grad(compute_loss(module(x)), x, create_graph=True)
        gradients.append(torch.autograd.grad(d_x.square().sum(), [x, *module.parameters()]))
    assert_close(*gradients)


def test_vectorized_jacobian_matches_torch_nn():
    x = make_input()
    jacobians = [
        torch.autograd.functional.jacobian(lambda x, m=module: m(x)[1], x, vectorize=True)
        for module in make_pair(GRU)
    ]
    assert_close(*jacobians)


def test_function_transforms_match_backward_pass():
    module = GRU(I, H)
    inputs = make_input(2, T, I)
    actual = torch.func.vmap(torch.func.grad(lambda x: compute_loss(module(x))))(inputs)
    loss = compute_loss(module(inputs.transpose(0, 1)))
    assert_close(actual, torch.autograd.grad(loss, inputs)[0])


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_gradient_free_mode_gives_same_output(mode):
    module = RNN(LearnedStateCell, I, H)
    x = make_input()
    with mode():
        output = module(x)[0]
    assert not output.requires_grad
    assert_close(output, module(x)[0])


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize(
    "make_module", [lambda: RNN(NoisyCell, I, H), lambda: GRU(I, H, 2, dropout=0.5)]
)
def test_dropout_follows_seed_and_mode(make_module, dtype):
    x = make_input(dtype=dtype)
    outputs = []
    for _ in range(2):
        torch.manual_seed(3)
        module = make_module().to(dtype)
        outputs.append(module(x)[0])
    assert torch.equal(*outputs)
    assert not torch.equal(module(x)[0], outputs[0])
    module.eval()
    assert torch.equal(module(x)[0], module(x)[0])


def test_backward_pass_uses_noise_of_forward_pass():
    """The cell is linear in x, so its output equals the inner product of x and the gradient."""
    x = make_input()
    total = RNN(NoisyCell, I, H, bidirectional=True)(x)[0].sum()
    assert_close((torch.autograd.grad(total, x)[0] * x).sum(), total)


def test_autocast_input_is_converted_to_float32():
    module = GRU(I, H)
    projection = torch.nn.Linear(I, I)
    with torch.autocast("cpu"):
        x = projection(make_input())
        output = module(x)[0]
    output.sum().backward()
    assert x.dtype == torch.bfloat16
    assert projection.weight.grad.any()
    assert_close(output, module(x.float())[0])


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m))])
def test_copy_is_equal_and_independent(clone):
    x = make_input()
    for module in (GRU(I, H), RNN("gru", I, H)):
        expected = compute_results(module, x)
        copied = clone(module)
        module.reset_parameters()
        assert_close(compute_results(copied, x), expected)
        assert not torch.equal(module(x)[0], expected[0])


def test_optimizer_step_applies_constraints():
    original = RNN("indrnn", I, H)
    for module in (original, copy.deepcopy(original)):
        for weight in module.parameters():
            weight.grad = torch.full_like(weight, -100)
        torch.optim.SGD(module.parameters(), lr=1).step()
        (name,) = module.cell.trace(I, H, 100).constraints
        assert getattr(module, f"{name}_l0").max() < 1.1


def test_frozen_weights_are_buffers():
    module = RNN("lmu", I, H)
    weights = module.cell.trace(I, H, 100).weights
    expected = [f"{name}_l0" for name, weight in weights.items() if not weight.trainable]
    assert expected
    assert list(dict(module.named_buffers())) == expected


@pytest.mark.parametrize(
    "make_module",
    [lambda: LSTM(I, H), lambda: RNN(LearnedStateCell, I, H), lambda: RNN("deltanet", I, H)],
)
def test_compiled_module_has_no_graph_break(make_module):
    module = make_module()
    compiled = torch.compile(module, backend="aot_eager", fullgraph=True, dynamic=True)
    for x in (make_input(), make_input(7, 6, I)):
        assert_close(compute_results(compiled, x), compute_results(module, x))


def test_results_do_not_depend_on_thread_count():
    module = LSTM(32, 64)
    x = make_input(20, 32, 32)
    d_y = torch.randn(20, 32, 64)
    initial_threads = threading.enumerate()
    results = []
    for thread_count in (1, 3, 2):
        torch.set_num_threads(thread_count)
        output = module(x)[0]
        results.append([output, *torch.autograd.grad(output, [x, *module.parameters()], d_y)])
    assert_close(results[1:], [results[0]] * 2, rtol=0, atol=0)
    if sys.platform == "linux":  # the workers are PyTorch's
        assert threading.enumerate() == initial_threads


def test_compiled_scans_are_released_with_their_module():
    module = GRU(I, 11)
    compute_results(module, make_input())
    get_compiled = weakref.ref(get_compiled_step(module._training_layers[0].equations))
    get_compiled_step.cache_clear()
    assert get_compiled() is not None
    del module
    gc.collect()
    assert get_compiled() is None


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
@pytest.mark.filterwarnings("ignore:.*use of fork")
def test_module_runs_in_and_beside_forked_loader_workers():
    torch.set_num_threads(2)
    module = LSTM(32, 64).requires_grad_(False)
    inputs = list(torch.randn(2, 20, 32, 32))
    expected = [module(x)[0] for x in inputs]
    loader = torch.utils.data.DataLoader(
        inputs,
        batch_size=None,
        num_workers=1,
        collate_fn=lambda x: (x, module(x)[0]),
        multiprocessing_context="fork",
        timeout=60,
    )
    for (x, worker_output), expected_output in zip(loader, expected, strict=True):
        assert_close([worker_output, module(x)[0]], [expected_output] * 2)


@pytest.mark.parametrize(
    ("call", "error_type", "message"),
    [
        (lambda: RNN("lsmt", I, H), ValueError, "cell is 'lsmt'; expected a seqmnist.Cell or"),
        (lambda: RNN("gru", I, 0), ValueError, "hidden_size is 0; expected a positive integer"),
        (lambda: RNN("gru", I, H, dropout=2), ValueError, "dropout is 2"),
        (lambda: GRU(I, H, proj_size=2), ValueError, "only LSTM"),
        (lambda: GRU(I, H)(torch.ones(I)), ValueError, "expected 2 or 3 dimensions"),
        (lambda: GRU(I, H)(torch.ones(T, 9)), RuntimeError, "is 9; expected input_size, 3"),
        (lambda: GRU(I, H)(torch.ones(0, B, I)), RuntimeError, "input has 0 steps"),
        (lambda: GRU(I, H)(torch.ones(T, I).double()), ValueError, "dtype torch.float64"),
        (lambda: GRU(I, H)(make_input(), torch.ones(1, 1, H)), RuntimeError, "[[1, 4, 8]]"),
    ],
)
def test_invalid_argument_is_named(call, error_type, message):
    with pytest.raises(error_type, match=re.escape(message)):
        call()


def test_use_loads_no_tensorflow_and_changes_no_setting():
    script = """
import gc, os, sys, torch
def get_settings():
    return dict(os.environ), gc.get_freeze_count(), torch.get_num_threads(), os.fstat(2).st_ino
expected = get_settings()
import seqmnist
seqmnist.torch.GRU(3, 8)(torch.ones(5, 4, 3))[0].sum().backward()
assert get_settings() == expected
assert "tensorflow" not in sys.modules
assert torch.tensor(1e-40) * 2 > 0, "denormals are flushed"
"""
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr


def test_manual_code_blocks_run():
    page = (REPOSITORY_ROOT / "docs/pytorch.md").read_text("utf-8")
    namespace = {}
    for block in re.findall(r"^```py\n(.*?)^```", page, re.DOTALL | re.MULTILINE):
        exec(block, namespace)
    assert namespace["output"].shape == (32, 100, 128)


def test_example_learns_its_task():
    example = runpy.run_path(str(REPOSITORY_ROOT / "examples/torch_training.py"))
    assert example["main"]() < 0.03  # predicting the mean gives 0.167
