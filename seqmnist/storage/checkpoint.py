"""A checkpoint: one safetensors file with the weights and all metadata needed to use them."""

import contextlib
import dataclasses
import hashlib
import json
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Any, NamedTuple

import numpy as np
import safetensors
import safetensors.numpy

from seqmnist.cells import BUILTIN_CELLS, Cell, get_builtin_cell
from seqmnist.compiler.serialization import deserialize_step, serialize_step
from seqmnist.compiler.step import Arrays, Step
from seqmnist.config import Config, parse_settings
from seqmnist.data.preprocessing.preprocessor import Preprocessor
from seqmnist.data.read_spec import ReadSpec
from seqmnist.errors import InputError
from seqmnist.storage.format_2 import add_former_cell_defaults
from seqmnist.storage.private_paths import redact_paths, restore_paths
from seqmnist.storage.version import FORMAT_VERSION, check_format_version
from seqmnist.utils.atomic_write import replace_file
from seqmnist.utils.serialization import Key, deserialize_fields, get_key_map, serialize_fields

SUFFIX = ".safetensors"
_MAX_DESCRIPTION_BYTES = 90_000_000  # safetensors limits its whole header to 100 MB


@dataclass(frozen=True)
class Checkpoint:
    config: Config
    preprocessor: Preprocessor
    cell_steps: tuple[Step, ...]  # each layer's step function; empty for a custom cell in format 1
    weights: Arrays  # named as in model/architecture.py
    fingerprints: Annotated[dict[str, str], Key("fingerprints")]  # split -> hash of its examples
    step: Annotated[int, Key("step")] = 0
    # The objective's state: fitted before training, such as class counts, and after training.
    fitted_state: Annotated[dict[str, Any], Key("learnt")] = field(default_factory=dict)
    calibration: Annotated[dict[str, Any], Key("calibration")] = field(default_factory=dict)
    split_assignment: Annotated[str, Key("division")] = (
        ""  # the split assignment: see data/splits.py
    )
    # The format whose readers parsed the data. A resumed run keeps it.
    data_format: Annotated[int, Key("data_format")] = FORMAT_VERSION
    read_spec: ReadSpec | None = None  # None in formats 1 and 2
    overlap_masks: Arrays = field(default_factory=dict)  # "val" or "test" -> a bool per sequence
    train_state: dict[str, Any] = field(
        default_factory=dict
    )  # the train state: see training/loop.py
    resume_tensors: Arrays = field(default_factory=dict)  # optimizer moments and the carried state

    def save(self, path: Path) -> None:
        """Write the checkpoint to `path` atomically, in the current format."""
        tensors = dict(self.weights)
        tensors |= {f"training/{name}": array for name, array in self.resume_tensors.items()}
        tensors |= {f"trained_on/{name}": array for name, array in self.overlap_masks.items()}
        if self.train_state:  # a tensor, because the log in it may exceed the header limit
            tensors["position"] = np.frombuffer(json.dumps(self.train_state).encode(), np.uint8)
        tensors = {name: np.asarray(array, order="C") for name, array in tensors.items()}
        description = json.dumps(
            {
                "config": redact_paths(self.config.to_settings()),
                "encoding": self.preprocessor.to_json(),
                "read_spec": self.read_spec and self.read_spec.to_json(),
                "cells": [serialize_step(cell) for cell in self.cell_steps],
                **serialize_fields(self),
            }
        )
        metadata = {
            "seqmnist_format": str(FORMAT_VERSION),
            "description": description,
            "sha256": _compute_checksum(description, tensors),
        }
        replace_file(path, safetensors.numpy.save(tensors, metadata))

    @staticmethod
    def load(path: Path) -> Checkpoint:
        """Read a checkpoint of any released format. Raise `InputError` if it is damaged."""
        version, description_json, tensors = _read_verified(path)
        try:
            description = _parse_description(description_json, version)
            description["config"] = restore_paths(parse_settings(description["config"]), path)
            checkpoint = _deserialize_checkpoint(description, tensors)
            if version == 1 and checkpoint.config.cell in BUILTIN_CELLS:
                return checkpoint.add_equations(get_builtin_cell(checkpoint.config.cell)())
        except (AttributeError, LookupError, RecursionError, TypeError, ValueError) as error:
            raise InputError(f"{path} is damaged: {error}") from error
        return checkpoint

    def add_equations(self, cell: Cell) -> Checkpoint:
        """Complete a checkpoint of format 1, which stored only the name of its `cell`."""
        from seqmnist.storage.format_1 import upgrade_cell

        steps, weights, moments = upgrade_cell(
            cell, self.config, self.preprocessor, self.weights, self.resume_tensors
        )
        return dataclasses.replace(self, cell_steps=steps, weights=weights, resume_tensors=moments)


class _FileContents(NamedTuple):
    version: int
    description_json: str
    tensors: dict[str, np.ndarray]


def check_storable(preprocessor: Preprocessor) -> None:
    """Raise `InputError`, before training, if `preprocessor` is too large for a checkpoint."""
    byte_count = len(json.dumps(json.dumps(preprocessor.to_json())))  # escaped as in the header
    if byte_count > _MAX_DESCRIPTION_BYTES:
        raise InputError(
            f"the vocabularies and labels take {byte_count / 1e6:.0f} MB, and a checkpoint holds "
            f"{_MAX_DESCRIPTION_BYTES / 1e6:.0f} MB of them. Lower --vocab-size, or raise "
            "--min-count."
        )


def is_checkpoint_file(path: Path) -> bool:
    """Return whether `path` has a checkpoint's suffix or first bytes. It may still be damaged."""
    with path.open("rb") as file:
        return path.suffix == SUFFIX or file.read(10)[8:] == b'{"'


def read_description(path: Path) -> dict[str, Any]:
    """Return a checkpoint's description, without reading its tensors or verifying its checksum."""
    with _open_checkpoint(path) as (version, file):
        return _parse_description(file.metadata()["description"], version)


def _parse_description(description_json: str, version: int) -> dict[str, Any]:
    """Return the description in the current format. Format 2 only lacks optional keys."""
    description: dict[str, Any] = json.loads(description_json)
    if version == 1:
        from seqmnist.storage.format_1 import upgrade_description

        return upgrade_description(description)
    if version == 2:
        return description | {"config": add_former_cell_defaults(description["config"])}
    return description


def _deserialize_checkpoint(
    description: dict[str, Any], tensors: dict[str, np.ndarray]
) -> Checkpoint:
    train_state = description.get("position", {})  # only format 1 has it in the description
    if "position" in tensors:
        train_state = json.loads(tensors.pop("position").tobytes())
    training = _pop_prefixed(tensors, "training/")
    trained_on = _pop_prefixed(tensors, "trained_on/")
    json_fields = {key: description[key] for key in get_key_map(Checkpoint)}
    return Checkpoint(
        config=Config(**description["config"]),
        preprocessor=Preprocessor.from_json(description["encoding"]),
        cell_steps=tuple(map(deserialize_step, description["cells"])),
        weights=tensors,
        read_spec=ReadSpec.from_json(spec) if (spec := description.get("read_spec")) else None,
        overlap_masks=trained_on,
        train_state=train_state,
        resume_tensors=training,
        **deserialize_fields(Checkpoint, json_fields),
    )


@contextlib.contextmanager
def _open_checkpoint(path: Path) -> Iterator[tuple[int, Any]]:
    """Yield the format version and the open safetensors file."""
    try:
        with safetensors.safe_open(path, "numpy") as file:
            version = (file.metadata() or {}).get("seqmnist_format", "")
            if not version.isdecimal():
                raise InputError(f"{path} is damaged or was not written by seqmnist.")
            check_format_version(path, int(version))
            yield int(version), file
    except (safetensors.SafetensorError, TypeError) as error:
        if not is_checkpoint_file(path):
            raise InputError(
                f"{path} is not a checkpoint; expected a run directory or a {SUFFIX} file."
            ) from error
        raise InputError(f"{path} is damaged or is not a checkpoint ({error}).") from error
    except OSError as error:
        raise InputError(f"cannot read {path}: {error}.") from error


def _read_verified(path: Path) -> _FileContents:
    with _open_checkpoint(path) as (version, file):
        metadata = file.metadata()
        names = file.keys()
        tensors = {name: file.get_tensor(name) for name in names}
    description_json = metadata.get("description", "")
    if metadata.get("sha256") != _compute_checksum(description_json, tensors):
        raise InputError(f"{path} is damaged: its contents do not match its checksum.")
    return _FileContents(version, description_json, tensors)


def _pop_prefixed(tensors: dict[str, np.ndarray], prefix: str) -> Arrays:
    names = [name for name in tensors if name.startswith(prefix)]
    return {name.removeprefix(prefix): tensors.pop(name) for name in names}


def _compute_checksum(description_json: str, tensors: Arrays) -> str:
    digest = hashlib.sha256(description_json.encode())
    for name, array in sorted(tensors.items()):
        digest.update(f"{name} {array.dtype} {array.shape}".encode())
        digest.update(array.data)
    return digest.hexdigest()
