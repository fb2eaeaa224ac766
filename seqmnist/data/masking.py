"""Which per-step targets are masked, and so have no loss and no score.

Readers give a missing class as `MISSING_LABEL` and a missing number as NaN; both are always masked.
Whether -100 is a mask is inferred from the training data, and stored in `Preprocessor.mask_labels`.
"""

from collections.abc import Collection

import numpy as np

MISSING_LABEL = ""
IGNORE_INDEX = -100  # as in PyTorch and Hugging Face data sets
IGNORE_LABEL = str(IGNORE_INDEX)
_NULL_LABEL = "null"
_NEIGHBORHOOD_RADIUS = 50
_MIN_SPIKE_RATIO = 10


def infer_class_mask_labels(labels: Collection[str]) -> list[str]:
    """Return the labels that mask a target, given the distinct `labels` of the training data.

    -100 is a class on a scale such as (-100, -50, 0) or (-100, 0, 100).
    """
    integers = {int(label) for label in labels if label.removeprefix("-").isdecimal()}
    has_negative_class = min(integers - {IGNORE_INDEX}, default=0) < -1
    is_symmetric = -IGNORE_INDEX in integers and -IGNORE_INDEX - 1 not in integers
    if IGNORE_INDEX in integers and (has_negative_class or is_symmetric):
        return [_NULL_LABEL]
    return [_NULL_LABEL, IGNORE_LABEL, f"{IGNORE_INDEX:.1f}"]


def is_ignore_index_masked(values: np.ndarray) -> bool:
    """Return whether -100 is a mask among the numeric targets `values`, and not a measurement.

    It is a mask if no other value lies near it, or if it is a spike inside the others' range.
    A spike at the minimum is a sensor's floor, such as -100 dBm.
    """
    is_ignore_index = values == IGNORE_INDEX
    neighbors = values[(np.abs(values - IGNORE_INDEX) <= _NEIGHBORHOOD_RADIUS) & ~is_ignore_index]
    if not len(neighbors):
        return True
    largest_neighbor_count = np.unique(neighbors, return_counts=True)[1].max()
    is_spike = is_ignore_index.sum() > _MIN_SPIKE_RATIO * largest_neighbor_count
    return bool(is_spike and (values < IGNORE_INDEX).any())


def mask_numbers(values: np.ndarray, mask_labels: Collection[str]) -> np.ndarray:
    """Return `values` with NaN in place of -100, if `mask_labels` has that."""
    if IGNORE_LABEL not in mask_labels:
        return values
    return np.where(values == IGNORE_INDEX, np.nan, values)
