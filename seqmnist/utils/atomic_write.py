"""Atomic file replacement: a crash leaves either the old content or the new content."""

import contextlib
import os
import shutil
import sys
import time
from pathlib import Path
from typing import IO, Any

from seqmnist.errors import SeqmnistError

_RETRY_DELAYS = (0.01, 0.05, 0.2, 0.5, 1.0, 2.0)  # seconds


def replace_file(path: Path, content: bytes | str, shared: bool = False) -> None:
    """Write `content` to a temporary file, fsync it, and rename it to `path`.

    A symlink is followed, and an existing file keeps its mode. With `shared`, several processes may
    write `path` concurrently, as in a cache, and missing parent directories are created.
    """
    if isinstance(content, str):
        content = content.encode(errors="backslashreplace")
    try:
        if shared:
            path.parent.mkdir(parents=True, exist_ok=True)
        if _is_stream(path):
            with path.open("ab") as stream:
                stream.write(content)
            return
        target = Path(os.path.realpath(path))
        suffix = f".{os.getpid()}.partial" if shared else ".partial"
        _write_and_rename(target.with_name(f".{target.name}{suffix}"), target, content)
    except OSError as error:
        raise SeqmnistError(f"cannot write {path}: {error.strerror}.") from error


def is_open_as(path: Path, stream: IO[Any]) -> bool:
    """Return whether `stream`, such as `sys.stdin`, is redirected to the file at `path`."""
    try:
        return os.path.samestat(path.stat(), os.fstat(stream.fileno()))
    except AttributeError, OSError, ValueError:  # the stream is None, closed or in memory
        return False


def _is_stream(path: Path) -> bool:
    """Return whether `path` is a pipe, a device, or the file that /dev/stdout is redirected to."""
    return (path.exists() and not path.is_file()) or is_open_as(path, sys.stdout)


def _write_and_rename(temporary_path: Path, target: Path, content: bytes) -> None:
    try:
        temporary_path.unlink(missing_ok=True)  # left by a crash, possibly read-only
        with temporary_path.open("wb") as file:
            with contextlib.suppress(OSError):  # a new file, or a file system without modes
                shutil.copymode(target, temporary_path)
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        _rename_with_retries(temporary_path, target)
    except OSError:
        with contextlib.suppress(OSError):
            temporary_path.unlink()
        raise


def _rename_with_retries(source: Path, target: Path) -> None:
    """Retry because Windows cannot replace a file that another process has open."""
    for delay in _RETRY_DELAYS:
        try:
            os.replace(source, target)
            return
        except PermissionError:
            time.sleep(delay)
    os.replace(source, target)
