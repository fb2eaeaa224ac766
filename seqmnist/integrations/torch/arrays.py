"""Lets a `CpuScan` read and allocate PyTorch's CPU tensors by their addresses.

`Tensor.numpy` would cost more, and would forbid resizing the tensor's storage from then on.
"""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from seqmnist.backends.cpu.arrays import NumpyArrays
from seqmnist.backends.cpu.program import FLOAT32_BYTES

_CPU = torch.device("cpu")


class TorchArrays(NumpyArrays):
    """A contiguous tensor may have several leading axes in place of a matrix's rows."""

    def allocate(self, *shape: int) -> Tensor:
        return torch.empty(shape, dtype=torch.float32, device=_CPU)

    def wrap_array(self, array: np.ndarray) -> Tensor:
        return torch.from_numpy(array)

    def locate_rows(self, name: str, array: Any, shape: tuple[int, int]) -> tuple[int, int]:
        if type(array) is np.ndarray:  # the scan's own memory
            return super().locate_rows(name, array, shape)
        row_count, width = shape
        if array.shape[-1] != width or array.numel() != row_count * width:
            raise RuntimeError(
                f"{name} has shape {list(array.shape)}; expected {row_count} rows of {width}"
            )
        if array.is_contiguous():
            return _get_address(name, array), FLOAT32_BYTES * width
        row_stride, column_stride = array.view(shape).stride()
        if column_stride != 1 and width > 1:
            raise RuntimeError(f"{name} has strides {array.stride()}; expected contiguous rows")
        return _get_address(name, array), FLOAT32_BYTES * row_stride

    def locate_contiguous(self, name: str, array: Any, shape: tuple[int, ...]) -> int:
        if array.shape != shape or not array.is_contiguous():
            raise RuntimeError(
                f"{name} has shape {list(array.shape)} and strides {array.stride()}; expected a "
                f"contiguous tensor of shape {list(shape)}"
            )
        return _get_address(name, array)


def make_rows_contiguous(tensor: Tensor) -> Tensor:
    """Return `tensor` in a layout that `locate_rows` accepts. It is copied only if necessary."""
    if tensor._is_zerotensor():  # a gradient, such as that of `sgn`, that has no memory
        return tensor.new_zeros(tensor.shape)
    if tensor.is_contiguous():
        return tensor
    has_uniform_rows = tensor.dim() == 2 or tensor.stride(0) == tensor.stride(1) * tensor.shape[1]
    return tensor if has_uniform_rows and tensor.stride(-1) == 1 else tensor.contiguous()


def _get_address(name: str, tensor: Tensor) -> int:
    address = tensor.data_ptr()
    if tensor.dtype is not torch.float32 or not tensor.is_cpu:
        raise RuntimeError(f"{name} is {tensor.dtype} on {tensor.device}; expected float32 on cpu")
    if not address and tensor.numel():
        raise RuntimeError(f"{name} has shape {list(tensor.shape)}, but its storage was freed")
    return address
