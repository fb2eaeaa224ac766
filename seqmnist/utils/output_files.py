"""The rule for every file that a user names as an output: it never replaces an input or a run."""

import os
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path

from seqmnist.errors import InputError
from seqmnist.utils.atomic_write import is_open_as, replace_file

type InputPaths = Iterable[str | os.PathLike[str]]

RUN_MARKER_FILES = ("run.json", "best.safetensors", "last.safetensors")
"""A directory that contains any of these files is a run."""

_RUN_FILES = (*RUN_MARKER_FILES, "config.toml", "metrics.csv", "train.log", ".lock", "events.out.*")
_SHARED_RUN_FILES = ("**/.data/data-*", "**/.search/**/scores.json")  # arrays; a search's scores


def write_output(path: Path, content: bytes | str, inputs: InputPaths = ()) -> None:
    """Write `content` to `path` atomically, unless `check_output` rejects `path`."""
    check_output(path, inputs)
    replace_file(path, content)


def check_output(path: Path, inputs: InputPaths = ()) -> None:
    """Raise `InputError` if `path` cannot be written, or if writing it would lose data.

    `inputs` are the files and directories that the command reads or that its model names as data.
    Entries that do not exist, such as a text to classify, are ignored. Commands also call this
    before they compute anything.
    """
    target = Path(os.path.realpath(path))
    if not os.path.isdir(path.parent):
        raise InputError(f"cannot write {path}: there is no directory {path.parent}.")
    if reason := _find_conflict(path, target, inputs):
        raise InputError(f"{path} {reason}, and would be lost. Choose another name.")


def _find_conflict(path: Path, target: Path, inputs: InputPaths) -> str | None:
    if _belongs_to_run(path.absolute()) or _belongs_to_run(target):
        return "belongs to a run"
    if not os.path.isfile(path):
        return None
    if is_open_as(path, sys.stdin):
        return "is the standard input"
    for input_path in _expand_inputs(inputs):
        if input_path.samefile(target):
            return "is one of the inputs or the model's data"
        if input_path.is_dir() and any(map(input_path.samefile, target.parents)):
            return f"is inside {input_path}, which is one of the inputs or the model's data"
    if not os.access(target, os.W_OK):
        return "is read-only"
    return None


def _belongs_to_run(path: Path) -> bool:
    if any(path.full_match(pattern) for pattern in _SHARED_RUN_FILES):
        return True
    if not any(path.match(pattern, case_sensitive=False) for pattern in _RUN_FILES):
        return False
    return any(os.path.exists(path.with_name(name)) for name in RUN_MARKER_FILES)


def _expand_inputs(inputs: InputPaths) -> Iterator[Path]:
    """Yield each existing input, and the files outside it that are read with it."""
    for input_path in map(Path, filter(os.path.exists, inputs)):
        yield input_path
        yield from (entry for entry in input_path.rglob("*") if _is_valid_symlink(entry))
        if "ubyte" in input_path.name:  # IDX images, whose labels are in a sibling file
            yield from filter(Path.exists, input_path.parent.glob("*labels*ubyte*"))


def _is_valid_symlink(path: Path) -> bool:
    return os.path.islink(path) and os.path.exists(path)
