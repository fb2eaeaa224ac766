"""Inferring whether numeric targets are class numbers or continuous values."""

import numpy as np

from seqmnist.data.masking import IGNORE_INDEX, is_ignore_index_masked
from seqmnist.errors import InputError

_MAX_UNNAMED_CLASSES = 20
_MAX_NAMED_CLASSES = 100


def is_regression_target(values: np.ndarray, is_named_class: bool, location: str) -> bool:
    """Return whether `values`, one per frame or sequence, are continuous. Raise if ambiguous.

    `is_named_class` is whether the column's name or type suggests classes.
    """
    if is_ignore_index_masked(values):
        values = values[values != IGNORE_INDEX]
    values = values[~np.isnan(values)]
    if not len(values):
        return False
    distinct = np.unique(values)
    count = len(distinct)
    values_repeat = count <= max(3, len(values) // 2)
    if (distinct % 1).any():
        if count > _MAX_UNNAMED_CLASSES or not values_repeat:
            return True
    else:
        is_dense = distinct[0] in (0, 1) and np.ptp(distinct) < 1.1 * count
        if count <= _MAX_UNNAMED_CLASSES and (values_repeat or is_dense):
            return False
        if (is_dense and is_named_class) == (count <= _MAX_NAMED_CLASSES):
            return count > _MAX_NAMED_CLASSES
    raise InputError(
        f"{location} has {count:,} values from {distinct[0]:g} to {distinct[-1]:g}, which could be "
        "classes or continuous values. Give --target classes or --target numbers."
    )
