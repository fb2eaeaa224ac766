"""Encoded sequences, and the batches made from them."""

import dataclasses
import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from seqmnist.data.preprocessing.transforms import Standardize, Transform, get_transformed_length

UNSEEN_LABEL = -1  # the target for a label outside the model's classes; always counts as an error
MISSING_TARGET = 2.0**100  # a masked numeric target in a batch; NaN would reach the gradients


class Batch(NamedTuple):
    inputs: np.ndarray  # [B, T, I], padded on the right
    lengths: np.ndarray  # [B]
    targets: np.ndarray  # [N]: one per sequence, or one per unpadded step in sequence-major order
    loss_weights: np.ndarray  # [N]: 0 where the target is masked

    @staticmethod
    def from_targets(
        inputs: np.ndarray, lengths: np.ndarray, targets: np.ndarray, mask: np.ndarray | None = None
    ) -> Batch:
        """Return a batch whose loss counts only the targets at which `mask` [N] is True."""
        mask = np.ones(len(targets), bool) if mask is None else mask
        if targets.ndim == 1:
            mask = mask & (targets != UNSEEN_LABEL)
            targets = np.maximum(targets, 0).astype(np.int32)
        else:
            targets = np.where(np.isnan(targets), MISSING_TARGET, targets)
        return Batch(inputs, lengths, targets, mask.astype(np.float32))


@dataclass(frozen=True)
class Examples:
    """Concatenated sequences, each of at least one step, and their targets.

    Where `mask` is False, the step is read but its target has no loss and no score. NaN masks one
    of the K components of a numeric target.
    """

    inputs: np.ndarray  # [steps, I]: untransformed floats or bytes, or a token id per channel
    lengths: np.ndarray  # [sequences]
    targets: np.ndarray  # [sequences] or [steps] of classes; numeric targets add an axis of K
    per_step: bool
    batch_transforms: Sequence[Transform] = ()  # still to be applied to each batch
    mask: np.ndarray | None = None  # bool per target; None means all True

    def __len__(self) -> int:
        return len(self.lengths)

    @property
    def target_count(self) -> int:
        """The number of targets, including masked ones."""
        return len(self.targets)

    def with_mask(self, mask: np.ndarray) -> Examples:
        """Return these examples with only the targets at which `mask` is True scored."""
        return dataclasses.replace(self, mask=None if mask.all() else mask)

    def drop_masked_sequences(self) -> Examples:
        """Return the sequences that have an unmasked target."""
        if self.mask is None:
            return self
        has_target = (
            np.logical_or.reduceat(self.mask, self.start_offsets) if self.per_step else self.mask
        )
        return self if has_target.all() else self.take(np.flatnonzero(has_target))

    @functools.cached_property
    def start_offsets(self) -> np.ndarray:
        """The index in `inputs` of each sequence's first step."""
        return np.cumsum(self.lengths, dtype=np.int64) - self.lengths

    @functools.cached_property
    def transformed_lengths(self) -> np.ndarray:
        """The sequence lengths after `batch_transforms`."""
        return get_transformed_length(self.batch_transforms, self.lengths)

    @functools.cached_property
    def is_ragged(self) -> bool:
        return bool((self.lengths != self.lengths[0]).any())

    def make_batch(self, sequence_indices: np.ndarray, skip: np.ndarray | None = None) -> Batch:
        """Return the batch of the sequences at `sequence_indices` [B].

        `skip` [B] is the number of leading steps to omit. It requires one target per sequence.
        """
        lengths = self.lengths[sequence_indices].astype(np.int32)
        if skip is not None and skip.any():
            lengths -= skip
            inputs = self._gather_padded(self.start_offsets[sequence_indices] + skip, lengths)
        elif self.is_ragged:
            inputs = self._gather_padded(self.start_offsets[sequence_indices], lengths)
        else:
            inputs = self.inputs.reshape(len(self), lengths[0], -1)[sequence_indices]
        return self._attach_targets(inputs, lengths, self.get_target_indices(sequence_indices))

    def make_span_batch(self, start_offsets: np.ndarray, length: int) -> Batch:
        """Return `length` steps from each of `start_offsets` [B], ignoring sequence boundaries.

        Requires one target per step.
        """
        step_indices = start_offsets[:, None] + np.arange(length)
        lengths = np.full(len(start_offsets), length, np.int32)
        return self._attach_targets(self.inputs[step_indices], lengths, step_indices.ravel())

    def count_leading_zero_steps(self) -> np.ndarray:
        """Count each image's leading all-zero steps. Blank images and other data give 0."""
        is_only_standardized = all(
            isinstance(transform, Standardize) for transform in self.batch_transforms
        )
        holds_images = self.inputs.dtype == np.uint8 and not self.is_ragged and not self.per_step
        if not holds_images or not is_only_standardized:
            return np.zeros(len(self), np.int64)
        return (self.inputs.reshape(len(self), -1) > 0).argmax(axis=1) // self.inputs.shape[1]

    def get_target_indices(self, sequence_indices: np.ndarray) -> np.ndarray:
        return self._get_step_indices(sequence_indices) if self.per_step else sequence_indices

    def expand_to_targets(self, values: np.ndarray) -> np.ndarray:
        """Repeat `values`, one per sequence, to give one per target."""
        return np.repeat(values, self.lengths) if self.per_step else values

    def take(self, sequence_indices: np.ndarray) -> Examples:
        target_indices = self.get_target_indices(sequence_indices)
        return dataclasses.replace(
            self,
            inputs=self.inputs[self._get_step_indices(sequence_indices)],
            lengths=self.lengths[sequence_indices],
            targets=self.targets[target_indices],
            mask=None if self.mask is None else self.mask[target_indices],
        )

    def split_into_windows(self, max_length: int) -> Examples:
        """Split each sequence longer than `max_length` into windows of nearly equal length.

        Sequences with a single target are never split.
        """
        if not self.per_step or self.lengths.max() <= max_length:
            return self
        window_counts = -(-self.lengths // max_length)
        base_lengths, remainders = np.divmod(self.lengths, window_counts)
        has_extra_step = _concatenate_ranges(window_counts) < np.repeat(remainders, window_counts)
        lengths = np.repeat(base_lengths, window_counts) + has_extra_step
        return dataclasses.replace(self, lengths=lengths)

    def _attach_targets(
        self, inputs: np.ndarray, lengths: np.ndarray, target_indices: np.ndarray
    ) -> Batch:
        mask = None if self.mask is None else self.mask[target_indices]
        return Batch.from_targets(inputs, lengths, self.targets[target_indices], mask)

    def _get_step_indices(self, sequence_indices: np.ndarray) -> np.ndarray:
        lengths = self.lengths[sequence_indices]
        start_offsets = np.repeat(self.start_offsets[sequence_indices], lengths)
        return start_offsets + _concatenate_ranges(lengths)

    def _gather_padded(self, start_offsets: np.ndarray, lengths: np.ndarray) -> np.ndarray:
        # Padding repeats the last step, so it reads no embedding row that the batch does not use.
        step_indices = np.minimum(np.arange(lengths.max()), lengths[:, None] - 1)
        return np.take(self.inputs, start_offsets[:, None] + step_indices, axis=0)


def select_unmasked(values: np.ndarray, mask: np.ndarray | None) -> np.ndarray:
    """Return the rows of `values`, one for each target, that `mask` keeps."""
    return values if mask is None else values[mask]


def _concatenate_ranges(lengths: np.ndarray) -> np.ndarray:
    """Concatenate `range(length)` for each of `lengths`: [2, 3] -> [0, 1, 0, 1, 2]."""
    end_offsets = np.cumsum(lengths, dtype=np.int64)
    return np.arange(end_offsets[-1]) - np.repeat(end_offsets - lengths, lengths)
