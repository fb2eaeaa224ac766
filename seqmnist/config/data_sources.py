"""The syntax of a data source, the value of --data, --val-data and --test-data."""

import os
from pathlib import Path

from seqmnist.config.options import OPTIONS, Settings
from seqmnist.config.synthetic_problems import get_problem_task
from seqmnist.config.types import DATA_SOURCE
from seqmnist.errors import InputError

DATA_SOURCE_OPTIONS = tuple(name for name in OPTIONS if OPTIONS[name].value_type is DATA_SOURCE)
PATH_OPTIONS = (*DATA_SOURCE_OPTIONS, "init_from")
"""The options whose value may be a file system path."""


def add_implied_task(settings: Settings) -> Settings:
    """Return `settings`, with the task of their data if that is a synthetic problem."""
    implied_task = get_problem_task(settings.get("data", ""))
    if not implied_task:
        return settings
    task = settings.get("task", implied_task)
    if task != implied_task:
        raise InputError(
            f"{settings['data']} is for --task {implied_task}, not {task}. Omit --task."
        )
    return settings | {"task": implied_task}


def make_source_absolute(source: str, base_directory: Path = Path()) -> str:
    """Resolve a path or file:// URL against `base_directory`. Dataset names are unchanged."""
    if source in ("", "mnist") or source.startswith("tfds:") or get_problem_task(source):
        return source
    if source.startswith("file://"):
        from urllib.parse import unquote_to_bytes

        source = os.fsdecode(unquote_to_bytes(source.removeprefix("file://")))
    return os.path.abspath(base_directory / os.path.expanduser(source))


def make_paths_absolute(settings: Settings, base_directory: Path = Path()) -> Settings:
    """Return `settings` with `make_source_absolute` applied to each of `PATH_OPTIONS`."""
    return {
        name: make_source_absolute(value, base_directory) if name in PATH_OPTIONS else value
        for name, value in settings.items()
    }
