"""Fitting transforms to sequences, and applying them to sequences of different lengths."""

from collections import defaultdict
from collections.abc import Sequence

import numpy as np

from seqmnist.data.preprocessing.transforms import (
    FillMissing,
    OneHot,
    Standardize,
    Transform,
    transform_batch,
)
from seqmnist.data.records import Records


def compute_mean_and_std(sequences: Sequence[np.ndarray]) -> tuple[list[float], list[float]]:
    """Return each column's mean and standard deviation, ignoring NaN. A constant's std is 1."""
    rows = np.vstack(sequences)
    is_observed = ~np.isnan(rows)
    counts = np.maximum(is_observed.sum(axis=0), 1)
    mean = rows.sum(axis=0, dtype=float, where=is_observed) / counts
    std = np.sqrt(((rows - mean) ** 2).sum(axis=0, where=is_observed) / counts)
    has_variance = np.fmax.reduce(rows) > np.fmin.reduce(rows)
    return mean.tolist(), np.where(has_variance, std, 1).tolist()


def fit_cleaning_transforms(train: Records[list[np.ndarray]]) -> list[Transform]:
    """Return the transforms that impute missing values and one-hot encode categorical features."""
    mean, _ = compute_mean_and_std(train.items)
    category_counts = [len(train.roles.categories.get(name, ())) for name in train.feature_names]
    if not any(category_counts):
        return [FillMissing(mean)]
    fill_values = np.where(category_counts, -1, mean).tolist()  # -1 matches no category
    return [FillMissing(fill_values), OneHot(category_counts)]


def fit_standardization(sequences: Sequence[np.ndarray]) -> Standardize:
    return Standardize(*compute_mean_and_std(sequences))


def transform_sequences(
    transforms: Sequence[Transform], sequences: Sequence[np.ndarray]
) -> list[np.ndarray]:
    """Apply `transforms` to each of `sequences` [T, I], batching those of equal length."""
    indices_by_length = defaultdict(list)
    for index, frames in enumerate(sequences):
        indices_by_length[len(frames)].append(index)
    results = list(sequences)
    for length, indices in indices_by_length.items():
        batch = np.stack([sequences[index] for index in indices])
        transformed = transform_batch(transforms, batch, np.full(len(indices), length))
        for index, frames in zip(indices, transformed, strict=True):
            results[index] = frames
    return results
