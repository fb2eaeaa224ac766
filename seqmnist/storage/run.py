"""A run directory: its files, its status and its lock."""

import contextlib
import csv
import itertools
import json
import os
import shutil
import uuid
from collections.abc import Iterator
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path
from typing import TYPE_CHECKING, Any

from seqmnist.config import Config
from seqmnist.config.toml_files import format_settings_toml, read_settings
from seqmnist.errors import InputError, SeqmnistError
from seqmnist.storage import integrity
from seqmnist.storage.checkpoint import Checkpoint
from seqmnist.storage.format_2 import add_former_cell_defaults
from seqmnist.storage.version import FORMAT_VERSION, check_format_version
from seqmnist.utils.atomic_write import replace_file
from seqmnist.utils.output_files import RUN_MARKER_FILES

if TYPE_CHECKING:
    import filelock

MetricsRow = dict[str, float]
"""A row of metrics.csv. docs/runs.md lists its columns."""

_REQUIRED_INFO_FIELDS = frozenset({"status", "fingerprints", "parameters"})
_FIRST_FORMAT_WITH_CHECKSUMS = 3
_MAX_NAME_BYTES = 200


@dataclass(frozen=True)
class Run:
    path: Path

    @property
    def best_path(self) -> Path:
        return self.path / "best.safetensors"

    @property
    def last_path(self) -> Path:
        return self.path / "last.safetensors"

    @staticmethod
    def create(
        runs_dir: Path,
        name: str | None,
        config: Config,
        info: dict[str, Any],
        best: Checkpoint | None = None,
    ) -> Run:
        """Create a run in `runs_dir` atomically. An existing directory is never replaced.

        `info` has the fields of run.json. `best` is the checkpoint of a run that needs no training.
        """
        check_run_name(runs_dir, name)
        staging_run = Run(_make_staging_path(runs_dir))
        try:
            staging_run.path.mkdir(parents=True)
            staging_run.write_info({"created": datetime.now().astimezone().isoformat(), **info})
            staging_run.write_config(config)
            if best:
                best.save(staging_run.best_path)
                replace_file(staging_run.path / "metrics.csv", "")
            for candidate in [name] if name else _generate_run_names(config):
                if _rename_if_absent(staging_run.path, runs_dir / candidate):
                    return Run(runs_dir / candidate)
            raise _make_name_conflict_error(runs_dir / str(name))
        except OSError as error:
            raise SeqmnistError(
                f"cannot create a run in {runs_dir}: {error.strerror}. Choose another --runs-dir."
            ) from error
        finally:
            shutil.rmtree(staging_run.path, ignore_errors=True)

    def exists(self) -> bool:
        """Return whether the directory is a run, possibly a damaged one."""
        return any(os.path.exists(self.path / name) for name in RUN_MARKER_FILES)

    def read_config(self) -> Config:
        """Read config.toml. Raise `InputError` if it was edited or truncated."""
        path = self.path / "config.toml"
        settings = read_settings(path)
        info = self.read_info()
        if info["format"] >= _FIRST_FORMAT_WITH_CHECKSUMS:
            integrity.verify_config_checksum(path, str(info.get("created")))
            return Config(**settings)
        if info["format"] == 1:
            from seqmnist.storage.format_1 import upgrade_settings

            settings = upgrade_settings(settings)
        config = Config(**add_former_cell_defaults(settings))
        checkpoint_path = self.best_path if self.best_path.exists() else self.last_path
        integrity.verify_against_checkpoint(checkpoint_path, config, info)
        return config

    def write_config(self, config: Config) -> None:
        created = str(self._read_unverified_info().get("created"))
        config_toml = integrity.add_config_checksum(
            format_settings_toml(config.to_settings()), created
        )
        replace_file(self.path / "config.toml", config_toml)

    def read_info(self) -> dict[str, Any]:
        """Read run.json, whose fields docs/runs.md lists. Raise `InputError` if it was edited."""
        path = self.path / "run.json"
        info = self._read_unverified_info()
        if missing_fields := _REQUIRED_INFO_FIELDS - info.keys():
            raise InputError(f"{path} is damaged (missing: {', '.join(sorted(missing_fields))}).")
        checksum = info.pop("sha256", None)
        if checksum or info["format"] >= _FIRST_FORMAT_WITH_CHECKSUMS:
            integrity.verify_info_checksum(path, info, checksum)
        if info["format"] == 1:
            from seqmnist.storage.format_1 import upgrade_info

            return upgrade_info(info)
        return info

    def _read_unverified_info(self) -> dict[str, Any]:
        path = self.path / "run.json"
        try:
            info: dict[str, Any] = json.loads(path.read_bytes())
            info["format"] = int(info["format"])
        except OSError as error:
            raise InputError(f"{path}: {error.strerror}.") from error
        except (ValueError, KeyError, TypeError) as error:
            raise InputError(f"{path} is damaged ({error}).") from error
        check_format_version(path, info["format"])
        return info

    def write_info(self, info: dict[str, Any]) -> None:
        """Write run.json in the current format. For an older run, call `write_config` first."""
        fields = {name: value for name, value in info.items() if name != "format"}
        fields = integrity.add_info_checksum({"format": FORMAT_VERSION, **fields})
        replace_file(self.path / "run.json", json.dumps(fields, indent=1) + "\n")

    def get_status(self, info: dict[str, Any]) -> str:
        """Return `info["status"]`, or "killed" if that is "running" and the lock is not held."""
        if info["status"] != "running":
            return str(info["status"])
        try:
            with self._create_lock().acquire(timeout=0):
                current_status = self.read_info()[
                    "status"
                ]  # it may have ended since `info` was read
                return "killed" if current_status == "running" else str(current_status)
        except OSError:  # the lock is held, or the directory is read-only
            return "running"

    @contextlib.contextmanager
    def acquire_lock(self) -> Iterator[None]:
        """Hold the run's exclusive write lock. Raise `InputError` if another process holds it."""
        try:
            lock = self._create_lock().acquire(timeout=1)  # a status query holds it briefly
        except TimeoutError:
            raise InputError(f"{self.path} is being trained by another process.") from None
        except OSError as error:
            raise SeqmnistError(f"cannot write to {self.path}: {error.strerror}.") from error
        with lock:
            yield

    def _create_lock(self) -> filelock.BaseFileLock:
        import filelock  # slow to import, and inference takes no lock

        return filelock.FileLock(self.path / ".lock")

    def read_files(self) -> dict[str, bytes]:
        """Return {file name: content} of the run, to send to another machine."""
        paths = self.path.glob("[!.]*") if self.exists() else ()
        return {path.name: path.read_bytes() for path in paths if path.is_file()}

    def write_files(self, files: dict[str, bytes]) -> None:
        """Write `files`, with run.json last so that an incomplete run is never marked done."""
        directory = self.path if self.path.exists() else _make_staging_path(self.path.parent)
        directory.mkdir(parents=True, exist_ok=True)
        for name in sorted(files, key=lambda name: name == "run.json"):
            replace_file(directory / Path(name).name, files[name])
        directory.rename(self.path)

    def read_metrics(self) -> list[MetricsRow]:
        """Read the rows of metrics.csv, omitting empty fields and a partly written last line."""
        path = self.path / "metrics.csv"
        try:
            complete_lines = path.read_text("utf-8").split("\n")[:-1]
            return [
                {column: float(value) for column, value in row.items() if value != ""}
                for row in csv.DictReader(complete_lines)
            ]
        except FileNotFoundError:
            return []
        except (OSError, ValueError, TypeError, csv.Error) as error:
            raise InputError(f"{path} is damaged ({error}).") from error


def check_directory_name(name: str) -> str:
    """Return `name`. Raise `InputError` unless it is one visible path component."""
    is_too_long = len(os.fsencode(name)) > _MAX_NAME_BYTES
    if not name.strip() or name.startswith(".") or Path(name).name != name or is_too_long:
        raise InputError(f"--name must be a plain directory name, not {name!r}. See --runs-dir.")
    return name


def check_run_name(runs_dir: Path, name: str | None) -> None:
    """Raise `InputError` if `name` is invalid or already exists in `runs_dir`."""
    if name is not None and os.path.lexists(runs_dir / check_directory_name(name)):
        raise _make_name_conflict_error(runs_dir / name)


def _make_name_conflict_error(path: Path) -> InputError:
    return InputError(f"{path} exists. Choose another --name, or continue it with --resume.")


def _make_staging_path(runs_dir: Path) -> Path:
    return runs_dir / f".new-{uuid.uuid4().hex}"


def _generate_run_names(config: Config) -> Iterator[str]:
    """Yield TIME-DATA-LAYERSxWIDTH, and then the same with the suffixes -2, -3 and so on."""
    data_name = Path(config.data.removeprefix("tfds:")).name.split(".")[0][:24]
    data_name = "".join(character if character.isalnum() else "_" for character in data_name)
    widths = "_".join(map(str, config.hidden))
    stem = f"{datetime.now():%Y%m%d-%H%M%S}-{data_name}-{config.layers}x{widths}"
    yield stem
    yield from (f"{stem}-{suffix}" for suffix in itertools.count(2))


def _rename_if_absent(source: Path, target: Path) -> bool:
    """Rename `source` to `target` and return True, or return False if `target` exists."""
    if os.path.lexists(target):
        return False
    try:
        source.rename(target)  # fails if another process has just created `target`
    except OSError:
        if not os.path.lexists(target):
            raise
        return False
    return True
