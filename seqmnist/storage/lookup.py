"""Resolution of the paths that users give to runs and checkpoints."""

import os
from collections.abc import Iterator
from datetime import datetime
from pathlib import Path

from seqmnist.errors import InputError
from seqmnist.storage.checkpoint import SUFFIX
from seqmnist.storage.run import Run

DEFAULT_RUNS_DIRECTORY = Path("runs")


def is_model_path(path: str) -> bool:
    """Return whether a command-line argument names a run or a checkpoint file."""
    if os.path.isdir(path):
        return Run(Path(path)).exists()
    return path.endswith(SUFFIX) and os.path.isfile(path)


def find_runs(path: Path) -> Iterator[Run]:
    """Yield the run at `path`, or every run below it in name order. Skip hidden directories."""
    if not path.is_dir():
        raise InputError(f"{path} is not a directory of runs. Create one with: seqmnist train")
    visited_paths = set()
    for directory, subdirectories, _ in os.walk(path, followlinks=True):
        real_path = os.path.realpath(directory)
        run = Run(Path(directory))
        subdirectories[:] = sorted(name for name in subdirectories if not name.startswith("."))
        if real_path in visited_paths:
            subdirectories.clear()
        elif run.exists():
            subdirectories.clear()
            yield run
        visited_paths.add(real_path)


def find_checkpoint(path: str | os.PathLike[str] | None) -> Path:
    """Return `path` if it is a file, or else the best checkpoint of the newest usable run in it."""
    location = Path(path) if path else DEFAULT_RUNS_DIRECTORY
    if location.is_file():
        return location
    if not location.exists():
        hint = "" if path else " Create a run with: seqmnist train"
        raise InputError(f"{location} does not exist.{hint}")
    if Run(location).best_path.exists():
        return Run(location).best_path
    runs = sorted(find_runs(location), key=_get_creation_time, reverse=True)
    for run in runs:
        if not _get_exclusion_reason(run):
            return run.best_path if run.best_path.exists() else run.last_path
    if runs:
        reason = _get_exclusion_reason(runs[0])
        raise InputError(f"{location} contains no trained model: {runs[0].path} {reason}")
    raise InputError(f"{location} contains no checkpoint. Create one with: seqmnist train")


def _get_exclusion_reason(run: Run) -> str | None:
    """Return why `run` cannot be selected as the newest run, or None if it can."""
    try:
        info = run.read_info()
    except InputError:  # a checkpoint works without run.json
        info = {}
    if info.get("status") == "failed":
        return f"failed: {info.get('error', 'see its run.json.')}"
    if not run.best_path.exists() and not (run.last_path.exists() and info.get("steps")):
        return "has not reached its first validation."
    return None


def _get_creation_time(run: Run) -> float:
    try:
        return datetime.fromisoformat(run.read_info()["created"]).timestamp()
    except ValueError, KeyError, TypeError:
        return run.path.stat().st_mtime
