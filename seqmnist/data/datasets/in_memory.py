"""Arrays, lists and DataFrames as data.

They are written once as an ordinary file, which the readers then open. A run that was given
arrays therefore resumes and compares like any other.
"""

import hashlib
import io
import json
import os
import zipfile
from pathlib import Path
from typing import Any

import numpy as np

from seqmnist.data.formats.table_formats import convert_data_frame
from seqmnist.errors import InputError
from seqmnist.utils.atomic_write import replace_file


def is_in_memory(data: object) -> bool:
    return data is not None and not isinstance(data, str | os.PathLike)


def is_data_frame(data: object) -> bool:
    """Return whether `data` is a DataFrame, without importing pandas."""
    return hasattr(data, "columns") and hasattr(data, "iloc")


def save_in_memory_data(data: Any, directory: Path) -> Path:
    """Write `x` or `(x, y)` to a file that is named for its content."""
    is_pair = isinstance(data, tuple) and len(data) == 2 and not isinstance(data[0], str)
    x, y = data if is_pair else (data, None)
    if not hasattr(x, "__len__") or isinstance(x, dict) or not len(x):
        raise InputError("data must be a path, a DataFrame, or (x, y) with at least one example.")
    if y is not None and (not hasattr(y, "__len__") or len(y) != len(x)):
        count = f"{len(y):,}" if hasattr(y, "__len__") else "no"
        raise InputError(f"x has {len(x):,} examples, but y has {count} labels.")
    if hasattr(x, "to_frame") and x.dtype.kind in "iuf":  # a series, with its dates
        x = x.to_frame(x.name or "value")
    if is_data_frame(x):
        suffix, content = _serialize_parquet(x, y)
    else:
        suffix, content = _serialize_lines(list(x), y) if _is_text(x) else _serialize_npz(x, y)
    path = directory / f"data-{int(hashlib.sha256(content).hexdigest()[:16], 16)}{suffix}"
    if not path.exists():
        replace_file(path, content, shared=True)
    return path


def _serialize_parquet(frame: Any, y: Any) -> tuple[str, bytes]:
    from pyarrow import parquet

    if y is not None:
        values = np.asarray(y).reshape(len(frame), -1)
        names = y.columns if is_data_frame(y) else range(1, values.shape[1] + 1)
        targets = ["label"] if values.shape[1] == 1 else [f"target:{name}" for name in names]
        if conflicts := set(targets) & set(frame.columns):
            raise InputError(
                f"x has a column called {conflicts.pop()}. Drop it, or give x without y."
            )
        frame = frame.assign(**dict(zip(targets, values.T, strict=True)))
    content = io.BytesIO()
    parquet.write_table(convert_data_frame(frame), content, write_page_checksum=True)
    return ".parquet", content.getvalue()


def _is_text(x: Any) -> bool:
    """Return whether `x` holds strings, or lists of tokens."""
    first = next(iter(x))
    if not isinstance(first, str) and np.ndim(first) == 1 and len(first):
        first = next(iter(first))
    return isinstance(first, str)


def _serialize_lines(items: list[Any], y: Any) -> tuple[str, bytes]:
    if y is None:
        lines = (item if isinstance(item, str) else " ".join(item) for item in items)
        return ".txt", "".join(f"{line}\n" for line in lines).encode(errors="replace")
    rows: list[dict[str, Any]] = []
    for item, label in zip(items, y.iloc[:, 0] if is_data_frame(y) else y, strict=True):
        if np.ndim(label) and (len(label) > 1 or not isinstance(item, str)):
            words = item.split() if isinstance(item, str) else list(item)
            rows.append({"tokens": words, "tags": list(map(as_text, label))})
        else:
            text = " ".join(item) if np.ndim(item) else as_text(item)
            rows.append({"text": text, "label": as_text(np.ravel(label)[0])})
    return ".jsonl", "".join(json.dumps(row) + "\n" for row in rows).encode()


def as_text(value: object) -> str:
    """Return `value` as a string, or "" for None, NaN and pandas.NA."""
    is_missing = not isinstance(value, str) and str(value) in ("None", "nan", "<NA>")
    return "" if is_missing else str(value)


def _serialize_npz(x: Any, y: Any) -> tuple[str, bytes]:
    """Sequences of unequal length are concatenated, with `lengths`."""
    is_ragged = isinstance(x, list | tuple) or getattr(x, "dtype", None) == np.dtype(object)
    per_step = False
    try:
        if is_ragged and len({np.shape(item)[:1] for item in x}) > 1:
            arrays = {
                "x": _to_native_array(np.concatenate(list(x))),
                "lengths": np.array(list(map(len, x))),
            }
            per_step = y is not None and all(
                np.shape(label)[:1] == (len(item),) for item, label in zip(x, y, strict=True)
            )
            y = np.ma.concatenate(list(y)) if per_step else y
        else:
            arrays = {"x": _to_native_array(list(x) if is_ragged else x)}
        if y is not None:
            has_step_axis = per_step or np.ndim(y) > 1
            arrays["y"] = _to_native_array(_fill_missing_targets(y) if has_step_axis else y)
    except (ValueError, TypeError) as error:
        raise InputError(
            f"the examples must be arrays of numbers, of one width ({error})."
        ) from error
    content = io.BytesIO()
    with zipfile.ZipFile(content, "w") as archive:  # with no date, so that the bytes repeat
        for name, array in arrays.items():
            with archive.open(zipfile.ZipInfo(f"{name}.npy"), "w", force_zip64=True) as member:
                np.lib.format.write_array(member, array, allow_pickle=False)
    return ".npz", content.getvalue()


def _fill_missing_targets(y: Any) -> np.ndarray:
    """Replace None and masked entries by NaN among numbers, or by an empty label among strings."""
    masked_array = np.ma.asarray(y)
    if not masked_array.dtype.hasobject and not np.ma.is_masked(masked_array):
        return np.asarray(masked_array)
    array = np.array(masked_array.tolist(), object)  # masked entries become None
    texts = np.vectorize(as_text, otypes=[object])(array)
    if any(isinstance(value, str) for value in array.flat):
        return texts.astype(str)
    return np.where(texts == "", np.nan, array)


def _to_native_array(values: Any) -> np.ndarray:
    """Return `values` as an array whose dtype is not object."""
    array = np.asarray(values)
    if array.dtype.hasobject:
        array = np.array(array.tolist())
    if array.dtype.hasobject:
        raise TypeError("some values are missing or of another type")
    return array
