"""Sort a batch of packed sequences, and partition it for the threads.

Sequences are sorted by decreasing length, so those that are active at a step are a prefix. The
sorted batch is split into *shards* of equal work, and one thread runs a shard through its steps
without a barrier. The steps are split into *chunks*: after each, the backward pass accumulates the
weight gradients, while their operands are still in the cache.

Each (step, sequence) is one row of the tape. Within a chunk, the rows of a shard are contiguous.
Otherwise hardware prefetching would take cache lines from another thread at every step, which
costs a small model a fifth of its speed.
"""

import functools
import itertools
from typing import NamedTuple

import numpy as np

from seqmnist.backends.cpu.codegen.scan import MIN_SHARD_ROWS, ShardArguments
from seqmnist.backends.cpu.runtime.buffers import get_address
from seqmnist.backends.cpu.runtime.thread_pool import make_job_table

CHUNK_ROWS = 1024
_MAX_SHARD_ROWS = 96  # so that the operands of a step stay in the L2 cache
_MAX_INFERENCE_SHARD_ROWS = 24  # faster without a tape
_SHARD_TO_GAP_RATIO = 3  # unused scratch rows between shards prevent false sharing
_STATELESS_BATCH_SIZE = 2 * _MAX_SHARD_ROWS


class Chunk(NamedTuple):
    start_step: int
    stop_step: int
    start_row: int  # on the tape
    row_count: int


class BatchSizes(NamedTuple):
    """The sizes that determine a tape's. They may be a framework's symbolic integers."""

    row_count: int
    batch_size: int
    step_count: int


class _Shards(NamedTuple):
    bounds: np.ndarray  # [shards + 1]: indices into the sorted batch
    active_counts: np.ndarray  # [shards, T]: the sequences that have not ended
    tape_starts: np.ndarray  # [shards, T]: the tape row of the first of them


class BatchPartition:
    """Only the shards depend on `thread_count`; no sum depends on the shards.

    Attributes:
        order: [B], the batch index of each sorted sequence.
        start_rows: {direction: [B]}, the I/O row of each sorted sequence's first step.
        jobs: one job per shard, without its function, pass arguments and ring.
        can_split_gradients: whether the two halves of the batch may have separate accumulators.
    """

    def __init__(
        self,
        lengths: np.ndarray,
        thread_count: int,
        chunk_rows: int,
        direction_count: int = 1,
        block_steps: int = 1,
        max_shard_rows: int = _MAX_SHARD_ROWS,
    ) -> None:
        """With `direction_count` 2, each direction runs on half of the threads.

        Chunks start at multiples of `block_steps`, so that no block of steps is replayed twice.
        """
        self.order = np.argsort(-lengths, kind="stable")
        sorted_lengths = lengths[self.order]
        if sorted_lengths[-1] < 1:
            raise ValueError(f"a sequence has length {sorted_lengths[-1]}; expected at least 1")
        stop_rows = lengths.cumsum()
        self.batch_size = len(lengths)
        self.step_count = int(sorted_lengths[0])
        self.row_count = int(stop_rows[-1])
        self.start_rows = {1: (stop_rows - lengths)[self.order], -1: (stop_rows - 1)[self.order]}
        self._doubled_midpoints = 2 * sorted_lengths.cumsum() - sorted_lengths
        self._active_counts = np.searchsorted(-sorted_lengths, -np.arange(self.step_count))
        self.chunks = self._split_steps(chunk_rows, block_steps)
        self.can_split_gradients = direction_count == 1 and self.batch_size > 1

        useful_threads = min(
            -(-thread_count // direction_count), -(-self.batch_size // MIN_SHARD_ROWS)
        )
        shard_count = useful_threads * -(-self.batch_size // (useful_threads * max_shard_rows))
        gap_rows = max_shard_rows // _SHARD_TO_GAP_RATIO
        self._shards = self._split_sequences(shard_count)
        self.scratch_row_count = self.batch_size + shard_count * gap_rows
        self.active_counts_address = get_address(self._shards.active_counts)
        self.tape_starts_address = get_address(self._shards.tape_starts)
        self.jobs = make_job_table(
            ShardArguments(
                function=0,
                pass_arguments=0,
                ring=0,
                shard_index=index,
                first_sequence=start,
                first_scratch_row=start + index * gap_rows,
                start_step=0,
                stop_step=self.step_count,
                start_row=0,
                stop_row=stop - start,
            )
            for index, (start, stop) in enumerate(itertools.pairwise(self._shards.bounds.tolist()))
        )

    @functools.cached_property
    def time_major_start_rows(self) -> dict[int, np.ndarray]:
        """`start_rows` for I/O buffers whose rows are [T, B]."""
        if self.row_count != self.step_count * self.batch_size:
            raise ValueError("a time-major batch needs sequences of equal lengths")
        return {1: self.order, -1: self.order + self.row_count - self.batch_size}

    @functools.cached_property
    def accumulation_order(self) -> tuple[np.ndarray, list[int]]:
        """The tape rows in an order that does not depend on the shards, and the chunk midpoints.

        With `can_split_gradients`, it is the tape order of two shards, and a chunk's midpoint is
        the position at which its second shard starts.
        """
        if not self.can_split_gradients:
            return self._list_rows_by_step(self._shards), []
        if len(self.jobs) == 2:
            two_shards = self._shards
            rows = np.arange(self.row_count)
        else:
            two_shards = self._split_sequences(2)
            rows = np.empty(self.row_count, np.int64)
            rows[self._list_rows_by_step(two_shards)] = self._list_rows_by_step(self._shards)
        start_steps = [chunk.start_step for chunk in self.chunks]
        return rows, two_shards.tape_starts[1, start_steps].tolist()

    def _split_sequences(self, shard_count: int) -> _Shards:
        """Assign each sequence to the shard that contains the midpoint of its rows."""
        shard_indices = self._doubled_midpoints * shard_count // (2 * self.row_count)
        bounds = np.searchsorted(shard_indices, np.arange(shard_count + 1))
        sizes = (bounds[1:] - bounds[:-1])[:, None]
        active_counts = np.minimum(np.maximum(self._active_counts - bounds[:-1, None], 0), sizes)
        tape_starts = np.empty_like(active_counts)
        for chunk in self.chunks:
            steps = slice(chunk.start_step, chunk.stop_step)
            counts = active_counts[:, steps]
            offsets = counts.cumsum().reshape(shard_count, -1) - counts
            tape_starts[:, steps] = chunk.start_row + offsets
        return _Shards(bounds, active_counts, tape_starts)

    def _list_rows_by_step(self, shards: _Shards) -> np.ndarray:
        """Return the tape rows of `shards`, ordered by step and then by sequence."""
        counts = shards.active_counts.T.ravel()
        offsets = shards.tape_starts.T.ravel() - (counts.cumsum() - counts)
        return np.repeat(offsets, counts) + np.arange(self.row_count)

    def _split_steps(self, chunk_rows: int, block_steps: int) -> list[Chunk]:
        rows_before_step = np.concatenate([[0], self._active_counts.cumsum()])
        chunk_count = max(1, round(self.row_count / chunk_rows))
        step_bounds = [0, self.step_count]
        if chunk_count > 1:
            ideal_rows = np.arange(chunk_count + 1) * self.row_count // chunk_count
            ideal_steps = np.searchsorted(rows_before_step, ideal_rows)
            aligned_steps = np.minimum(ideal_steps + -ideal_steps % block_steps, self.step_count)
            step_bounds = sorted(set(aligned_steps.tolist()))
        bounds = zip(step_bounds, rows_before_step[step_bounds].tolist(), strict=True)
        return [
            Chunk(start_step, stop_step, start_row, stop_row - start_row)
            for (start_step, start_row), (stop_step, stop_row) in itertools.pairwise(bounds)
        ]


@functools.lru_cache(maxsize=4)
def _get_cached_partition(length_bytes: bytes, *arguments: int) -> BatchPartition:
    return BatchPartition(np.frombuffer(length_bytes, np.int64), *arguments)


def partition_sequences(
    lengths: np.ndarray,
    thread_count: int,
    has_backward: bool,
    direction_count: int = 1,
    block_steps: int = 1,
) -> BatchPartition:
    """Return the partition of a batch. Recent batches with equal `lengths` share one."""
    chunk_rows = CHUNK_ROWS if has_backward else 2**62
    length_bytes = lengths.astype(np.int64).tobytes()
    max_shard_rows = _MAX_SHARD_ROWS if has_backward else _MAX_INFERENCE_SHARD_ROWS
    return _get_cached_partition(
        length_bytes, thread_count, chunk_rows, direction_count, block_steps, max_shard_rows
    )


@functools.lru_cache(maxsize=4)
def partition_rows(row_count: int, thread_count: int) -> BatchPartition:
    """Partition the independent rows of a stateless step, by treating runs of them as sequences."""
    batch_size = min(row_count, _STATELESS_BATCH_SIZE)
    lengths = np.diff(np.arange(batch_size + 1) * row_count // batch_size)
    return BatchPartition(lengths, thread_count, 2 * _STATELESS_BATCH_SIZE)
