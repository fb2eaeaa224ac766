"""Runs the kernels and matmuls of one pass on tensors. Nothing here waits for the device."""

import itertools
from collections.abc import Iterable
from typing import NamedTuple

import torch
from torch import Tensor

from seqmnist.backends.cuda.codegen.kernel import KernelSource
from seqmnist.backends.cuda.codegen.loops import count_checkpoint_rows
from seqmnist.backends.cuda.jit import get_compile_options, load_kernel
from seqmnist.backends.cuda.scheduler import Buffer, Role
from seqmnist.backends.torch_operations import TORCH_OPERATIONS
from seqmnist.compiler.ir import Value, as_value, topological_sort

_ALIGNMENT = 16  # bytes; Triton would compile another kernel for a pointer without it


class Batch(NamedTuple):
    """Which of the N rows of a per-step buffer belong to each of the B sequences."""

    row_count: int
    size: int
    bounds: Tensor  # on the device: [B + 1] first rows; or empty, if all lengths are equal
    reverse: bool = False
    time_major: bool = False  # whether the rows are [T, B]; the lengths must then be equal
    matmul_dtype: torch.dtype = torch.float32  # float32 follows PyTorch's switch for TF32

    @property
    def step_count(self) -> int:
        """The common length, or 0 for a ragged batch."""
        return 0 if len(self.bounds) else self.row_count // self.size

    def draw_uniform(self, value: Value, generator: torch.Generator | None) -> Tensor:
        """Return [N, width] samples for the `uniform` operation `value`."""
        per_sequence = value.attributes.per_sequence
        shape = self.size if per_sequence else self.row_count, value.width
        samples = torch.rand(
            shape, generator=generator, dtype=torch.float32, device=self.bounds.device
        )
        if not per_sequence:
            return samples
        if self.time_major:
            return samples.repeat(self.step_count, 1)
        lengths = self.step_count or self.bounds.diff()
        return samples.repeat_interleave(lengths, 0, output_size=self.row_count)


def make_bounds(lengths: Tensor | None, device: torch.device) -> Tensor:
    """Return `Batch.bounds` for sequences of these `lengths`; None means equal ones."""
    if lengths is None:
        return torch.empty(0, dtype=torch.int64, device=device)
    return torch.nn.functional.pad(lengths.cumsum(0), (1, 0)).to(device)


class Executor:
    """`buffers` holds the inputs, and receives every result.

    `constants` outlives the pass, because a CUDA graph cannot capture their copy to the device.
    """

    def __init__(
        self,
        batch: Batch,
        buffers: dict[Buffer, Tensor],
        constants: dict[tuple[Value, torch.device], Tensor],
    ) -> None:
        self.buffers = buffers
        self._batch = batch
        self._constants = constants
        self._device = batch.bounds.device

    def run_tasks(self, tasks: Iterable[KernelSource | Value]) -> None:
        for task in tasks:
            if isinstance(task, KernelSource):
                self._launch_kernel(task)
            else:
                self.evaluate(task)

    def get_tensor(self, buffer: Buffer) -> Tensor:
        return self.evaluate(buffer.value) if buffer.role == Role.VALUE else self.buffers[buffer]

    def evaluate(self, result: Value) -> Tensor:
        """Compute `result` from the buffers with PyTorch's operations."""
        if Buffer(result) not in self.buffers:
            for value in topological_sort([result], lambda entry: Buffer(entry) in self.buffers):
                if Buffer(value) not in self.buffers:
                    self.buffers[Buffer(value)] = self._apply_operation(value)
        return self.buffers[Buffer(result)]

    def _apply_operation(self, value: Value) -> Tensor:
        operands = [self.buffers[Buffer(argument)] for argument in value.arguments]
        match value.operation:
            case "constant":
                if (value, self._device) not in self._constants:
                    numbers = torch.tensor(
                        value.attributes.numbers, dtype=torch.float32, device=self._device
                    )
                    self._constants[value, self._device] = numbers.reshape(value.shape)
                return self._constants[value, self._device]
            case "fused_matmul":
                has_bias = not _is_zero(value.arguments[0])
                return self._accumulate_matmuls(operands[1:], operands[0][0] if has_bias else None)
            case "outer":
                return self._accumulate_matmuls([operands[0].T, operands[1]])
            case "matmul":
                return self._accumulate_matmuls(operands)
        return TORCH_OPERATIONS[value.operation](*operands, *value.attributes)

    def _accumulate_matmuls(self, factors: list[Tensor], total: Tensor | None = None) -> Tensor:
        """Return `total` plus the product of each pair of `factors`."""
        dtype = self._batch.matmul_dtype
        for pair in itertools.batched(factors, 2, strict=True):
            left, right = (factor.to(dtype) for factor in pair)
            total = left @ right if total is None else torch.addmm(total.to(dtype), left, right)
        assert total is not None
        return total.float()

    def _launch_kernel(self, source: KernelSource) -> None:
        batch = self._batch
        row_counts = {
            Role.VALUE: batch.row_count,
            Role.FINAL: batch.size,
            Role.CHECKPOINT: count_checkpoint_rows(batch.row_count, batch.size),
        }
        for buffer in source.outputs:
            self.buffers[buffer] = self._allocate_rows(row_counts[buffer.role], buffer.value.width)
        tensors = [_align_tensor(self.get_tensor(buffer)) for buffer in source.buffers]
        program_count = batch.size if source.is_loop else batch.row_count
        scratch = self._allocate_rows(program_count * source.part_count, source.scratch_size)
        mailbox = batch.bounds.new_zeros(program_count * source.mailbox_size)
        load_kernel(source.text)[program_count, source.part_count](
            *tensors,
            scratch,
            mailbox,
            batch.bounds,
            batch.step_count,
            int(batch.time_major),
            int(batch.reverse),
            **get_compile_options(source),
        )

    def _allocate_rows(self, row_count: int, width: int) -> Tensor:
        return torch.empty(row_count, width, dtype=torch.float32, device=self._device)


def _align_tensor(tensor: Tensor) -> Tensor:
    tensor = tensor.contiguous()
    return tensor.clone() if tensor.data_ptr() % _ALIGNMENT else tensor


def _is_zero(value: Value) -> bool:
    return (value.arguments[0] if value.operation == "broadcast" else value) is as_value(0.0)
