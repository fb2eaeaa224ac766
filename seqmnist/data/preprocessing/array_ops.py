"""The array operations that transforms use, and their NumPy implementation.

The exporters implement the same operations as Keras layers and as ONNX nodes. Arrays are
[B, T, I], and support + - * / with each other and with NumPy constants, with the array on the left.
"""

from collections.abc import Sequence
from typing import Any, Protocol

import numpy as np

Array = Any


class ArrayOps(Protocol):
    def concat(self, parts: Sequence[Array], axis: int) -> Array: ...

    def take(self, x: Array, indices: np.ndarray, axis: int) -> Array:
        """As in NumPy, a scalar index removes the axis."""

    def sqrt(self, x: Array) -> Array: ...

    def equal(self, x: Array, values: np.ndarray) -> Array:
        """Return 1.0 where `x` equals `values`, and 0.0 elsewhere."""

    def where(self, condition: Array, a: Array, b: Array) -> Array:
        """Select `a` where `condition` is nonzero, and `b` elsewhere."""

    def replace_nan(self, x: Array, values: np.ndarray) -> Array:
        """Replace each NaN by its feature's entry in `values`, [I]."""

    def sum_over_time(self, x: Array) -> Array:
        """[B, T, I] -> [B, 1, I]."""

    def extract_patches(self, x: Array, size: int) -> Array:
        """[B, T, I] -> [B, ceil(T / size), size * I]. The last patch is padded with zeros."""

    def transpose_image(self, x: Array, height: int) -> Array:
        """Reorder an image's pixels from row-major to column-major order."""

    # Only these two read earlier steps. `StatefulOps` carries their state between chunks.

    def shift_right(self, x: Array) -> Array:
        """Delay `x` by one step. The first step becomes zeros."""

    def cumulative_sum(self, x: Array) -> Array:
        """Return the inclusive prefix sum over time."""


class NumPyOps:
    def concat(self, parts: Sequence[np.ndarray], axis: int) -> np.ndarray:
        return np.concatenate(parts, axis)

    def take(self, x: np.ndarray, indices: np.ndarray, axis: int) -> np.ndarray:
        return x.take(indices, axis)

    def sqrt(self, x: np.ndarray) -> np.ndarray:
        return np.sqrt(x)

    def equal(self, x: np.ndarray, values: np.ndarray) -> np.ndarray:
        return (x == values).astype(np.float32)

    def where(self, condition: np.ndarray, a: np.ndarray, b: np.ndarray) -> np.ndarray:
        return np.where(condition, a, b)

    def replace_nan(self, x: np.ndarray, values: np.ndarray) -> np.ndarray:
        return np.where(np.isnan(x), values, x)

    def sum_over_time(self, x: np.ndarray) -> np.ndarray:
        return x.sum(axis=1, keepdims=True, dtype=np.float64)

    def extract_patches(self, x: np.ndarray, size: int) -> np.ndarray:
        if padding := -x.shape[1] % size:
            x = np.pad(x, [(0, 0), (0, padding), (0, 0)])
        return x.reshape(len(x), -1, size * x.shape[2])

    def transpose_image(self, x: np.ndarray, height: int) -> np.ndarray:
        return x.reshape(len(x), height, -1, x.shape[2]).swapaxes(1, 2).reshape(x.shape)

    def shift_right(self, x: np.ndarray) -> np.ndarray:
        return np.concatenate([np.zeros_like(x[:, :1]), x[:, :-1]], axis=1)

    def cumulative_sum(self, x: np.ndarray) -> np.ndarray:
        return x.cumsum(axis=1, dtype=np.float64)
