"""Aligned NumPy arrays, and the memory that is reused between calls."""

import math
import weakref
from collections import deque
from collections.abc import Callable

import numpy as np

from seqmnist.backends.cpu.program import CACHE_LINE_BYTES, FLOAT32_BYTES

# Packing reads whole panels, of up to four cache lines, and alignment takes up to one more.
_PADDING_FLOATS = 5 * CACHE_LINE_BYTES // FLOAT32_BYTES
_RECYCLED_COUNT = 8  # equal layers and directions of a model share one allocator

allocate_uninitialized: Callable[..., np.ndarray] = np.empty  # tests fill it with NaN


def get_address(array: np.ndarray) -> int:
    return array.ctypes.data


def allocate_aligned(*shape: int, zeros: bool = False) -> np.ndarray:
    """Return a float32 array that starts on a cache line and is followed by readable padding."""
    size = math.prod(shape)
    memory = (np.zeros if zeros else allocate_uninitialized)(size + _PADDING_FLOATS, np.float32)
    start = -get_address(memory) % CACHE_LINE_BYTES // FLOAT32_BYTES
    return memory[start : start + size].reshape(shape)


class GrowableBuffer:
    """Memory that is reused between calls. Growing it invalidates earlier addresses."""

    growth_count = 0  # of all buffers; while it is unchanged, so is every address

    def __init__(self, zeros: bool = False) -> None:
        self._zeros = zeros
        self._memory = np.empty(0, np.float32)
        self._view = self._memory
        self.address = 0

    def reserve(self, *shape: int) -> np.ndarray:
        """Return a view with this `shape`. New memory is uninitialized, unless `zeros` is set."""
        if self._view.shape != shape:
            size = math.prod(shape)
            if size > self._memory.size:
                GrowableBuffer.growth_count += 1
                self._memory = self._view = np.empty(0, np.float32)  # free the old memory first
                self._memory = allocate_aligned(size, zeros=self._zeros)
                self.address = get_address(self._memory)
            self._view = self._memory[:size].reshape(shape)
        return self._view


class RecyclingAllocator:
    """Allocates arrays for the caller to own, and reuses recent ones once they are unreferenced.

    The C allocator returns large blocks to the system, and the page faults of a new tape can cost
    a third of a training step.
    """

    def __init__(self, zeros: bool = False) -> None:
        self._zeros = zeros
        self._recent: deque[tuple[GrowableBuffer, weakref.ref]] = deque(maxlen=_RECYCLED_COUNT)

    def allocate(self, size: int) -> np.ndarray:
        for index, (buffer, get_array) in enumerate(self._recent):  # noqa: B007
            if get_array() is None:
                del self._recent[index]
                break
        else:
            buffer = GrowableBuffer(self._zeros)
        # Views of an array that wraps a memoryview refer to that array, and so keep it alive.
        array = np.frombuffer(buffer.reserve(size).data, np.float32)
        self._recent.append((buffer, weakref.ref(array)))
        return array
