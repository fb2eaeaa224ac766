"""Batch samplers. A batch is a pure function of (seed, step), so that resuming is exact."""

from collections.abc import Iterator
from typing import Protocol

import numpy as np

from seqmnist.config import Config
from seqmnist.data.examples import Batch, Examples

_BATCHES_PER_BUCKET = 8  # the sequences of a bucket are sorted by length to reduce padding


class BatchSampler(Protocol):
    steps_per_epoch: int
    max_batch_shape: tuple[int, int]  # the largest B and T

    def __getitem__(self, step: int) -> Batch: ...

    def carries_state(self, step: int) -> bool:
        """Return whether `step` starts from the final recurrent state of the previous step."""


class ShuffledSampler:
    """Samples each sequence once per epoch, bucketed by length. Skips fully masked sequences."""

    def __init__(self, examples: Examples, config: Config) -> None:
        self._examples = examples.split_into_windows(config.window).drop_masked_sequences()
        self._batch_size = config.batch_size
        self._seed = config.seed
        self._cached_epoch = -1
        self._cached_batches: list[np.ndarray] = []
        self.steps_per_epoch = -(-len(self._examples) // self._batch_size)
        self.max_batch_shape = (
            min(self._batch_size, len(self._examples)),
            int(self._examples.transformed_lengths.max()),
        )

    def __getitem__(self, step: int) -> Batch:
        epoch, batch_index = divmod(step, self.steps_per_epoch)
        if epoch != self._cached_epoch:
            self._cached_batches = self._shuffle_batches(epoch)
            self._cached_epoch = epoch
        return self._examples.make_batch(self._cached_batches[batch_index])

    def carries_state(self, step: int) -> bool:
        return False

    def _shuffle_batches(self, epoch: int) -> list[np.ndarray]:
        """Return the sequence indices of each batch of `epoch`."""
        rng = np.random.default_rng([self._seed, 1, epoch])
        order = rng.permutation(len(self._examples))
        bucket_ids = np.arange(len(order)) // (_BATCHES_PER_BUCKET * self._batch_size)
        order = order[np.lexsort((self._examples.lengths[order], bucket_ids))]
        batch_starts = rng.permutation(self.steps_per_epoch) * self._batch_size
        return [order[start : start + self._batch_size] for start in batch_starts]


class ContiguousSampler:
    """Splits one long sequence into B segments, and reads the next window of each per step."""

    def __init__(self, examples: Examples, config: Config) -> None:
        self._examples = examples
        self._window = config.window
        total_length = len(examples.inputs)
        segment_count = min(config.batch_size, total_length)
        # Rounding up covers every step; adjacent segments may overlap by one step.
        self._segment_length = -(-total_length // segment_count)
        segment_starts = np.linspace(0, total_length - self._segment_length, segment_count)
        self._segment_starts = segment_starts.round().astype(np.int64)
        self.steps_per_epoch = -(-self._segment_length // self._window)
        self.max_batch_shape = (segment_count, min(self._window, self._segment_length))

    def __getitem__(self, step: int) -> Batch:
        offset = step % self.steps_per_epoch * self._window
        length = min(self._window, self._segment_length - offset)
        return self._examples.make_span_batch(self._segment_starts + offset, length)

    def carries_state(self, step: int) -> bool:
        return step % self.steps_per_epoch > 0


def split_into_chunks(examples: Examples, max_target_count: int) -> Iterator[np.ndarray]:
    """Yield ranges of sequence indices, each with at most `max_target_count` targets.

    A sequence with more targets is a chunk by itself.
    """
    target_counts = examples.lengths if examples.per_step else np.ones(len(examples), np.int64)
    offsets = np.cumulative_sum(target_counts, dtype=np.int64, include_initial=True)
    start = 0
    while start < len(examples):
        stop = int(np.searchsorted(offsets, offsets[start] + max_target_count, "right")) - 1
        stop = max(stop, start + 1)
        yield np.arange(start, stop)
        start = stop


def group_by_length(
    examples: Examples, max_sequences: int, max_steps: int, tie_breaker: np.ndarray
) -> Iterator[np.ndarray]:
    """Yield the sequence indices of each evaluation batch, longest sequences first.

    A batch has B <= `max_sequences`, and B * T <= `max_steps` unless B is 1. `tie_breaker` orders
    sequences of equal length.
    """
    remaining = np.lexsort((tie_breaker, -examples.lengths))
    while len(remaining):
        padded_length = int(examples.transformed_lengths[remaining[0]])
        batch_size = max(1, min(max_sequences, max_steps // padded_length))
        yield remaining[:batch_size]
        remaining = remaining[batch_size:]
