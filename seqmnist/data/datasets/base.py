"""The base classes of the readers. Each inferred parameter goes through a file's `FileSpec`."""

import dataclasses
import functools
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any

from seqmnist.data.datasets.in_memory import is_data_frame
from seqmnist.data.formats import directories
from seqmnist.data.formats.arrays import Arrays, describe_unread_arrays, open_npz
from seqmnist.data.formats.file_io import Text, parse_text_or_path
from seqmnist.data.formats.table import Table
from seqmnist.data.formats.table_formats import read_number_table
from seqmnist.data.formats.table_spec import TableSpec
from seqmnist.data.read_spec import ReadSpec
from seqmnist.data.records import FileSpec, Records, SplitLoaders, concatenate_records
from seqmnist.data.schema.context import ReadContext
from seqmnist.data.schema.table_schema import get_header_names


class Reader(ReadContext, ABC):
    """Reads one task's data. New data is read to match `preprocessor`, if that is given."""

    def open(self, source: str, read_spec: ReadSpec | None = None) -> SplitLoaders:
        """Open labeled data: as `read_spec` specifies, if that covers `source`, or by inference."""
        stored = read_spec.locate_files(self.config, source) if read_spec else {}
        return self._make_loaders(stored) or self.find_splits(source)

    def _make_loaders(self, files: dict[str, list[FileSpec]]) -> SplitLoaders:
        return {split: functools.partial(self.load_files, files[split]) for split in files}

    def find_splits(self, source: str) -> SplitLoaders:
        """Infer which files of `source` belong to each split."""
        return directories.open_files(source, self.load_paths)

    def load_paths(self, paths: list[Path]) -> Records:
        """Read the files of one split by inference."""
        return self.load_files(list(map(FileSpec, paths)))

    def load_files(self, files: list[FileSpec]) -> Records:
        """Return `read_files(files)` with `files`, which reading has completed."""
        records = self.read_files(files)
        roles = dataclasses.replace(records.roles, has_verbatim_labels=self.has_verbatim_labels)
        return dataclasses.replace(records, roles=roles, file_specs=tuple(files))

    def read_files(self, files: list[FileSpec]) -> Records:
        """Return the items in the files of one split."""
        return concatenate_records(list(map(self.read_file, files)))

    @abstractmethod
    def read_file(self, file: FileSpec) -> Records:
        """Return the items of `file`, with their labels if `is_labeled`."""

    def read_inputs(self, inputs: Sequence[Any]) -> Records:
        """Return the unlabeled `inputs` of `predict`: paths, DataFrames, or the items."""
        return dataclasses.replace(self, is_labeled=False)._read_inputs(inputs)

    @abstractmethod
    def _read_inputs(self, inputs: Sequence[Any]) -> Records: ...

    def parse_argument(self, argument: str) -> str | Path:
        """Return the input that a command-line `argument` stands for."""
        return Path(argument)

    def parse_file[T: Table | Text](self, parse: Callable[..., T], file: FileSpec, *args: Any) -> T:
        """Call `parse` with the `TableSpec` of `file`, or with that of the options, and `args`."""
        spec = TableSpec.from_config(self.config)
        if self.reference and not spec.na_values:
            spec = spec.replace(na_values=tuple(self.reference.na_values))
        parsed = parse(file.source, file.table or spec, *args)
        file.table = parsed.spec
        return parsed


class NumericReader(Reader):
    """A reader of numeric tables and of arrays."""

    @abstractmethod
    def convert_arrays(self, file: FileSpec, arrays: Arrays) -> Records:
        """Return the items in `arrays`, which are from `file`."""

    def open_array_file(self, path: Path) -> SplitLoaders:
        """Return a loader for each split in the .npz or .npy file `path`."""
        return self._make_loaders(
            {split: [FileSpec(path, parameters={"splits": [split]})] for split in open_npz(path)}
        )

    def read_array_file(self, file: FileSpec) -> Records:
        loaders = open_npz(file.source)
        splits: list[str] = file.resolve("splits", list, loaders)
        parts = [self.convert_arrays(file, loaders[name]()) for name in loaders if name in splits]
        return concatenate_records(parts).add_warnings(*describe_unread_arrays(file.source))

    def read_table(self, file: FileSpec, *header_aliases: Iterable[str]) -> Table:
        return self.parse_file(read_number_table, file, get_header_names(self, *header_aliases))


class LanguageReader(Reader):
    """A reader of text. Among its inputs a str is a text, and only a Path is a file."""

    def parse_argument(self, argument: str) -> str | Path:
        return parse_text_or_path(argument)

    def parse_item(self, value: Any) -> Any:
        """Return the item that one in-memory `value` stands for."""
        return str(value)

    def _read_inputs(self, inputs: Sequence[Any]) -> Records:
        if not any(isinstance(value, Path) or is_data_frame(value) for value in inputs):
            return Records("input", list(map(self.parse_item, inputs)))
        return concatenate_records(list(map(self._read_input, inputs)))

    @abstractmethod
    def read_unlabeled(self, file: FileSpec) -> Records:
        """Return the items of `file`, which is an input of `predict`."""

    def _read_input(self, value: Any) -> Records:
        def read_paths(paths: list[Path]) -> Records:
            return concatenate_records([self.read_unlabeled(FileSpec(path)) for path in paths])

        if isinstance(value, Path):
            return directories.read_inputs(value, read_paths)
        if is_data_frame(value):
            return self.read_unlabeled(FileSpec(value))
        return Records("input", [self.parse_item(value)])
