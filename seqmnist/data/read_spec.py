"""`ReadSpec`: the result of inference, from which a stored run reads its data again."""

import dataclasses
import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from seqmnist.config import Config
from seqmnist.data.formats.file_io import format_name_list
from seqmnist.data.formats.table_spec import TableSpec
from seqmnist.data.records import FileSpec


@dataclass(frozen=True)
class ReadSpec:
    """The files of each split that has its own data, with their parsing parameters and roles.

    Paths are relative to the split's source, so that they reveal nothing outside it. A split whose
    source is not a list of files, such as MNIST, has an empty list.
    """

    files: dict[str, list[FileSpec]]

    @staticmethod
    def from_file_specs(config: Config, specs: Mapping[str, tuple[FileSpec, ...]]) -> ReadSpec:
        """Return the specification of `specs`, which are the `Records.file_specs` by split."""

        def make_relative(spec: FileSpec, source: Path) -> FileSpec:
            name = os.path.relpath(spec.source, source) if source.is_dir() else source.name
            return dataclasses.replace(spec, source=Path(name))

        return ReadSpec(
            {
                split: [make_relative(spec, Path(_get_source(config, split))) for spec in files]
                for split, files in specs.items()
            }
        )

    def locate_files(self, config: Config, source: str) -> dict[str, list[FileSpec]]:
        """Return the files in `source` by split, with full paths; or {} if any are unspecified."""
        root = Path(source)
        files = {
            split: [
                FileSpec(
                    root / spec.source if root.is_dir() else root, spec.table, {**spec.parameters}
                )
                for spec in specs
            ]
            for split, specs in self.files.items()
            if _get_source(config, split) == source
        }
        return files if all(files.values()) else {}

    def format_summary(self) -> str:
        """Return text such as "train: a.csv (utf-8, delimiter ',', 1 header row)"."""
        return "; ".join(
            f"{split}: {format_name_list((spec.source.as_posix() for spec in specs), 3)}"
            f"{_describe_table(specs[0].table or TableSpec())}"
            for split, specs in self.files.items()
            if specs
        )

    def to_json(self) -> dict[str, Any]:
        return {split: list(map(_serialize_file, specs)) for split, specs in self.files.items()}

    @staticmethod
    def from_json(stored: Mapping[str, Any]) -> ReadSpec:
        files = {split: list(map(_deserialize_file, specs)) for split, specs in stored.items()}
        return ReadSpec(files)


def _get_source(config: Config, split: str) -> str:
    return str(getattr(config, f"{split}_data", "") or config.data)


def _describe_table(spec: TableSpec) -> str:
    parameters = [
        spec.encoding,
        spec.delimiter and f"delimiter {spec.delimiter!r}",
        spec.header_row_count and "header",
        spec.decimal == "," and "decimal comma",
        spec.date_format and f"dates {spec.date_format}",
        spec.na_values and f"missing {' '.join(spec.na_values)}",
    ]
    description = ", ".join(str(parameter) for parameter in parameters if parameter)
    return description and f" ({description})"


def _serialize_file(spec: FileSpec) -> dict[str, Any]:
    return {
        "name": spec.source.as_posix(),
        "table": spec.table and spec.table.to_json(),
        "parameters": spec.parameters,
    }


def _deserialize_file(stored: Mapping[str, Any]) -> FileSpec:
    path = Path(stored["name"])
    if path.anchor or ".." in path.parts:
        raise ValueError(f"expected a file name within the data directory, got {path}")
    table = stored["table"] and TableSpec.from_json(stored["table"])
    return FileSpec(path, table, dict(stored["parameters"]))
