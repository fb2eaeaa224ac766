"""Detection of an edited, truncated or swapped config.toml or run.json.

The checksums cover no path of the run and no line endings, so a copied or moved run stays valid.
"""

import hashlib
import json
import os
from pathlib import Path
from typing import Any

from seqmnist.config import Config, parse_settings
from seqmnist.config.data_sources import PATH_OPTIONS
from seqmnist.errors import InputError
from seqmnist.storage.checkpoint import read_description
from seqmnist.storage.private_paths import is_redacted

_CHECKSUM_COMMENT = "# To change an option, edit a copy of this file. Checksum: "
_MACHINE_OPTIONS = ("engine", "device", "precision", "threads")  # --resume may change them


def add_info_checksum(info: dict[str, Any]) -> dict[str, Any]:
    """Return the fields of run.json with a `sha256` of the others."""
    parsed_info = json.loads(json.dumps(info))  # with the types that a reader will see
    return info | {"sha256": _compute_info_checksum(parsed_info)}


def verify_info_checksum(path: Path, info: dict[str, Any], checksum: str | None) -> None:
    """Raise `InputError` unless `info`, the other fields of run.json, matches `checksum`."""
    if checksum != _compute_info_checksum(info):
        raise _make_modified_error(path, "it does not match its checksum")


def add_config_checksum(config_toml: str, created: str) -> str:
    """Prepend a checksum comment. `created`, from run.json, ties the file to one run."""
    return f"{_CHECKSUM_COMMENT}{_compute_config_checksum(config_toml, created)}\n{config_toml}"


def verify_config_checksum(path: Path, created: str) -> None:
    """Raise `InputError` unless the config.toml at `path` is the one written for this run."""
    config_toml = path.read_text("utf-8-sig")
    if _compute_config_checksum(config_toml, created) not in config_toml:
        raise _make_modified_error(path, "it does not match its checksum")


def verify_against_checkpoint(checkpoint_path: Path, config: Config, info: dict[str, Any]) -> None:
    """Compare the files of a run in format 1 or 2, which have no checksums, with a checkpoint."""
    try:
        description = read_description(checkpoint_path)
        expected_settings = _get_comparable_settings(
            Config(**parse_settings(description["config"]))
        )
        expected_fingerprints = description["fingerprints"]
    except AttributeError, LookupError, RecursionError, TypeError, ValueError:
        return  # a damaged checkpoint is no evidence against the other files
    actual_settings = _get_comparable_settings(config)
    for name, expected in expected_settings.items():
        if (actual := actual_settings.get(name)) != expected:
            cause = f"{name} is {actual!r}, but {checkpoint_path.name} has {expected!r}"
            raise _make_modified_error(checkpoint_path.with_name("config.toml"), cause)
    if info["fingerprints"] != expected_fingerprints:
        cause = f"its fingerprints differ from those in {checkpoint_path.name}"
        raise _make_modified_error(checkpoint_path.with_name("run.json"), cause)


def _get_comparable_settings(config: Config) -> dict[str, Any]:
    settings = config.to_settings()
    for name in _MACHINE_OPTIONS:
        settings.pop(name, None)
    for name in PATH_OPTIONS:
        path = settings.pop(name, "")
        if not is_redacted(path):
            settings[name] = os.path.basename(path)
    return settings


def _compute_info_checksum(info: dict[str, Any]) -> str:
    return hashlib.sha256(json.dumps(info, sort_keys=True).encode()).hexdigest()


def _compute_config_checksum(config_toml: str, created: str) -> str:
    lines = (line.strip() for line in config_toml.splitlines())
    option_lines = [line for line in lines if line and not line.startswith("#")]
    return hashlib.sha256("\n".join([created, *option_lines]).encode()).hexdigest()[:16]


def _make_modified_error(path: Path, cause: str) -> InputError:
    return InputError(f"{path} is damaged or was edited: {cause}. Restore the original file.")
