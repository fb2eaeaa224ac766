"""The options that hold paths. Checkpoints omit their directories; config.toml keeps them."""

import os
from pathlib import Path

from seqmnist.config import Config, Settings
from seqmnist.config.data_sources import PATH_OPTIONS
from seqmnist.config.toml_files import read_settings
from seqmnist.errors import InputError

_REDACTED_PREFIX = ".../"


def redact_paths(settings: Settings) -> Settings:
    """Return `settings` with each absolute path as `.../FILE_NAME`, or `.../` for a directory."""
    redacted = dict(settings)
    for name in PATH_OPTIONS:
        if os.path.isabs(settings.get(name, "")):
            redacted[name] = _redact_path(settings[name])
    if "cell_option" in settings:
        redacted["cell_option"] = tuple(map(_redact_cell_option, settings["cell_option"]))
    return redacted


def restore_paths(settings: Settings, checkpoint_path: Path) -> Settings:
    """Undo `redact_paths` from the config.toml of the checkpoint's run, if it is in one.

    The file is not verified here: the data's fingerprints are checked whenever it is read.
    """
    names = [name for name in PATH_OPTIONS if is_redacted(settings.get(name, ""))]
    if any(f"={_REDACTED_PREFIX}" in option for option in settings.get("cell_option", ())):
        names.append("cell_option")
    if not names:
        return settings
    run_settings = _read_run_settings(checkpoint_path)
    return settings | {name: run_settings[name] for name in names if run_settings.get(name)}


def is_redacted(path: str) -> bool:
    return path.startswith(_REDACTED_PREFIX)


def get_model_paths(checkpoint_path: Path, config: Config, output_path: Path) -> list[Path]:
    """Return a model's checkpoint and data, which `output_path` must not replace.

    Where only a file's name is known, it is assumed to be in the directory of `output_path`.
    """
    paths = [checkpoint_path]
    for name in PATH_OPTIONS:
        path = getattr(config, name)
        if file_name := path.removeprefix(_REDACTED_PREFIX):
            paths.append(output_path.parent / file_name if is_redacted(path) else Path(path))
    return paths


def _redact_path(path: str) -> str:
    return _REDACTED_PREFIX + (os.path.basename(path) if os.path.isfile(path) else "")


def _redact_cell_option(option: str) -> str:
    key, _, value = option.partition("=")
    is_path = os.path.isabs(value) and os.path.basename(value.rstrip("/\\"))
    return f"{key}={_redact_path(value)}" if is_path else option


def _read_run_settings(checkpoint_path: Path) -> Settings:
    for directory in (checkpoint_path.parent, checkpoint_path.resolve().parent):
        if (directory / "run.json").exists():
            try:
                return read_settings(directory / "config.toml")
            except InputError:  # a checkpoint works without its run
                continue
    return {}
