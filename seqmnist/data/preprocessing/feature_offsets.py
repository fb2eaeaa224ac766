"""Converting frames to float32 without losing a small signal that lies on a large offset.

float32 holds about 7 digits, so it rounds 47.5 + 1e-6 * x to a few values. Such a feature has its
offset subtracted in float64 first. Every other feature has the offset 0.
"""

import dataclasses
from collections.abc import Sequence

import numpy as np

from seqmnist.data.records import Records

_MAX_SAMPLE_FLOATS = 1 << 20
_MAX_RELATIVE_ERROR = 0.01  # the mean rounding error, over the median change between two frames


def center_features(records: Records, offsets: Sequence[float] | None) -> Records:
    """Return `records` with float32 items, from which `offsets` [I] are subtracted.

    If `offsets` is None, they are fitted to `records`. Empty `offsets` mean that all are 0.
    """
    if offsets is None:
        offsets = _fit_offsets(records.items)
    items = records.items
    # The task reports a wrong feature count when it encodes the records.
    if offsets and len(offsets) == items[0].shape[1]:
        offset_array = np.array(offsets)
        items = (frames - offset_array for frames in items)
    return dataclasses.replace(
        records,
        items=[frames.astype(np.float32, copy=False) for frames in items],
        feature_offsets=tuple(offsets),
    )


def _fit_offsets(sequences: list[np.ndarray]) -> list[float]:
    """Return an offset for each feature of `sequences` [T, I], or [] if all are 0."""
    max_frame_count = max(2, _MAX_SAMPLE_FLOATS // sequences[0].shape[1])
    sample = sequences[:: 1 + len(sequences) * 16 // max_frame_count]
    frames = np.concatenate([frames[: max(2, max_frame_count // len(sample))] for frames in sample])
    offsets = [_fit_offset(values[~np.isnan(values)]) for values in frames.T]
    return offsets if any(offsets) else []


def _fit_offset(values: np.ndarray) -> float:
    """Return the median of one feature's `values` if float32 distorts their changes, or else 0."""
    changes = np.abs(np.diff(values))
    if not changes.any():
        return 0.0
    rounding_error = np.median(np.abs(values - values.astype(np.float32)))  # robust to outliers
    is_distorted = rounding_error > _MAX_RELATIVE_ERROR * np.median(changes[changes > 0])
    return float(np.median(values)) if is_distorted else 0.0
