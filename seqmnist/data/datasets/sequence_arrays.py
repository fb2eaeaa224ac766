"""Sequences from arrays."""

import dataclasses

import numpy as np

from seqmnist.data.formats.arrays import Arrays, parse_array_labels
from seqmnist.data.formats.ts_format import strip_padding
from seqmnist.data.masking import IGNORE_INDEX, MISSING_LABEL
from seqmnist.data.records import FileSpec, Records
from seqmnist.data.schema.column_profile import MIN_SERIES_LENGTH
from seqmnist.data.schema.context import ReadContext
from seqmnist.data.schema.series import is_time_along_rows
from seqmnist.data.schema.targets import is_regression_target
from seqmnist.errors import InputError


def read_sequence_arrays(file: FileSpec, arrays: Arrays, context: ReadContext) -> Records:
    """Read x as [N, T, I], perhaps padded; as [frames, I], split by the lengths; or as [N, T]."""
    source = str(file.source)
    arrays = {role: array for role, array in arrays.items() if context.is_labeled or role != "y"}
    x = arrays["x"]
    has_series_rows = file.resolve("has_series_rows", _has_series_rows, arrays, context)
    x = x[..., None] if has_series_rows or x.ndim == 1 else x
    with np.errstate(over="ignore"):
        x = x.astype(np.result_type(x, np.float32) if context.config.task == "frames" else "f4")
        items = _split_sequences(source, x, arrays.get("lengths"))
        for number, frames in enumerate(items, 1):
            if np.isinf(frames.astype(np.float32)).any():
                raise InputError(f"{source}, sequence {number}: a number is infinite.")
    groups = arrays.get("groups")
    records = Records(
        source,
        items,
        warnings=("each row of x was read as a whole series (see --rows)",) * has_series_rows,
        per_sequence=context.config.per_sequence,
        groups=None if groups is None else parse_array_labels(groups, len(items), source),
    )
    return _add_targets(records, x.shape, arrays["y"], context) if "y" in arrays else records


def _add_targets(
    records: Records, x_shape: tuple[int, ...], y: np.ndarray, context: ReadContext
) -> Records:
    """Return `records` with the targets `y`: one for each frame if its shape fits `x_shape`."""
    source = records.source
    lengths = np.array(list(map(len, records.items)))
    is_padded = len(x_shape) == 3
    has_frame_axis = y.shape[: 1 + is_padded] == x_shape[:-1] and not (
        is_padded and x_shape[1] == 1
    )
    per_sequence = records.per_sequence or not has_frame_axis
    if per_sequence and len(y) != len(records):
        raise InputError(
            f"{source}: y has shape {y.shape}. Expected a label for each of {len(records):,} "
            f"sequences{'' if records.per_sequence else ', or for each frame'}."
        )
    if is_padded and not per_sequence:
        y = y[np.arange(x_shape[1]) < lengths[:, None]]
    y = y.reshape(len(y), -1)
    target_names: tuple[str, ...] = ()
    is_present = ~_find_missing_rows(y) | per_sequence
    if _has_regression_targets(source, y[is_present], per_sequence, context):
        if y.dtype.kind not in "buif" or np.isinf(y).any() or (per_sequence and np.isnan(y).any()):
            raise InputError(f"{source}: some targets in y are missing, or are not numbers.")
        targets: np.ndarray = y.astype(np.float32)
        width = y.shape[1]
        target_names = tuple(f"y{index + 1}" for index in range(width)) if width > 1 else ("y",)
    else:
        targets = np.full(len(y), MISSING_LABEL, object)
        targets[is_present] = parse_array_labels(y[is_present], is_present.sum(), source)
    labels = list(targets) if per_sequence else np.split(targets, np.cumsum(lengths)[:-1])
    return dataclasses.replace(
        records,
        labels=labels if per_sequence or target_names else list(map(list, labels)),
        target_names=target_names,
        per_sequence=per_sequence,
    )


def _find_missing_rows(y: np.ndarray) -> np.ndarray:
    """Return bool [N]: the rows of `y` [N, K] that are NaN, or -100 in place of a one-hot row."""
    if y.dtype.kind not in "if":
        return np.zeros(len(y), bool)
    return np.all(np.isnan(y) | ((y == IGNORE_INDEX) & (y.shape[1] > 1)), axis=1)


def _has_series_rows(arrays: Arrays, context: ReadContext) -> bool:
    """Return whether x is [N, T], with a univariate series in each row."""
    x = arrays["x"]
    if x.ndim != 2 or "lengths" in arrays:
        return False
    if context.preprocessor:
        return context.preprocessor.feature_count == 1 < x.shape[1]
    if context.config.rows != "auto":
        return context.config.rows == "series"
    return len(arrays.get("y", ())) == len(x) and (
        context.config.per_sequence
        or (x.shape[1] >= MIN_SERIES_LENGTH and bool(is_time_along_rows(x)))
    )


def _split_sequences(source: str, x: np.ndarray, lengths: np.ndarray | None) -> list[np.ndarray]:
    if lengths is None and x.ndim == 3:
        return [
            strip_padding(x[index], f"{source}, sequence {index + 1}") for index in range(len(x))
        ]
    lengths = np.array([len(x)]) if lengths is None else lengths.ravel()
    is_valid = lengths.dtype.kind in "iuf" and lengths.size and (lengths % 1 == 0).all()
    if is_valid and x.ndim == 3:
        is_valid = len(lengths) == len(x) and lengths.max() <= x.shape[1]
    elif is_valid:
        is_valid = x.ndim == 2 and lengths.sum() == len(x)
    if not is_valid or lengths.min() < 1:
        raise InputError(
            f"{source}: x has shape {x.shape}, which does not fit the lengths. Give x as "
            "[sequences, steps, features] with a length for each, from 1 to steps."
        )
    lengths = lengths.astype(np.int64)
    if x.ndim == 3:
        return [padded[:length] for padded, length in zip(x, lengths, strict=True)]
    return np.split(x, np.cumsum(lengths)[:-1])


def _check_not_label_sequences(source: str, y: np.ndarray) -> None:
    """Raise InputError if `y` [N, K] holds class ids, padded with a negative value or NaN."""
    ids = np.unique(y[y >= 0])
    padding_values = np.unique(y[y < 0])
    are_dense_ids = len(ids) and not (ids % 1).any() and ids[0] <= 1 and ids[-1] < 4 * len(ids)
    if are_dense_ids and len(padding_values) <= 1:
        raise InputError(
            f"{source}: y has {y.shape[1]} integers per sequence, so targets and frames differ in "
            "length. Unaligned label sequences, as for CTC, are not supported: give one label per "
            "frame. If the integers are continuous targets, give --target numbers."
        )


def _has_regression_targets(
    source: str, y: np.ndarray, per_sequence: bool, context: ReadContext
) -> bool:
    """Return whether `y` [targets, K] holds regression targets and not classes."""
    if context.target_type != "auto" or y.dtype.kind not in "uif":
        return context.target_type == "numbers"
    if y.shape[1] > 1:  # one-hot rows are classes
        is_one_hot = np.isin(y, (0, 1)).all()
        if not is_one_hot and per_sequence:
            _check_not_label_sequences(source, y)
        return not is_one_hot
    if not np.isfinite(y).all():
        raise InputError(f"{source}: label {np.argmin(np.isfinite(y)) + 1} is missing.")
    return is_regression_target(y[:, 0].astype(float), y.dtype.kind != "f", f"{source}: y")
