"""A `CpuScan` as the differentiable PyTorch operator `seqmnist::scan`. Its tape is a tensor.

An operator takes only tensors and scalars, so it receives its `Step` as the JSON text `equations`.
"""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from seqmnist.backends.cpu.backend import CpuTape
from seqmnist.backends.cpu.runtime.batch_partition import BatchSizes
from seqmnist.compiler.step import Step
from seqmnist.integrations.torch.arrays import make_rows_contiguous
from seqmnist.integrations.torch.compiled_step import get_compiled_step
from seqmnist.integrations.torch.interpreter import (
    compute_initial_state,
    differentiate_scan,
    needs_interpreter,
)

_PLAIN_TYPES = {Tensor, torch.nn.Parameter, type(None)}


def _name_weights(step: Step, weights: list[Tensor]) -> dict[str, Tensor]:
    return dict(zip(step.weights, map(Tensor.contiguous, weights), strict=True))


def _get_lengths(sequences: Tensor, lengths: Tensor | None, time_major: bool) -> np.ndarray:
    if lengths is not None:
        return np.array(lengths.tolist())
    shape = sequences.shape
    return _make_equal_lengths(shape[time_major], shape[not time_major])


_make_equal_lengths = functools.lru_cache(maxsize=4)(np.full)  # (B, T) -> [B]


def _run_forward(
    x: Tensor,
    lengths: Tensor | None,
    state: Tensor | None,
    weights: list[Tensor],
    seed: Tensor | None,
    equations: str,
    reverse: bool,
    time_major: bool,
    saves_tape: bool,
    needs_d_x: bool,
) -> tuple[Tensor, Tensor, Tensor]:
    """Return y, which has the leading axes of x; the final state; and the tape's activations.

    Args:
        x: [B, T, I], or [T, B, I] if `time_major`. With `lengths` it is [N, I], the sequences
            concatenated.
        lengths: [B] positive integers that sum to N.
        state: [B, state_size]. It may be None if the step's own initial state is zero.
        weights: in the step's order.
        seed: an int64 scalar, if the step has random values.
        saves_tape: whether a backward pass may follow. If not, the activations are empty.
        needs_d_x: whether that pass computes the gradient of x.
    """
    compiled = get_compiled_step(equations).get_scan(saves_tape, needs_d_x)
    y, final_state, tape = compiled.forward(
        make_rows_contiguous(x),
        _get_lengths(x, lengths, time_major),
        None if state is None else make_rows_contiguous(state),
        _name_weights(compiled.step, weights),
        0 if seed is None else int(seed),
        reverse,
        time_major,
    )
    return y, final_state, tape.activations if tape else x.new_empty(0)


def _run_backward(
    activations: Tensor,
    d_y: Tensor,
    d_final_state: Tensor | None,
    lengths: Tensor | None,
    weights: list[Tensor],
    seed: Tensor | None,
    equations: str,
    reverse: bool,
    time_major: bool,
    needs_d_x: bool,
) -> list[Tensor]:
    """Return the gradients of x if `needs_d_x`, of the state, and of each trainable weight."""
    compiled = get_compiled_step(equations).get_scan(True, needs_d_x)
    tape = CpuTape(
        activations,
        _get_lengths(d_y, lengths, time_major),
        _name_weights(compiled.step, weights),
        0 if seed is None else int(seed),
        reverse,
        False,
        time_major,
    )
    if d_final_state is not None:
        d_final_state = make_rows_contiguous(d_final_state)
    d_x, d_state, d_weights = compiled.backward(tape, make_rows_contiguous(d_y), d_final_state)
    return [gradient for gradient in (d_x, d_state, *d_weights.values()) if gradient is not None]


scan = torch.library.custom_op("seqmnist::scan", _run_forward, mutates_args=(), device_types="cpu")
scan_backward = torch.library.custom_op(
    "seqmnist::scan_backward", _run_backward, mutates_args=(), device_types="cpu"
)


def get_batch_size(sequences: Tensor, lengths: Tensor | None, time_major: bool) -> int:
    return sequences.shape[time_major] if lengths is None else lengths.shape[0]


@scan.register_fake
def _infer_scan(
    x: Tensor, lengths: Tensor | None, *arguments: Any
) -> tuple[Tensor, Tensor, Tensor]:
    *_, equations, _, time_major, saves_tape, needs_d_x = arguments
    step = get_compiled_step(equations).step
    batch_size = get_batch_size(x, lengths, time_major)
    tape_size: Any = 0
    if saves_tape and lengths is not None:  # it depends on the largest length
        tape_size = torch.library.get_ctx().new_dynamic_size()
    elif saves_tape:
        step_count = x.shape[not time_major]
        sizes = BatchSizes(step_count * batch_size, batch_size, step_count)
        compiled = get_compiled_step(equations).get_scan(saves_tape, needs_d_x)
        tape_size = compiled.count_tape_floats(sizes)
    y = x.new_empty(*x.shape[:-1], step.output.width)
    return y, x.new_empty(batch_size, step.state_size), x.new_empty(tape_size)


@scan_backward.register_fake
def _infer_scan_backward(activations: Tensor, d_y: Tensor, *arguments: Any) -> list[Tensor]:
    _, lengths, _, _, equations, _, time_major, needs_d_x = arguments
    step = get_compiled_step(equations).step
    shapes = [(*d_y.shape[:-1], step.inputs)] if needs_d_x else []
    shapes.append((get_batch_size(d_y, lengths, time_major), step.state_size))
    shapes += [weight.shape for weight in step.weights.values() if weight.trainable]
    return [d_y.new_empty(shape) for shape in shapes]


def _save_context(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    """Saving the weights makes autograd refuse a backward pass after they changed in place."""
    x, lengths, state, weights, seed, *ctx.options = inputs
    ctx.set_materialize_grads(False)  # or autograd would fill a gradient for the whole tape
    ctx.save_for_backward(output[-1], x, lengths, state, seed, *weights)


def _compute_gradients(
    ctx: Any, d_y: Tensor | None, d_final_state: Tensor | None, *_: None
) -> tuple[Any, ...]:
    activations, x, lengths, state, seed, *weights = ctx.saved_tensors
    equations, reverse, time_major, _saves_tape, needs_d_x = ctx.options
    step = get_compiled_step(equations).step
    if d_y is None:
        d_y = x.new_zeros(step.output.width).expand(*x.shape[:-1], -1)
    output_gradients = [d_y] if d_final_state is None else [d_y, d_final_state]
    d_x: Tensor | None
    d_weights: Sequence[Tensor | None]
    if needs_interpreter(*output_gradients):
        zeros = x.new_zeros(get_batch_size(x, lengths, time_major), step.state_size)
        d_x, d_state, d_weights = differentiate_scan(
            step,
            (x, lengths, zeros if state is None else state, weights, reverse, time_major),
            (d_y, zeros if d_final_state is None else d_final_state),
        )
    else:
        options = equations, reverse, time_major, needs_d_x
        backward = scan_backward if _is_traced(output_gradients) else _run_backward
        gradients = iter(
            backward(activations, d_y, d_final_state, lengths, weights, seed, *options)
        )
        d_x = next(gradients) if needs_d_x else None
        d_state = next(gradients)
        d_weights = [next(gradients) if spec.trainable else None for spec in step.weights.values()]
    return (
        d_x,
        None,
        None if state is None else d_state,
        d_weights,
        None,
        *[None] * len(ctx.options),
    )


def _setup_operator_context(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    ctx.mark_non_differentiable(output[-1])
    _save_context(ctx, inputs, output)


scan.register_autograd(_compute_gradients, setup_context=_setup_operator_context)


class _EagerScan(torch.autograd.Function):
    """`scan` without the dispatcher, which is slow in Python and imports TorchDynamo."""

    @staticmethod
    def forward(ctx: Any, options: tuple[Any, ...], *tensors: Any) -> tuple[Tensor, ...]:
        x, lengths, state, *weights = tensors
        inputs: Any = x, lengths, state, weights, *options
        output = _run_forward(*inputs)
        _save_context(ctx, inputs, output)
        return output[:2]

    @staticmethod
    def backward(ctx: Any, *output_gradients: Any) -> tuple[Any, ...]:
        d_x, _, d_state, d_weights, *_ = _compute_gradients(ctx, *output_gradients)
        return None, d_x, None, d_state, *d_weights


def call_scan(
    x: Tensor, lengths: Tensor | None, state: Tensor | None, weights: list[Tensor], *options: Any
) -> tuple[Tensor, Tensor]:
    """Return y and the final state of `scan`, by a faster path if nothing records operators."""
    if _is_traced([x, state, *weights]):
        return scan(x, lengths, state, weights, *options)[:2]
    return _EagerScan.apply(options, x, lengths, state, *weights)


def _is_traced(tensors: Sequence[Tensor | None]) -> bool:
    """Return whether a compiler, a tracer or a tensor subclass must see each operator."""
    return (
        torch.compiler.is_compiling()
        or torch._C._len_torch_dispatch_stack() > 0
        or not _PLAIN_TYPES.issuperset(map(type, tensors))
    )


# TorchDynamo cannot trace the graph interpreter, but it decomposes this operator by running it.
torch.library.define(
    "seqmnist::initial_state", "(str equations, Tensor[] weights, Tensor like) -> Tensor"
)
torch.library.impl(
    "seqmnist::initial_state",
    "CompositeImplicitAutograd",
    lambda equations, weights, like: compute_initial_state(
        get_compiled_step(equations).step, weights, like
    ),
)
