"""How the CPU back end allocates arrays and finds their memory.

The generated code checks no bounds, so every array is checked here.
"""

import ctypes
import math
import sys
from typing import Any

import numpy as np

from seqmnist.backends.cpu.program import FLOAT32_BYTES
from seqmnist.backends.cpu.runtime.buffers import get_address


class NumpyArrays:
    """A subclass lets a `CpuScan` take and return a framework's tensors, without conversions."""

    def allocate(self, *shape: int) -> Any:
        """Return an uninitialized float32 array."""
        return np.empty(shape, np.float32)

    def wrap_array(self, array: np.ndarray) -> Any:
        """Return an array that shares the memory of `array`."""
        return array

    def locate_rows(self, name: str, array: Any, shape: tuple[int, int]) -> tuple[int, int]:
        """Return the address and the row stride in bytes of a matrix with contiguous rows."""
        if array.shape != shape or array.dtype != np.float32:
            raise ValueError(
                f"buffer {name!r}: expected float32 with shape {shape}, got {array.dtype} with "
                f"shape {array.shape}"
            )
        if array.strides[1] != FLOAT32_BYTES and shape[1] > 1:
            raise ValueError(
                f"buffer {name!r}: expected contiguous rows, got strides {array.strides}"
            )
        return get_address(array), array.strides[0]

    def locate_contiguous(self, name: str, array: Any, shape: tuple[int, ...]) -> int:
        """Return the address of a contiguous array with as many elements as `shape`."""
        is_contiguous_float32 = array.dtype == np.float32 and array.flags.c_contiguous
        if not is_contiguous_float32 or array.size != math.prod(shape):
            raise ValueError(
                f"{name}: expected a contiguous float32 array with shape {shape}, got "
                f"{array.dtype} with shape {array.shape} and strides {array.strides}"
            )
        return get_address(array)


def view_memory(address: int, *shape: int) -> np.ndarray:
    """Return the float32 array at `address`. The view does not keep that memory allocated."""
    memory = (ctypes.c_char * sys.maxsize).from_address(address)  # one type for all sizes
    return np.ndarray(shape, np.float32, memory)
