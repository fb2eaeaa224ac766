"""One direction of one layer. It runs on the kernel where it can, or else on the interpreter."""

import dataclasses
import json
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from seqmnist.compiler.serialization import serialize_step
from seqmnist.compiler.step import Step
from seqmnist.integrations.torch.compiled_step import get_compiled_step
from seqmnist.integrations.torch.cuda_op import run_cuda_scan
from seqmnist.integrations.torch.custom_op import call_scan, get_batch_size
from seqmnist.integrations.torch.interpreter import interpret_scan


class Layer:
    """A `Step` in one mode. What a call reads is plain data, so that TorchDynamo can trace it."""

    def __init__(self, step: Step, training: bool) -> None:
        # A kernel would add the penalty's gradient to that of any loss, so the caller adds it.
        step = dataclasses.replace(step, signals={}, constraints={}, penalty=None)
        step = step.specialize_mode(training)
        self.equations = json.dumps(serialize_step(step))
        self._compiled = get_compiled_step(self.equations)
        self.weight_names = list(step.weights)
        self.state_widths = [state.width for state in step.state_inputs.values()]
        self._is_random = any(value.operation == "uniform" for value in step.values)
        self._starts_at_zero = step.has_zero_initial_state

    def run_scan(
        self,
        x: Tensor,
        lengths: Tensor | None,
        state: Tensor | None,
        weights: list[Tensor],
        reverse: bool,
        time_major: bool,
        seed: Tensor | None = None,
    ) -> tuple[Tensor, Tensor]:
        """Return y and the final state. The arguments are those of `custom_op.scan`.

        Without `state`, the step's own initial state is used. Without `seed`, random values depend
        on PyTorch's global generator.
        """
        tensors = [x, *weights] if state is None else [x, state, *weights]
        uses_operator = _can_use_kernel(tensors, "cpu")
        if state is None and not (uses_operator and self._starts_at_zero):
            state = self._make_initial_state(x, weights, get_batch_size(x, lengths, time_major))
        if not uses_operator:
            run = self._run_without_operator
            if torch.compiler.is_dynamo_compiling():  # it would unroll the loop over time
                run = torch.compiler.disable(run)
            return run(x, lengths, state, weights, reverse, time_major, seed)
        if seed is None and self._is_random:
            seed = torch.randint(2**62, (), device="cpu")
        saves_tape = torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors)
        options = reverse, time_major, saves_tape, saves_tape and x.requires_grad
        return call_scan(x, lengths, state, weights, seed, self.equations, *options)

    def _make_initial_state(self, x: Tensor, weights: list[Tensor], batch_size: int) -> Tensor:
        """Return the step's own initial state, [B, state_size], in the dtype of `x`."""
        if self._starts_at_zero:
            return x.new_zeros(batch_size, sum(self.state_widths))
        row = torch.ops.seqmnist.initial_state(self.equations, weights, x.new_empty(0))
        return row.expand(batch_size, -1)

    def _run_without_operator(self, *arguments: Any) -> tuple[Tensor, Tensor]:
        x, _, state, weights, *_ = arguments
        if _can_use_kernel([x, state, *weights], "cuda"):
            return run_cuda_scan(self._compiled, *arguments)
        return interpret_scan(self._compiled.step, *arguments)


def _can_use_kernel(tensors: list[Tensor], device_type: str) -> bool:
    """The kernels support neither `torch.func`'s transforms nor forward-mode autodiff."""
    return (
        tensors[0].numel() > 0
        and all(tensor.device.type == device_type for tensor in tensors)
        and all(tensor.dtype == torch.float32 for tensor in tensors)
        and not torch._C._are_functorch_transforms_active()
        and (
            forward_ad._current_level < 0
            or all(forward_ad.unpack_dual(tensor).tangent is None for tensor in tensors)
        )
    )
