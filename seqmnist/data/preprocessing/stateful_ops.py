"""Transform state, for a sequence that arrives in chunks: in streams and stateful exports.

Only `shift_right` and `cumulative_sum` read earlier steps. So the state of a list of transforms is
one array, [B, 1, width], for each call of either, in call order. Zeros start a sequence.
"""

import itertools
from collections.abc import Iterable
from typing import Any, cast

import numpy as np

from seqmnist.data.preprocessing.array_ops import Array, ArrayOps, NumPyOps
from seqmnist.data.preprocessing.transforms import MaskedSequences, Transform, apply_transforms

_ZERO = np.zeros(1, np.float32)


class StatefulOps:
    """Wraps `ops` for one chunk, so that it continues from the `states` of the previous chunk.

    `mask`, [B, T, 1], is 0.0 at the chunk's padding. It is None for a chunk of exactly one step.
    `next_states` collects the states for the next chunk.
    """

    def __init__(self, ops: ArrayOps, states: Iterable[Array], mask: Array = None) -> None:
        self._ops = ops
        self._states = iter(states)
        self._mask = mask
        self.next_states: list[Array] = []

    def __getattr__(self, name: str) -> Any:
        return getattr(self._ops, name)

    def shift_right(self, x: Array) -> Array:
        previous = next(self._states)
        self.next_states.append(self._select_last_step(x))
        if self._mask is None:
            return previous
        is_first_step = self._mask - self._ops.shift_right(self._mask) * self._mask
        return self._ops.shift_right(x) + previous * is_first_step

    def cumulative_sum(self, x: Array) -> Array:
        chunk_totals = x if self._mask is None else self._ops.cumulative_sum(x)
        totals = chunk_totals + next(self._states)
        self.next_states.append(self._select_last_step(totals))
        return totals

    def _select_last_step(self, x: Array) -> Array:
        """Return the last unpadded step of each sequence in `x`, as [B, 1, width]."""
        if self._mask is None:
            return x
        ops = self._ops
        remaining_steps = ops.sum_over_time(self._mask) - ops.cumulative_sum(self._mask)
        is_last_step = ops.equal(remaining_steps, _ZERO) * self._mask
        return ops.sum_over_time(ops.where(is_last_step, x, _ZERO))


def make_initial_states(transforms: Iterable[Transform], feature_count: int) -> list[np.ndarray]:
    """Return the zero states of `transforms`, as float64 so that sums accumulate in float64.

    Running the transforms on one frame gives the shapes.
    """
    frame = np.ones((1, 1, feature_count), np.float32)
    mask = np.ones((1, 1, 1), np.float32)
    ops = StatefulOps(NumPyOps(), itertools.repeat(0.0), mask)
    apply_transforms(transforms, cast(ArrayOps, ops), MaskedSequences(frame, mask))
    return [np.zeros(state.shape) for state in ops.next_states]
