"""The version number of the storage format."""

from pathlib import Path

from seqmnist.errors import InputError

FORMAT_VERSION = 3
"""The version of run directories and checkpoints. docs/runs.md describes it."""


def check_format_version(path: Path, version: int) -> None:
    """Raise `InputError` unless this release can read `version`, which `path` declares."""
    if version < 1:
        raise InputError(
            f"{path} is damaged: expected a format from 1 to {FORMAT_VERSION}, got {version}."
        )
    if version > FORMAT_VERSION:
        raise InputError(
            f"{path} is in format {version}, and this seqmnist reads up to format "
            f"{FORMAT_VERSION}. Upgrade seqmnist."
        )
