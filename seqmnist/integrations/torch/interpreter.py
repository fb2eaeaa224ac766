"""Runs a `Step` with PyTorch's own operations, on any device and in any floating-point dtype."""

import contextlib
import functools
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from seqmnist.backends.torch_operations import TORCH_OPERATIONS
from seqmnist.compiler.interpreter import OperationTable, evaluate_graph
from seqmnist.compiler.ir import Value, topological_sort
from seqmnist.compiler.step import Step


def make_constant(like: Tensor, rows: int, columns: int, numbers: tuple[float, ...]) -> Tensor:
    """Return a [rows, columns] constant with the dtype and device of `like`."""
    return torch.tensor(numbers, dtype=like.dtype, device=like.device).reshape(rows, columns)


def bind_weights(step: Step, weights: Sequence[Tensor]) -> dict[Value, Tensor]:
    """Return `weights`, which are in the step's order, as matrices keyed by their placeholders."""
    pairs = zip(step.weight_values.values(), weights, strict=True)
    return {value: weight.reshape(value.shape) for value, weight in pairs}


def assign_weights(weights: Sequence[Tensor], matrices: Sequence[Tensor]) -> None:
    """Copy each of `matrices` to its weight. A matrix may be a view of any of `weights`."""
    copies = [matrix.clone() for matrix in matrices]
    for weight, matrix in zip(weights, copies, strict=True):
        weight.copy_(matrix.reshape_as(weight))


def evaluate_invariants(
    step: Step, results: Sequence[Value], weights: Sequence[Tensor], like: Tensor
) -> list[Tensor]:
    """Evaluate the batch-invariant `results`. Constants get the dtype and device of `like`."""
    operations: OperationTable = {
        **TORCH_OPERATIONS,
        "constant": functools.partial(make_constant, like),
    }
    with disable_autocast(like):
        return evaluate_graph(results, bind_weights(step, weights), operations)


def compute_initial_state(step: Step, weights: Sequence[Tensor], like: Tensor) -> Tensor:
    """Return the step's own initial state, [1, state_size]."""
    initial_values = [state.initial for state in step.states.values()]
    return torch.cat(evaluate_invariants(step, initial_values, weights, like), 1)


def interpret_scan(
    step: Step,
    x: Tensor,
    lengths: Tensor | None,
    state: Tensor,
    weights: Sequence[Tensor],
    reverse: bool,
    time_major: bool,
    seed: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """Return y and the final state. The arguments are those of `custom_op.scan`.

    Without `seed`, random values come from PyTorch's global generator.
    """
    values = topological_sort(step.results)
    invariants = [value for value in values if value.is_batch_invariant]
    invariant_tensors = evaluate_invariants(step, invariants, weights, x)
    generator = None if seed is None else torch.Generator(x.device).manual_seed(int(seed))
    draw_uniform = functools.partial(
        torch.rand, generator=generator, dtype=x.dtype, device=x.device
    )
    noise_values = [value for value in values if value.operation == "uniform"]
    sequence_noise = {
        value: draw_uniform(len(state), value.width)
        for value in noise_values
        if value.attributes.per_sequence
    }
    order, step_rows = list_step_rows(x.shape, lengths, reverse, time_major)
    rows = np.concatenate(step_rows)
    states = [state[order, columns] for columns in step.state_slices.values()]
    outputs = []
    with disable_autocast(x):
        for inputs in x.flatten(0, -2)[rows].split(list(map(len, step_rows))):
            active_count = len(inputs)
            bindings: dict[Value, Any] = dict(zip(invariants, invariant_tensors, strict=True))
            bindings[step.x] = inputs
            for value, tensor in zip(step.state_inputs.values(), states, strict=True):
                bindings[value] = tensor[:active_count]
            for value in noise_values:
                if value in sequence_noise:
                    bindings[value] = sequence_noise[value][:active_count]
                else:
                    bindings[value] = draw_uniform(active_count, value.width)
            output, *next_states = evaluate_graph(step.results, bindings, TORCH_OPERATIONS)
            outputs.append(output)
            states = [
                new if active_count == len(old) else torch.cat([new, old[active_count:]])
                for new, old in zip(next_states, states, strict=True)
            ]
        y = torch.cat(outputs)[rows.argsort()].reshape(*x.shape[:-1], step.output.width)
        return y, torch.cat([state[:, :0], *states], 1)[order.argsort()]


def needs_interpreter(*output_gradients: Tensor) -> bool:
    """Return whether a backward pass has create_graph=True, or is vectorized by vmap."""
    return torch.is_grad_enabled() or not all(map(torch._C._has_storage, output_gradients))


def differentiate_scan(
    step: Step, arguments: tuple[Any, ...], output_gradients: tuple[Tensor, Tensor]
) -> tuple[Tensor, Tensor, list[Tensor]]:
    """Return the gradients of x, state and weights in `interpret_scan(step, *arguments)`."""
    if any(value.operation == "uniform" for value in step.values):
        raise RuntimeError(
            "the kernel supports neither create_graph=True nor batched gradients for a cell "
            "with random values. Call eval() on the layer, or convert it with double()"
        )
    x, lengths, state, weights, reverse, time_major = arguments

    def run_interpreter(x: Tensor, state: Tensor, weights: list[Tensor]) -> Any:
        return interpret_scan(step, x, lengths, state, weights, reverse, time_major)

    return torch.func.vjp(run_interpreter, x, state, weights)[1](output_gradients)


def list_step_rows(
    shape: Sequence[int], lengths: Tensor | None, reverse: bool, time_major: bool
) -> tuple[np.ndarray, list[np.ndarray]]:
    """Return the sequences by decreasing length, and each step's rows of x in that order."""
    if lengths is None:
        grid = np.arange(shape[0] * shape[1]).reshape(shape[0], shape[1])
        grid = grid if time_major else grid.T
        return np.arange(grid.shape[1]), list(grid[::-1] if reverse else grid)
    counts = np.array(lengths.tolist())
    order = np.argsort(-counts, kind="stable")
    stop_rows = counts.cumsum()
    start_rows = (stop_rows - 1 if reverse else stop_rows - counts)[order]
    direction = -1 if reverse else 1
    return order, [
        start_rows[counts[order] > time] + direction * time for time in range(counts.max())
    ]


def disable_autocast(like: Tensor) -> contextlib.AbstractContextManager[Any]:
    if torch.amp.is_autocast_available(like.device.type):
        return torch.autocast(like.device.type, enabled=False)
    return contextlib.nullcontext()
