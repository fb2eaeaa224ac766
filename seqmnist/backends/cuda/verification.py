"""Compares a `CudaScan` with the NumPy interpreter on a tiny batch, before its first use."""

from collections import defaultdict
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from seqmnist.backends.cuda.backend import CudaScan
from seqmnist.backends.cuda.codegen import loops
from seqmnist.backends.cuda.executor import Batch, make_bounds
from seqmnist.compiler.autodiff import BATCH_PLACEHOLDER
from seqmnist.compiler.interpreter import NUMPY_OPERATIONS, evaluate_graph
from seqmnist.compiler.ir import Value, make_input, topological_sort
from seqmnist.compiler.scan_graph import ScanGraph, ScanGraphs
from seqmnist.compiler.step import is_batch_reduction

BATCH_SIZE = 2
_TOLERANCE = 1e-3  # relative to an array's largest element
_ROUNDING_FACTOR = 30  # times the error of the interpreter in float32

Bindings = dict[Value, np.ndarray]


class MiscompileError(RuntimeError):
    """The compiled kernels and the interpreter disagree."""


def verify_scan(scan: CudaScan, weights: Mapping[str, Tensor], device: torch.device) -> None:
    """Raises MiscompileError unless every result and gradient of `scan` is correct.

    The weights are perturbed, because a weight that starts at zero would hide errors. Hoisted
    matmuls run in float64, so the tolerance does not depend on PyTorch's switch for TF32.
    """
    step = scan.step
    rng = np.random.default_rng(0)
    lengths = [2, loops.CHECKPOINT_INTERVAL + 2]
    row_count = sum(lengths)

    def sample_uniform(low: float, high: float, *shape: int) -> np.ndarray:
        return rng.uniform(low, high, shape).astype(np.float32)

    def upload_array(array: np.ndarray) -> Tensor:
        return torch.tensor(array, device=device)

    arrays = {}
    for name, value in step.weight_values.items():
        arrays[name] = weights[name].numpy(force=True).reshape(value.shape)
        if step.weights[name].trainable:
            arrays[name] = arrays[name] + sample_uniform(0, 0.1 / value.shape[0], *value.shape)
    x = sample_uniform(0, 1, row_count, step.inputs)
    d_y = sample_uniform(-1, 1, row_count, step.output.width)
    state = sample_uniform(0.1, 0.5, BATCH_SIZE, step.state_size)
    d_state = sample_uniform(-1, 1, BATCH_SIZE, step.state_size)
    noise = {value: sample_uniform(0, 1, row_count, value.width) for value in scan.random_values}

    bounds = make_bounds(torch.tensor(lengths, device="cpu"), device)
    y, final_state, tape = scan.run_batch(
        upload_array(x),
        Batch(row_count, BATCH_SIZE, bounds, matmul_dtype=torch.float64),
        upload_array(state),
        {name: upload_array(array) for name, array in arrays.items()},
        list(map(upload_array, noise.values())),
    )
    actual: dict[str, Any] = {"y": y, "final_state": final_state}
    if tape is not None:
        d_x, d_initial_state, d_weights = scan.backward(tape, *map(upload_array, (d_y, d_state)))
        actual |= {"d_x": d_x, "d_initial_state": d_initial_state}
        actual |= {f"gradient of {name}": gradient for name, gradient in d_weights.items()}

    invariants = {value: arrays[name] for name, value in step.weight_values.items()}
    per_step = {step.x: x, make_input("d_y0", step.output.width): d_y, **noise}
    states = {"initial_state": state, "d_final_state": d_state} if step.state_size else {}
    per_sequence = {make_input(name, step.state_size): rows for name, rows in states.items()}

    def interpret_in(dtype: type) -> dict[str, np.ndarray]:
        groups = [invariants, per_step, per_sequence]
        bindings: list[Bindings] = [
            {key: array.astype(dtype) for key, array in group.items()} for group in groups
        ]
        with np.errstate(all="ignore"):
            return _interpret_batch(scan.graphs, lengths, *bindings)

    rounded = interpret_in(np.float32)
    for name, expected in interpret_in(np.float64).items():
        _compare_arrays(name, actual[name].numpy(force=True), expected, rounded[name])


def _compare_arrays(
    name: str, actual: np.ndarray, expected: np.ndarray, rounded: np.ndarray
) -> None:
    is_finite = np.isfinite(expected) & np.isfinite(rounded)
    actual, expected, rounded = (array[is_finite] for array in (actual, expected, rounded))
    error = np.abs(actual - expected).max(initial=0)
    tolerance = _TOLERANCE * np.abs(expected).max(initial=0.01)
    tolerance += _ROUNDING_FACTOR * np.abs(rounded - expected).max(initial=0)
    if not error <= tolerance:
        raise MiscompileError(
            f"the kernel's {name} differs from the interpreter's by {error:.2g}; expected at most "
            f"{tolerance:.2g}"
        )


def _interpret_batch(
    graphs: ScanGraphs,
    lengths: list[int],
    invariants: Bindings,
    per_step: Bindings,
    per_sequence: Bindings,
) -> dict[str, np.ndarray]:
    """Return each output buffer of `graphs`, and each weight's gradient."""
    scans = [scan for scan in (graphs.forward, graphs.backward) if scan]
    gradient_values = topological_sort(graphs.weight_gradients.values(), is_batch_reduction)
    reductions = list(filter(is_batch_reduction, gradient_values))
    rows = defaultdict(list)
    totals: Bindings = {}
    for index, stop in enumerate(np.cumsum(lengths)):
        shared = (
            invariants | _select_row(per_sequence, index) | {BATCH_PLACEHOLDER: np.zeros((1, 1))}
        )
        steps = [shared | _select_row(per_step, row) for row in range(stop - lengths[index], stop)]
        for scan, order in zip(scans, (steps, steps[::-1]), strict=False):
            for name, row in _interpret_sequence(scan, order).items():
                rows[name].append(row)
            for name, value in scan.outputs.items():
                rows[name] += [bindings[value] for bindings in steps]
        for bindings in steps:
            for value, term in zip(reductions, _evaluate_values(reductions, bindings), strict=True):
                totals[value] = totals.get(value, 0) + term
    gradients = _evaluate_values(list(graphs.weight_gradients.values()), invariants | totals)
    names = [f"gradient of {name}" for name in graphs.weight_gradients]
    results = {name: np.concatenate(parts) for name, parts in rows.items()}
    return results | dict(zip(names, gradients, strict=True))


def _interpret_sequence(scan: ScanGraph, steps: list[Bindings]) -> dict[str, np.ndarray]:
    """Add the carries and results to each step's bindings. Return the final outputs."""
    states = _evaluate_values([carry.initial for carry in scan.carries.values()], steps[0])
    for bindings in steps:
        bindings.update(zip(scan.carries, states, strict=True))
        bindings.update(zip(scan.results, _evaluate_values(scan.results, bindings), strict=True))
        states = [bindings[carry.next] for carry in scan.carries.values()]
    final_states = dict(zip(scan.carries, states, strict=True))
    final_outputs = _evaluate_values(list(scan.final_outputs.values()), final_states)
    return dict(zip(scan.final_outputs, final_outputs, strict=True))


def _select_row(arrays: Bindings, row: int) -> Bindings:
    return {value: array[row : row + 1] for value, array in arrays.items()}


def _evaluate_values(values: list[Value], bindings: Bindings) -> list[np.ndarray]:
    return evaluate_graph(values, bindings, NUMPY_OPERATIONS)
