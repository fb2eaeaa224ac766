"""The custom operator's registration, and the kernel against PyTorch's autodiff."""

import os

import numpy as np
import pytest
import torch

from seqmnist.cells import get_builtin_cell
from seqmnist.compiler.interpreter import NUMPY_OPERATIONS
from seqmnist.compiler.ir import PRIMITIVES
from seqmnist.integrations.torch.custom_op import scan
from seqmnist.integrations.torch.interpreter import (
    TORCH_OPERATIONS,
    compute_initial_state,
    interpret_scan,
)
from seqmnist.integrations.torch.layer import Layer
from tests.compiler.random_cells import compute_max_error, enable_stress_mode, make_case, run_on_cpu

SEEDS = range(int(os.environ.get("SEQMNIST_RANDOM_CELLS", 20)))


def run_on_interpreter(case):
    """Return the results of `run_on_cpu`, computed in float64."""

    def convert_array(array):
        return torch.tensor(array, dtype=torch.float64, requires_grad=True)

    step = case.step
    x = convert_array(case.x[case.mask])
    weights = [convert_array(case.weights[name]) for name in step.weights]
    sources = {"d_x": x}
    for (name, weight), tensor in zip(step.weights.items(), weights, strict=True):
        if weight.trainable:
            sources[f"d_{name}"] = tensor
    if case.initial_state is None:
        state = compute_initial_state(step, weights, x).expand(len(case.lengths), -1)
    else:
        state = convert_array(case.initial_state)
        sources["d_initial_state"] = state
    lengths = torch.tensor(case.lengths)
    y, final_state = interpret_scan(step, x, lengths, state, weights, case.reverse, False)
    if not case.return_sequences:
        y = y[lengths.cumsum(0) - (lengths if case.reverse else 1)]
    loss = (y * convert_array(case.d_y)).sum()
    if case.d_final_state is not None:
        loss += (final_state * convert_array(case.d_final_state)).sum()
    gradients = torch.autograd.grad(loss, sources, materialize_grads=True)
    results = {"y": y, "final_state": final_state} | gradients
    return {name: np.array(tensor.tolist()) for name, tensor in results.items()}


def test_interpreter_has_every_public_operation():
    expected = {name for name in NUMPY_OPERATIONS if not PRIMITIVES[name].is_internal}
    assert expected - {"constant"} <= TORCH_OPERATIONS.keys()


@pytest.mark.parametrize("seed", SEEDS)
def test_random_cell_matches_pytorch(seed, monkeypatch):
    enable_stress_mode(monkeypatch.setattr)
    case = make_case(seed)
    assert compute_max_error(run_on_cpu(case), run_on_interpreter(case)) < 1e-5


@pytest.mark.parametrize("is_packed", [False, True])
def test_scan_passes_opcheck(is_packed):
    step = get_builtin_cell("lstm")().trace(3, 5, 4)
    x = torch.randn((8, 3) if is_packed else (4, 2, 3), requires_grad=True)
    lengths = torch.tensor([3, 5]) if is_packed else None
    state = torch.randn(2 if is_packed else 4, step.state_size, requires_grad=True)
    weights = [torch.randn(weight.shape, requires_grad=True) for weight in step.weights.values()]
    equations = Layer(step, training=True).equations
    arguments = x, lengths, state, weights, None, equations, is_packed, False, True, True
    assert set(torch.library.opcheck(scan, arguments).values()) == {"SUCCESS"}
