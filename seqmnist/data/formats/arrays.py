"""Reading arrays from IDX, .npy and .npz files."""

import functools
import io
import math
import zipfile
from collections.abc import Callable
from pathlib import Path
from typing import IO

import numpy as np

from seqmnist.data.formats import file_io
from seqmnist.data.formats.directories import get_split_name
from seqmnist.data.formats.file_io import format_name_list, get_suffix
from seqmnist.data.formats.number_parsing import normalize_label
from seqmnist.errors import InputError

ARRAY_SUFFIXES = (".npz", ".npy")
_IDX_TYPES = {0x08: ">u1", 0x09: ">i1", 0x0B: ">i2", 0x0C: ">i4", 0x0D: ">f4", 0x0E: ">f8"}
_ALIASES_BY_ROLE = {
    "x": ("x", "images", "image", "data", "features", "inputs", "frames", "sequences"),
    "y": ("y", "labels", "label", "targets", "target"),
    "lengths": ("lengths", "length", "len", "lens"),
    "groups": ("groups", "group", "subjects", "subject"),
}
Arrays = dict[str, np.ndarray]


def read_idx(path: Path) -> np.ndarray:
    content = file_io.read_bytes(path)
    rank = content[3] if len(content) > 4 else 0
    start = 4 + 4 * rank
    if (
        not 1 <= rank <= 4
        or len(content) < start
        or any(content[:2])
        or content[2] not in _IDX_TYPES
    ):
        raise InputError(f"{path} is not an IDX file: its header is invalid.")
    dtype = np.dtype(_IDX_TYPES[content[2]])
    shape = np.frombuffer(content, ">u4", rank, 4).tolist()
    size = math.prod(shape) * dtype.itemsize
    if not size or size != len(content) - start:
        raise InputError(
            f"{path}: the header promises {' x '.join(f'{n:,}' for n in shape)} values, but "
            f"{len(content) - start:,} bytes follow. The file is damaged or cut short."
        )
    return np.frombuffer(content, dtype, offset=start).reshape(shape)


def open_npz(path: Path) -> dict[str, Callable[[], Arrays]]:
    """Return a loader per split, of the arrays x and, where present, y, lengths and groups."""
    if get_suffix(path) == ".npy":
        return {"all": functools.partial(_read_npy, path)}
    return {
        split: functools.partial(_read_members, path, group)
        for split, group in _assign_roles(path)[0].items()
    }


def describe_unread_arrays(path: Path) -> list[str]:
    """Return a warning that names the arrays without a role, if there are any."""
    unused_names = _assign_roles(path)[1] if get_suffix(path) == ".npz" else []
    name_list = format_name_list(name.removesuffix(".npy") for name in unused_names)
    return [f"not read: array {name_list}"] if unused_names else []


def _assign_roles(path: Path) -> tuple[dict[str, dict[str, str]], list[str]]:
    """Return {split: {role: member name}} for the archive `path`, and the unused member names."""
    with file_io.wrap_errors(path, "an .npz file"), zipfile.ZipFile(path) as archive:
        file_io.check_size(path, sum(member.file_size for member in archive.infolist()))
        names = archive.namelist()
    groups: dict[str, dict[str, str]] = {}
    for name in names:
        words = name.lower().removesuffix(".npy").replace("-", "_").split("_")
        if words[0] == "arr" and len(names) <= 2:  # np.savez(path, x, y)
            words = ["x" if words[-1] == "0" else "y"]
        roles = [role for role, aliases in _ALIASES_BY_ROLE.items() if set(words) & set(aliases)]
        if roles:
            group = groups.setdefault(get_split_name(name) or "all", {})
            # Of label and label_names, the shorter name is used.
            group[roles[-1]] = min(group.get(roles[-1], name), name, key=len)
    if not groups or not all("x" in group for group in groups.values()):
        raise InputError(
            f"{path} holds {', '.join(name.removesuffix('.npy') for name in names) or 'nothing'}. "
            "Name its arrays x and y, or x_train, y_train, x_test and y_test."
        )
    used = {name for group in groups.values() for name in group.values()}
    return groups, [name for name in names if name not in used]


def _read_npy(path: Path) -> Arrays:
    with file_io.wrap_errors(path, "an .npy file"):
        return _validate_arrays(path, {"x": _read_array(io.BytesIO(file_io.read_bytes(path)))})


def _read_members(path: Path, names: dict[str, str]) -> Arrays:
    arrays = {}
    with file_io.wrap_errors(path, "an .npz file"), zipfile.ZipFile(path) as archive:
        for role, name in names.items():
            with archive.open(name) as member:
                arrays[role] = _read_array(member)
    return _validate_arrays(path, arrays)


def _read_array(file: IO[bytes]) -> np.ndarray:
    array = np.lib.format.read_array(file, allow_pickle=False)
    if file.read():  # reading to the end verifies an archive's checksum
        raise ValueError("more bytes follow the array")
    return array


def _validate_arrays(path: Path, arrays: Arrays) -> Arrays:
    if any(array.ndim == 0 for array in arrays.values()):
        raise InputError(f"{path}: each array needs an entry for each example.")
    if arrays["x"].dtype.kind not in "buif" or not arrays["x"].size:
        raise InputError(f"{path}: x must be numbers, with a row for each example.")
    return arrays


def parse_array_labels(values: np.ndarray, count: int, source: object) -> list[str]:
    """Return `count` labels from `values`: class numbers, names or one-hot rows."""
    if values.ndim == 2 and values.shape[1] > 1:
        if not (np.isin(values, (0, 1)).all() and (values.sum(axis=1) == 1).all()):
            raise InputError(f"{source}: labels of shape {values.shape} are not one-hot rows.")
        values = values.argmax(axis=1)
    if values.size != count:
        raise InputError(f"{source}: {values.size:,} labels for {count:,} examples.")
    if values.dtype.kind == "f" and not np.isfinite(values).all():
        raise InputError(f"{source}: label {np.argmin(np.isfinite(values)) + 1} is missing.")
    uniques, codes = np.unique(values.ravel(), return_inverse=True)
    if values.dtype.kind == "f" and np.count_nonzero(uniques % 1) > 20:
        raise InputError(
            f"{source}: its labels are measurements, such as {uniques[-1]:g}, and not classes. "
            "Only --task frames and --task forecast learn numbers."
        )
    return np.array([normalize_label(value) for value in uniques.tolist()], object)[codes].tolist()
